# Train a Llama of a million weights from scratch, with pretrain. Offline, in about a minute on a CPU.
# packtune run pretrain --config pretrain_tiny
# The stories are generated from a model-written grammar. To train on your own text, add data.train=my.txt.
recipe: pretrain  # for inspect, prepare and verify
model:
  path: configs/tiny_llama  # these files ship with packtune, and are found from any folder
  init: random
tokenizer:
  path: configs/tiny_llama/tokenizer.model
data:
  train: configs/tiny_stories.jsonl.gz
  split: 98,2,0
batch:
  tokens: 2048
optimizer:
  lr: 3e-3
  warmup: 0.1
train:
  steps: 600
  eval_every: 100
