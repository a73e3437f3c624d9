"""Megatron pairs, made by megatron-core's own writer."""

import warnings

import numpy as np


def write_pair(prefix, documents, dtype=np.uint16, sentence=7):
    """Every other document is written as sequences of `sentence` tokens, as --split-sentences would."""
    with warnings.catch_warnings(action="ignore"):  # It misses its GPU libraries.
        from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype)
    for number, ids in enumerate(documents):
        lengths = [len(ids[start : start + sentence]) for start in range(0, len(ids), sentence)]
        builder.add_document(ids, lengths if number % 2 else [len(ids)])
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


def random_documents(lengths, vocab_size=100, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(vocab_size, size=length).tolist() for length in lengths]
