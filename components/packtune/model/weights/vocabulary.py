"""The tokens of a chat template that a model has no rows for, or has never been trained on."""

import copy
from dataclasses import replace

import torch
from torch import Tensor

from packtune.data.store.dataset import Dataset
from packtune.data.tokenizer import Tokenizer
from packtune.errors import UserError
from packtune.model.architecture import Architecture
from packtune.model.weights.load import Weights

# Rows that training never told apart end up near zero or near each other. As a share of a typical row's
# length, ChatML's markers lie 0.02 from another row in SmolLM2-135M, and 0.12 in its Instruct model.
NEAR = 0.05
ROWS_SEARCHED = 50_000  # spread over the data


def grow_vocabulary(architecture: Architecture, size: int) -> Architecture:
    """`architecture`, with an embedding and a head of at least `size` rows."""
    if (added := size - architecture.vocab_size) <= 0:
        return architecture
    tables = architecture.tables
    others = [name for name, shape in architecture.shapes.items() if shape[:1] == (architecture.vocab_size,)]
    if set(others) != tables:
        raise UserError(
            "The chat template needs new tokens, and packtune cannot add them to this model, which has other "
            "weights for each token than its embedding and head. Use a template whose markers it knows."
        )
    settings = copy.deepcopy(architecture.settings)
    settings.get_text_config().vocab_size = size
    grown = {name: torch.Size([size, architecture.shapes[name][1]]) for name in tables}
    return replace(architecture, settings=settings, shapes=architecture.shapes | grown, new_tokens=added)


def untrained_tokens(
    architecture: Architecture, weights: Weights, tokenizer: Tokenizer, data: Dataset
) -> list[int]:
    """The template's tokens in `data` that these `weights` cannot read or stop with, and all new rows."""
    size, embedding, head = architecture.vocab_size, architecture.embedding, architecture.head
    new, found = {*tokenizer.new_ids, *range(size - architecture.new_tokens, size)}, set[int]()
    padding = getattr(architecture.settings.get_text_config(), "pad_token_id", None)
    # A head need not know the markers that only prompts hold.
    for name, markers in {head: tokenizer.stop_ids, embedding: tokenizer.template_ids}.items():
        if ids := [i for i in markers if i in tokenizer.template_ids and i < size]:
            found.update(_untrained_rows(weights[name](), ids, padding if name == embedding else None))
    return sorted(i for i in new | _occurring(found - new, data) if i < size)


def _occurring(tokens: set[int], data: Dataset) -> set[int]:
    """Training could only push a token away that the data never holds, such as a tool call's marker."""
    unseen = set(tokens)
    for row in range(0, len(data), 1 + len(data) // ROWS_SEARCHED):
        if not unseen:
            break
        for sample in data[row].samples:
            unseen = {token for token in unseen if token not in sample.input_ids}
    return tokens - unseen


def _untrained_rows(table: Tensor, ids: list[int], padding: int | None) -> list[int]:
    """transformers starts the `padding` row at zero and gives it no gradient, so its length says nothing."""
    rows, blocks = table[ids].float(), table.split(4096)
    near = NEAR * torch.cat([block.float().norm(dim=1) for block in blocks]).median()
    twins = sum((torch.cdist(rows, block.float()) < near).sum(dim=1) for block in blocks) - 1
    short = (rows.norm(dim=1) < near) & torch.tensor([i != padding for i in ids])
    return [i for i, untrained in zip(ids, short | (twins > 0), strict=True) if untrained]
