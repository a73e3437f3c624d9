# Llama 3.2 3B Instruct: LoRA, with lora_sft. Gated.
# packtune run lora_sft --config llama3_2_3b_lora data.train=my.jsonl
model:
  path: meta-llama/Llama-3.2-3B-Instruct
optimizer:
  lr: 2e-4
lora:
  rank: 16
