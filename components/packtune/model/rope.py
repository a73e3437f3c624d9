"""Rotary position embeddings."""

import math

import torch
from torch import Tensor

from packtune.model.spec import RopeSpec


def rotation(position_ids: Tensor, rope: RopeSpec, head_size: int) -> tuple[Tensor, Tensor]:
    """The cosine and sine of each token's angles, fp32 [tokens, 1, head_size / 2]."""
    exponents = torch.arange(0, head_size, 2, device=position_ids.device, dtype=torch.float32) / head_size
    frequencies = 1.0 / rope.rope_theta**exponents
    gain = 1.0
    if rope.rope_type != "default":
        slowed = (
            _llama3_ramp(frequencies, rope) if rope.rope_type == "llama3" else _yarn_ramp(frequencies, rope)
        )
        frequencies = torch.lerp(frequencies, frequencies / rope.factor, slowed.clamp(0, 1))
    if rope.rope_type == "yarn":
        gain = rope.attention_factor or 1 + 0.1 * math.log(max(rope.factor, 1))
    angles = position_ids[:, None, None] * frequencies
    return gain * angles.cos(), gain * angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn x [tokens, heads, head_size]. As in Hugging Face checkpoints, the two halves form the pairs."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


# Scaled RoPE slows the waves that turn few times within the original context, and keeps the quick ones.
# A ramp is at most 0 for a wave that is kept, and at least 1 for one that is slowed by the whole factor.


def _llama3_ramp(frequencies: Tensor, rope: RopeSpec) -> Tensor:
    turns = frequencies * (rope.original_max_position_embeddings / math.tau)
    return (rope.high_freq_factor - turns) / (rope.high_freq_factor - rope.low_freq_factor)


def _yarn_ramp(frequencies: Tensor, rope: RopeSpec) -> Tensor:
    waves = len(frequencies)
    # The numbers of the waves that turn beta_fast and beta_slow times.
    quick, slow = (
        waves * math.log(rope.original_max_position_embeddings / (turns * math.tau), rope.rope_theta)
        for turns in (rope.beta_fast, rope.beta_slow)
    )
    if rope.truncate:
        quick, slow = math.floor(quick), math.ceil(slow)
    quick, slow = max(quick, 0), min(slow, 2 * waves - 1)
    return (torch.arange(waves, device=frequencies.device) - quick) / (slow - quick or 0.001)
