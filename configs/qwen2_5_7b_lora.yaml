# Qwen2.5 7B Instruct: LoRA, with lora_sft.
# packtune run lora_sft --config qwen2_5_7b_lora data.train=my.jsonl
model:
  path: Qwen/Qwen2.5-7B-Instruct
optimizer:
  lr: 2e-4
lora:
  rank: 16
