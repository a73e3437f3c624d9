# SmolLM2 135M Instruct: all weights on preferences, with dpo.
# packtune run dpo --config smollm2_135m_dpo data.train=my.jsonl
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
optimizer:
  lr: 1e-5
dpo:
  beta: 0.1
