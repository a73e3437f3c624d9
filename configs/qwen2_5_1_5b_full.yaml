# Qwen2.5 1.5B Instruct: all weights, with full_sft.
# packtune run full_sft --config qwen2_5_1_5b_full data.train=my.jsonl
model:
  path: Qwen/Qwen2.5-1.5B-Instruct
