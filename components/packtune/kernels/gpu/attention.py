"""Flash attention in Triton, with what torch's kernel lacks: soft caps, sinks and heads of 512.

The query heads that share a KV head are rows of one matrix, token by token. So short documents fill the
tiles, and the gradients of keys are summed over the group as they are made. Nothing is atomic, so results
repeat bit for bit.
"""

import math
from typing import Any

import torch
from torch import Tensor

from packtune.kernels.gpu import fused
from packtune.kernels.tiled_attention import Scoring
from packtune.packing.pack import Documents

FORWARD, QUERY_GRADIENT, KEY_GRADIENT = range(3)
# By head size, for each of those: rows, keys, warps and pipeline stages.
TILES = {
    64: ((128, 64, 4, 3), (128, 64, 4, 3), (64, 64, 4, 3)),
    128: ((128, 64, 8, 3), (128, 64, 8, 3), (64, 64, 4, 2)),
    256: ((128, 32, 8, 2), (64, 32, 4, 2), (32, 64, 8, 2)),
    512: ((64, 32, 8, 2), (32, 32, 8, 1), (32, 32, 8, 1)),
}


def _launch(phase: int, documents: Documents, scoring: Scoring, q: Tensor, k: Tensor, *tensors: Any) -> None:
    (tokens, heads, size), kv_heads = q.shape, k.shape[1]
    width, group = max(16, 2 ** math.ceil(math.log2(size))), heads // kv_heads
    rows, keys, warps, stages = TILES[max(64, width)][phase]
    kernel, tiles = "by_queries", max(documents.query_lengths) * group / rows
    if phase == KEY_GRADIENT:
        kernel, tiles = "by_keys", max(documents.key_lengths) / keys
    grid = math.ceil(tiles), len(documents.key_lengths), kv_heads
    problem = documents.cu_seqlens_q, documents.cu_seqlens_k, tokens, scoring.scale or size**-0.5
    constants = scoring.softcap or None, scoring.window or None, group, kv_heads, size, width, rows, keys
    fused.launch(kernel, grid, q, k, *tensors, *problem, *constants, num_warps=warps, num_stages=stages)


class _Attention(torch.autograd.Function):
    """For keys and values in which each document has a copy of its prefix."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *problem: Any) -> Tensor:
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        out, ctx.problem = torch.empty_like(q), problem
        logsumexp = q.new_empty(k.shape[1], len(q), q.shape[1] // k.shape[1], dtype=torch.float32)
        _launch(FORWARD, *ctx.problem, q, k, v, out, logsumexp, sinks, None, None, None)
        ctx.save_for_backward(q, k, v, out, logsumexp, sinks)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, out, logsumexp, sinks), grad = ctx.saved_tensors, grad.contiguous()
        q_grad, k_grad, v_grad, delta = map(torch.empty_like, (q, k, v, logsumexp))
        _launch(QUERY_GRADIENT, *ctx.problem, q, k, v, out, logsumexp, None, grad, delta, q_grad)
        _launch(KEY_GRADIENT, *ctx.problem, q, k, v, logsumexp, grad, delta, k_grad, v_grad)
        if sinks is None:
            return q_grad, k_grad, v_grad, None, None, None
        sink_probs = (sinks.float().view(k.shape[1], 1, -1) - logsumexp * math.log(2)).exp()
        return q_grad, k_grad, v_grad, -(sink_probs * delta).sum(dim=1).flatten(), None, None


attend: Any = _Attention.apply
