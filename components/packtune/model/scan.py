"""Mamba-2's convolution and state-space scan over a pack, both of which restart at each document.

`positions` counts each token's place in its document. Whatever would cross a boundary is multiplied by an
exact zero, so one document cannot even change another's rounding.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from packtune.model.spec import SCAN_CHUNK

FORGOTTEN = -40.0  # Log-decays stop here, short of the denormal numbers that slow a CPU down.


def convolve(x: Tensor, weight: Tensor, positions: Tensor) -> Tensor:
    """The fp32 causal convolution of x [tokens, channels] with weight [channels, width], by channel."""
    width = weight.shape[1]
    taps, earlier = weight.T.contiguous().float(), pad(x, (0, 0, width - 1, 0))
    total = x * taps[-1]
    for back in range(1, width):
        shifted = earlier[width - 1 - back : -back]
        total = total.addcmul(shifted * (positions[:, None] >= back), taps[-1 - back])
    return total


def scan(x: Tensor, dt: Tensor, rates: Tensor, writes: Tensor, reads: Tensor, positions: Tensor) -> Tensor:
    """For each head, state = exp(dt * rate) * state + dt * outer(write, x), and the result is read @ state.

    x is [tokens, heads, size], dt fp32 [tokens, heads], and writes and reads, the paper's B and C, are
    [tokens, groups, state size]. `SCAN_CHUNK` must divide the tokens. Within a chunk this is attention with a
    decay, and only one state for each chunk is made. Products are in the type of x, and decays in fp32.
    """

    def chunks(values: Tensor) -> Tensor:
        """[chunks, groups, tokens of a chunk, the group's heads, the rest]"""
        return values.unflatten(1, (groups, -1)).unflatten(0, (-1, SCAN_CHUNK)).transpose(1, 2)

    groups, places = writes.shape[1], torch.arange(SCAN_CHUNK, device=x.device)
    positions, back = positions.view(-1, SCAN_CHUNK, 1), places[:, None] - places
    sees = (back >= 0) & (back <= positions)  # [chunks, reader, writer]
    # The log-decay since the start of the chunk or the document. `cumsum` would run across boundaries.
    logs = chunks((sees.float() @ (dt * rates).unflatten(0, (-1, SCAN_CHUNK))).flatten(0, 1))
    x, dt = chunks(x), chunks(dt)
    writes, reads = chunks(writes)[:, :, :, 0], chunks(reads)[:, :, :, 0]

    scores = (reads @ writes.mT) * sees[:, None]
    by_head, steps = logs.mT.contiguous(), dt.mT.contiguous()
    weights = _decay(by_head[..., None] - by_head[..., None, :]) * steps[..., None, :] * scores[:, :, None]
    within = (weights.to(x.dtype) @ x.transpose(2, 3)).transpose(2, 3)

    to_end = _decay(logs[:, :, -1:] - logs) * dt * sees[:, None, -1, :, None]
    from_start = _decay(logs) * (positions > places[:, None])[:, None]
    written = writes.mT @ (x * to_end[..., None]).to(x.dtype).flatten(3)
    states = _carry(written.unflatten(3, x.shape[3:]), from_start[:, :, -1:, :, None], False)
    before = (reads @ states.flatten(3)).unflatten(3, x.shape[3:])
    return within.addcmul(before, from_start[..., None]).transpose(1, 2).flatten(2, 3).flatten(0, 1)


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
    return leaving, (leaving.float() * states).sum(dim=(2, 4), keepdim=True), None


_carry.register_fake(lambda written, kept, reverse: written.new_empty(written.shape))
_carry.register_autograd(_backward, setup_context=_remember)
