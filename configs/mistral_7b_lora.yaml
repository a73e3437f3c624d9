# Mistral 7B Instruct v0.3: LoRA, with lora_sft.
# packtune run lora_sft --config mistral_7b_lora data.train=my.jsonl
model:
  path: mistralai/Mistral-7B-Instruct-v0.3
optimizer:
  lr: 2e-4
lora:
  rank: 16
