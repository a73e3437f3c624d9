"""What a mixer is, and its parts: the convolution and the scan on the current pack.

Those depend on the pack's layout, so they stay outside the compiled graphs, as attention does.
The pack's last rows may be part of a split sample.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from packtune.kernels.recurrent import convolve, scan
from packtune.model.attention import CURRENT_PACK
from packtune.model.split_attention import deal_heads, earlier_rows, to_heads, to_tokens
from packtune.packing.pack import Split

DECAYS = ("A_log", "dt_bias")  # They are logarithms, and bf16 would move what they stand for by up to 2%.


class Mixer(NamedTuple):
    """Its functions take transformers' module first."""

    mix: Callable[[Any, Tensor], Tensor]  # from and to [tokens, hidden]
    # For each token, the multiply-adds and the values kept for backward, besides the linear layers'.
    cost: Callable[[Any], tuple[int, int]]
    fp32: tuple[str, ...] = ()  # weights that stay so in a bf16 model
    not_adaptable: tuple[str, ...] = ()  # linear layers on which peft refuses an adapter

    def forward(self, module: Any, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        return self.mix(module, hidden_states.squeeze(0))[None]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def packed_convolution(conv: nn.Conv1d, x: Tensor) -> Tensor:
    """`conv`, made causal, on x [tokens, channels]."""
    documents, reach = CURRENT_PACK.get().documents, conv.kernel_size[0] - 1
    earlier = earlier_rows(x, reach, documents.split) if documents.split else None
    return convolve(x, conv.weight, conv.bias, documents, earlier)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def packed_scan(*inputs: Tensor, delta: bool) -> Tensor:
    """`scan` of q, k, v, log_decay and beta."""
    documents = CURRENT_PACK.get().documents
    if documents.split is None:
        return scan(inputs, documents, delta)
    own = sum(documents.query_lengths)
    whole, part = zip(*(x.split_with_sizes([own, len(x) - own]) for x in inputs), strict=True)
    scanned = _split_scan(part, documents.split, delta)
    return torch.cat([scan(whole, documents, delta), scanned]) if own else scanned


def _split_scan(inputs: Sequence[Tensor], split: Split, delta: bool) -> Tensor:
    """Each rank scans some heads of the whole sample."""
    q, k, v, log_decay, beta = inputs
    width, counts = deal_heads(v.shape[1], k.shape[1], len(split.rows))
    # A bundle is `width` heads, with their q and k. It travels in fp32, which the decays need.
    q, k = (x.repeat_interleave(sum(counts) // x.shape[1], dim=1) for x in (q, k))
    fields = [x.reshape(len(x), sum(counts), -1) for x in (q, k, v, log_decay, beta)]
    mine = to_heads(torch.cat(fields, dim=2), counts, split).split_with_sizes([x.shape[2] for x in fields], 2)
    q, k, values = (x.to(v.dtype) for x in mine[:3])
    values = values.unflatten(2, (width, v.shape[2]))
    if values.numel():  # A rank without a head still joins both exchanges.
        heads = [x.flatten(1, 2) for x in (values, *mine[3:])]
        values = scan([q, k, *heads], split.whole, delta).view_as(values)
    return to_tokens(values, counts, split).flatten(1, 2)
