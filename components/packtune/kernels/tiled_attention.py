"""Per-document attention from plain batched matmuls, for any device and dtype.

On a CPU this is several times quicker in bf16 than torch's fused attention. Documents of like length form a
group, padded to one shape so that few calls and few distinct shapes serve a pack. A group's queries are cut
into tiles, each of which sees only the keys it can reach.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from packtune.packing.pack import Documents

ALIGN = 32  # a document's first query and its end are rounded outwards to a multiple of this
TILE_SCORES = 2**24  # the most scores in one tile
CALL_SCORES = 200_000  # the calls for one more tile take about as long as this many scores
KEPT_KEYS = 1024  # a tile that sees more keys is computed again in backward, so that memory stays linear
Tensors = list[Tensor]


class Scoring(NamedTuple):
    """How a layer turns queries and keys into attention weights."""

    window: int | None = None  # how many tokens a query sees, itself included
    scale: float | None = None  # unset: 1 / sqrt(head size)
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]: a logit that joins each softmax, and has no value


class Group(NamedTuple):
    """Documents padded to queries at positions `first` to `end`, and keys from 0 to `end`."""

    batch: int  # documents x KV heads
    first: int
    end: int


class Layout(NamedTuple):
    """Indices between the pack's rows, one for each token and KV head, and the groups' padded rows."""

    groups: list[Group]
    query_sources: Tensor  # the pack row of each padded query; padding repeats a row of its own document
    key_sources: Tensor
    query_slots: Tensor  # the padded row of each of the pack's queries
    padding: Tensor  # the padded rows that hold no query


def tiled_attention(q: Tensor, k: Tensor, v: Tensor, documents: Documents, scoring: Scoring) -> Tensor:
    layout = _layout(documents, q.shape[1], k.shape[1], q.device)
    scoring = scoring._replace(scale=scoring.scale or q.shape[2] ** -0.5)
    output: Tensor = _TiledAttention.apply(q, k, v, scoring.sinks, layout, scoring)
    return output


@lru_cache(maxsize=4)  # Layers of a kind ask for the same: for the whole samples, and for a split one.
def _layout(documents: Documents, heads: int, kv_heads: int, device: torch.device) -> Layout:
    query_lengths, key_lengths = np.array(documents.query_lengths), np.array(documents.key_lengths)
    prefixes = key_lengths - query_lengths
    query_starts, key_starts = query_lengths.cumsum() - query_lengths, key_lengths.cumsum() - key_lengths
    shared = documents.key_rows
    key_rows = np.arange(key_lengths.sum()) if shared is None else shared.cpu().numpy()
    alike = defaultdict(list)
    for number, (prefix, length) in enumerate(zip(prefixes.tolist(), key_lengths.tolist(), strict=True)):
        alike[prefix // ALIGN * ALIGN, -(-length // ALIGN) * ALIGN].append(number)

    groups, query_sources, key_sources, is_query = [], [], [], []
    head = np.arange(kv_heads)[:, None]
    for (first, end), numbers in alike.items():
        most = max(1, TILE_SCORES // (heads * ALIGN * end))
        for start in range(0, len(numbers), most):
            # Indices are [document, KV head, position].
            members = np.array(numbers[start : start + most])[:, None, None]
            own = np.arange(first, end) - prefixes[members]
            nearest = own.clip(0, query_lengths[members] - 1)
            keys = key_rows[key_starts[members] + np.minimum(np.arange(end), key_lengths[members] - 1)]
            groups.append(Group(len(members) * kv_heads, first, end))
            query_sources.append((query_starts[members] + nearest) * kv_heads + head)
            key_sources.append(keys * kv_heads + head)
            is_query.append((own == nearest).repeat(kv_heads, axis=1))
    queries, keys, real = (np.concatenate(x, axis=None) for x in (query_sources, key_sources, is_query))
    slots = np.empty(query_lengths.sum() * kv_heads, dtype=np.int64)
    slots[queries[real]] = np.flatnonzero(real)
    indices = (torch.from_numpy(index).to(device) for index in (queries, keys, slots, np.flatnonzero(~real)))
    return Layout(groups, *indices)


def _tiles(layout: Layout, window: int | None, like_queries: Tensors, like_keys: Tensors) -> Iterator[Any]:
    """Cut tensors laid out like the padded queries, and like the keys, into [batch, positions, width]."""
    heads_per_kv = like_queries[0].shape[1] // like_keys[0].shape[1]
    query_row = key_row = 0
    for batch, first, end in layout.groups:
        length = end - first
        queries = [x[query_row : query_row + batch * length].view(batch, length, -1) for x in like_queries]
        keys = [x[key_row : key_row + batch * end].view(batch, end, -1) for x in like_keys]
        query_row, key_row = query_row + batch * length, key_row + batch * end
        # Low tiles skip more of the masked triangle, and high ones take fewer calls.
        heads = batch * heads_per_kv
        height = min((2 * CALL_SCORES / heads) ** 0.5, TILE_SCORES / (heads * end))
        height = max(1, round(height / ALIGN)) * ALIGN
        for top in range(0, length, height):
            reach = max(0, first + top - window + 1) // ALIGN * ALIGN if window else 0
            seen = slice(reach, first + top + height)
            yield *(x[:, top : top + height] for x in queries), *(x[:, seen] for x in keys)


def _by_head(queries: Tensor, size: int) -> Tensor:
    """[batch, positions x heads that share a KV head, size]: such heads are just more rows of one matmul."""
    return queries.reshape(len(queries), -1, size)


@lru_cache(maxsize=64)
def _bias(queries: int, keys: int, window: int | None, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[queries, 1, keys], -inf where a key is hidden. The queries stand at the last keys."""
    distance = torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(keys, device=device)
    hidden = (distance < 0) | (distance >= (window or keys))
    return torch.zeros(queries, keys, dtype=dtype, device=device).masked_fill_(hidden, -torch.inf)[:, None]


def _probabilities(q: Tensor, k: Tensor, height: int, scoring: Scoring) -> tuple[Tensor, Any, Any]:
    """A tile's attention weights, the derivative of any soft cap, and the weight of any sink."""
    scores, keys, derivative = torch.bmm(q, k.mT), k.shape[1], None
    if cap := scoring.softcap:
        derivative = 1 - scores.div_(cap).tanh_().square()
        scores.mul_(cap)
    masked = keys if scoring.window and scoring.window < keys else height
    by_position = scores.view(len(q), height, -1, keys)
    by_position[..., -masked:].add_(_bias(height, masked, scoring.window, q.dtype, q.device))
    probabilities = scores.softmax(dim=-1)
    if scoring.sinks is None:
        return probabilities, derivative, None
    logsumexp = scores.amax(dim=-1).float() - probabilities.amax(dim=-1).float().log()
    sinks = scoring.sinks.view(-1, 1, by_position.shape[2])  # [KV heads, 1, their query heads]
    log_odds = (sinks - logsumexp.view(-1, len(sinks), *by_position.shape[1:3])).view(*q.shape[:2], 1)
    return probabilities.mul_((-log_odds).sigmoid()), derivative, log_odds.sigmoid()


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, _: Any, layout: Layout, scoring: Scoring) -> Any:
        ctx.layout, ctx.scoring, ctx.key_shape = layout, scoring, k.shape
        rows, size = k.shape[:2].numel(), k.shape[2]
        queries = q.reshape(rows, -1).index_select(0, layout.query_sources).mul_(scoring.scale or 1)
        keys, values = (x.reshape(rows, size).index_select(0, layout.key_sources) for x in (k, v))
        output = torch.empty_like(queries)
        kept, plain = [], not scoring.softcap and scoring.sinks is None
        for q_tile, out, k_tile, v_tile in _tiles(layout, scoring.window, [queries, output], [keys, values]):
            probabilities = _probabilities(_by_head(q_tile, size), k_tile, out.shape[1], scoring)[0]
            out.copy_(torch.bmm(probabilities, v_tile).view(out.shape))
            kept.append(probabilities if plain and k_tile.shape[1] <= KEPT_KEYS else None)
        ctx.save_for_backward(queries, keys, values, *kept)
        return output.index_select(0, layout.query_slots).view(q.shape)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, *kept = ctx.saved_tensors
        layout, scoring, (tokens, kv_heads, size) = ctx.layout, ctx.scoring, ctx.key_shape
        rows, heads = tokens * kv_heads, output_grad.shape[1]
        sink_grads = None if scoring.sinks is None else keys.new_zeros(heads, dtype=torch.float32)
        # Holds the output's gradient, and tile by tile takes that of the queries in its place.
        grads = output_grad.reshape(rows, -1).index_select(0, layout.query_sources)
        grads.index_fill_(0, layout.padding, 0)
        # A key's gradient is a sum over tiles and over the branches that share it, which bf16 would blur.
        key_grads, value_grads = torch.zeros(2, *keys.shape, dtype=torch.float32, device=keys.device)
        tiles = _tiles(layout, scoring.window, [queries, grads], [keys, values, key_grads, value_grads])
        for (q_tile, grad, k_tile, v_tile, k_grad, v_grad), probs in zip(tiles, kept, strict=True):
            q_tile, upstream, height = _by_head(q_tile, size), _by_head(grad, size), grad.shape[1]
            derivative = sink_probs = None
            if probs is None:
                probs, derivative, sink_probs = _probabilities(q_tile, k_tile, height, scoring)
            v_grad += torch.bmm(probs.mT, upstream)
            prob_grads = torch.bmm(upstream, v_tile.mT)
            score_grads = torch._softmax_backward_data(prob_grads, probs, -1, grad.dtype)
            if sink_grads is not None and sink_probs is not None:
                each = sink_probs[..., 0] * (prob_grads * probs).sum(dim=-1, dtype=torch.float32)
                sink_grads -= each.view(-1, kv_heads, height, heads // kv_heads).sum(dim=(0, 2)).flatten()
            if derivative is not None:
                score_grads.mul_(derivative)
            k_grad += torch.bmm(score_grads.mT, q_tile)
            grad.copy_(torch.bmm(score_grads, k_tile).view(grad.shape))
        q_grad = grads.index_select(0, layout.query_slots).mul_(scoring.scale).view(output_grad.shape)
        k_grad, v_grad = (
            x.new_zeros(rows, size).index_add_(0, layout.key_sources, x).view(ctx.key_shape).to(keys.dtype)
            for x in (key_grads, value_grads)
        )
        return q_grad, k_grad, v_grad, sink_grads, None, None
