# Llama 3.1 8B Instruct: LoRA on 4-bit weights, with lora_sft. Gated.
# packtune run lora_sft --config llama3_1_8b_qlora data.train=my.jsonl
model:
  path: meta-llama/Llama-3.1-8B-Instruct
optimizer:
  lr: 2e-4
lora:
  rank: 16
  quantize: nf4
