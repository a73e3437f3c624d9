# Teach SmolLM2-135M-Instruct a three-line answer style. Small enough for a laptop's CPU.
# The 100 chats are model-written. To train on your own, add data.train=my.jsonl to the command.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: configs/quickstart_chats.jsonl  # ships with packtune, and is found from any folder
  eval_share: 0.1  # held out, to measure the loss before and after
batch:
  size: 8
optimizer:
  lr: 1e-4
