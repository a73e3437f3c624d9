"""Answers from a packed model, through transformers' `generate` and its key-value cache."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from packtune.model.packed import PackedModel


@torch.no_grad()
def generate(
    model: PackedModel, prompt: Sequence[int], stops: Sequence[int], most: int, **options: Any
) -> list[int]:
    """At most `most` tokens, with the stop token if one came. They are greedy, unless `options` say not."""
    inputs = torch.tensor([list(prompt)], device=model.head.weight.device)
    room = (model.architecture.context_length or sys.maxsize) - len(prompt)
    options |= {"attention_mask": torch.ones_like(inputs), "use_cache": True}
    options |= {"max_new_tokens": max(min(most, room), 1), "eos_token_id": list(stops) or None}
    return model.unpacked(lambda network: network.generate(inputs, **options))[0, len(prompt) :].tolist()
