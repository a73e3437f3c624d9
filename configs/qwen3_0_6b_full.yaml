# Qwen3 0.6B: all weights, with full_sft.
# packtune run full_sft --config qwen3_0_6b_full data.train=my.jsonl
model:
  path: Qwen/Qwen3-0.6B
