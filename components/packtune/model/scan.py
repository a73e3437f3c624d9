"""Mamba-2's convolution and state-space scan over a pack, both of which restart at each document.

Tokens come in chunks: the first two dimensions of all inputs are [chunks, length]. `positions` counts each
token's place in its document. Whatever would cross a boundary is multiplied by an exact zero, so one document
cannot even change another's rounding.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

FORGOTTEN = -40.0  # Log-decays stop here, short of the denormal numbers that slow a CPU down.


def convolve(x: Tensor, taps: Sequence[Tensor], bias: Tensor | None, positions: Tensor) -> Tensor:
    """The causal convolution of each channel of x [..., channels] with taps [width, channels]."""

    def by_chunk(weight: Tensor) -> Tensor:
        """Its gradient is then summed a chunk at a time, which stays in a CPU's cache."""
        return weight.expand(len(x), 1, -1)

    total, padded = x * by_chunk(taps[-1]), pad(x.flatten(0, 1), (0, 0, len(taps) - 1, 0))
    for back in range(1, len(taps)):
        earlier = padded[len(taps) - 1 - back : -back].view(x.shape) * (positions[..., None] >= back)
        total = total.addcmul(earlier, by_chunk(taps[-1 - back]))
    return total if bias is None else total + by_chunk(bias.to(x.dtype).float())


def scan(x: Tensor, dt: Tensor, rates: Tensor, writes: Tensor, reads: Tensor, positions: Tensor) -> Tensor:
    """For each head, state = exp(dt * rate) * state + dt * outer(write, x), and the result is read @ state.

    x is [..., heads, size], dt fp32 [..., heads], and writes and reads, the paper's B and C, are
    [..., groups, state size]. Within a chunk this is attention with a decay, and only one state for each
    chunk is made. Products are in the type of x, and decays in fp32.
    """
    groups, places = (writes.shape[2], -1), torch.arange(x.shape[1], device=x.device)
    back = places[:, None] - places
    sees = (back >= 0) & (back <= positions[..., None])  # [chunks, reader, writer]
    # The log-decay since the start of the chunk or the document. `cumsum` would run across boundaries.
    logs = ((dt * rates).mT @ sees.float().mT).unflatten(1, groups)  # [chunks, groups, their heads, length]
    x = (x * dt[..., None]).to(x.dtype).unflatten(2, groups).transpose(1, 2)
    writes, reads = writes.transpose(1, 2), reads.transpose(1, 2)  # Like x: [chunks, groups, length, ...]

    scores = (reads @ writes.mT) * sees[:, None]
    weights = _decay(logs[..., None] - logs[..., None, :]) * scores[:, :, None]
    within = (weights.to(x.dtype) @ x.transpose(2, 3)).transpose(2, 3)

    to_end = (_decay(logs[..., -1:] - logs) * sees[:, None, None, -1]).mT
    from_start = (_decay(logs) * (positions > places)[:, None, None]).mT
    written = writes.mT @ (x * to_end[..., None]).to(x.dtype).flatten(3)
    states = _carry(written.unflatten(3, x.shape[3:]), from_start[:, :, -1:, :, None], False)
    before = (reads @ states.flatten(3)).unflatten(3, x.shape[3:])
    return within.addcmul(before, from_start[..., None]).transpose(1, 2).flatten(2, 3)


def _decay(logs: Tensor) -> Tensor:
    return logs.clamp(FORGOTTEN, 0).exp()


# An operator, since the compiler would unroll the loop and so fix the number of chunks.
@torch.library.custom_op("packtune::carry", mutates_args=())
def _carry(written: Tensor, kept: Tensor, reverse: bool) -> Tensor:
    """The state that enters each chunk, where a chunk multiplies it by `kept` and adds `written`."""
    states, state = written.new_empty(written.shape), kept.new_zeros(written.shape[1:])
    for chunk in range(len(written))[:: -1 if reverse else 1]:
        states[chunk] = state
        torch.addcmul(written[chunk], state, kept[chunk], out=state)
    return states


def _remember(ctx: Any, inputs: tuple[Tensor, Tensor, bool], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1], output)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
    kept, states = ctx.saved_tensors
    leaving = _carry(gradient, kept, True)
    return leaving, (leaving * states).sum(dim=4, keepdim=True).float().sum(dim=2, keepdim=True), None


_carry.register_fake(lambda written, kept, reverse: written.new_empty(written.shape))
_carry.register_autograd(_backward, setup_context=_remember)
