# Llama 3.1 8B Instruct: LoRA, with lora_sft. Gated.
# packtune run lora_sft --config llama3_1_8b_lora data.train=my.jsonl
model:
  path: meta-llama/Llama-3.1-8B-Instruct
optimizer:
  lr: 2e-4
lora:
  rank: 16
