# Mistral 7B Instruct v0.3: LoRA, with lora_sft.
# packtune run lora_sft --config mistral_7b_lora data.train=my.jsonl
model:
  path: mistralai/Mistral-7B-Instruct-v0.3
lora:
  rank: 16
train:
  activation_checkpointing: true
