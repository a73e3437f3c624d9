"""The tokens of a chat template that a model has no rows for, or has never been trained on."""

from dataclasses import replace

import torch
from torch import Tensor

from packtune.data.tokenizer import Tokenizer
from packtune.model.spec import DecoderSpec, read_spec
from packtune.model.weights import EMBEDDING, HEAD, open_weights

# Rows that training never told apart end up near zero or near each other. As a share of a typical row's
# length, ChatML's markers lie 0.02 from another row in SmolLM2-135M, and 0.12 in its Instruct model.
NEAR = 0.05


def fit_vocabulary(spec: DecoderSpec, tokenizer: Tokenizer) -> DecoderSpec:
    """`spec`, grown if the template writes tokens that were added to the vocabulary after its last row."""
    return replace(spec, vocab_size=tokenizer.rows_needed(spec.vocab_size))


def untrained_tokens(spec: DecoderSpec, path: str, tokenizer: Tokenizer) -> list[int]:
    """The template's tokens that the model at `path` cannot read, or cannot stop with, and all new rows."""
    found = {*tokenizer.new_ids, *range(read_spec(path).vocab_size, spec.vocab_size)}
    weights = open_weights(spec, path)
    # A head need not know the markers that only prompts hold.
    for name, ids in ((EMBEDDING, tokenizer.template_ids), (HEAD, tokenizer.stop_ids)):
        if name in weights and (
            ids := [i for i in ids if i in tokenizer.template_ids and i < spec.vocab_size]
        ):
            padding = spec.pad_token_id if name == EMBEDDING else None
            found.update(_untrained_rows(weights[name]()[:], ids, padding))
    return sorted(i for i in found if i < spec.vocab_size)


def _untrained_rows(table: Tensor, ids: list[int], padding: int | None) -> list[int]:
    """transformers starts the `padding` row at zero and gives it no gradient, so its length says nothing."""
    rows, blocks = table[ids].float(), table.split(4096)
    near = NEAR * torch.cat([block.float().norm(dim=1) for block in blocks]).median()
    twins = sum((torch.cdist(rows, block.float()) < near).sum(dim=1) for block in blocks) - 1
    short = (rows.norm(dim=1) < near) & torch.tensor([i != padding for i in ids])
    return [i for i, untrained in zip(ids, short | (twins > 0), strict=True) if untrained]
