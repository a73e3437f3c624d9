# Qwen3 8B: LoRA on preferences, with dpo.
# packtune run dpo --config qwen3_8b_dpo data.train=my.jsonl
model:
  path: Qwen/Qwen3-8B
lora:
  rank: 16
dpo:
  beta: 0.1
