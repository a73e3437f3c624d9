# Llama 3.2 1B Instruct: all weights, with full_sft. Gated.
# packtune run full_sft --config llama3_2_1b_full data.train=my.jsonl
model:
  path: meta-llama/Llama-3.2-1B-Instruct
