"""Fine-tune language models on packed, padding-free batches."""
