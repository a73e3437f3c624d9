# Qwen3 0.6B: all weights, taught by Qwen3 8B, with distill.
# packtune run distill --config qwen3_0_6b_distill data.train=my.jsonl
model:
  path: Qwen/Qwen3-0.6B
teacher:
  path: Qwen/Qwen3-8B
