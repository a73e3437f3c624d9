# SmolLM2 135M Instruct: all weights, taught by the 360M model, with distill.
# packtune run distill --config smollm2_135m_distill data.train=my.jsonl
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
teacher:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
optimizer:
  lr: 5e-5
