# Qwen3 8B: LoRA, with lora_sft.
# packtune run lora_sft --config qwen3_8b_lora data.train=my.jsonl
model:
  path: Qwen/Qwen3-8B
optimizer:
  lr: 2e-4
lora:
  rank: 16
