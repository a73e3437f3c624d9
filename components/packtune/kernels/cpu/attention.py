"""Flash attention for a CPU: a block of scores lives only in the first-level cache.

Scores are [keys, 32 queries], so a softmax runs down the lanes of a vector. The heads that share a KV head
are just more queries. Each matmul takes pairs of bf16 values along the dimension that it sums over.
"""

import math
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from packtune.kernels.cpu import LANES
from packtune.kernels.cpu.simd import (
    LOG2_E,
    TILE_ROWS,
    broadcast,
    exp2,
    if_less,
    jit,
    load,
    matmul,
    store,
)
from packtune.kernels.cpu.threads import parallel
from packtune.kernels.tiled_attention import Scoring
from packtune.packing.pack import Documents

KEYS = 96  # in a block of scores


class Task(NamedTuple):
    """Some queries of one document, for one KV head. Rows count a pack's tokens times its heads."""

    query_rows: Any  # [blocks, 32]
    positions: Any  # [blocks, 32], in the document; -1 for padding
    key_rows: Any  # padded to whole tiles
    first_block: int  # among those of all tasks
    first_key: int


def fused_attention(q: Tensor, k: Tensor, v: Tensor, documents: Documents, scoring: Scoring) -> Tensor:
    """For bf16, heads of a size that 32 divides, and no soft cap or sinks."""
    tasks = _tasks(documents, q.shape[1], k.shape[1], torch.get_num_threads())
    options = float(scoring.scale or q.shape[2] ** -0.5), scoring.window or 2**24
    rows = (x.contiguous().flatten(0, 1) for x in (q, k, v))
    output: Tensor = _FusedAttention.apply(*rows, tasks, options)
    return output.view(q.shape)


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, tasks: list[Task], options: Any) -> Tensor:
        blocks = tasks[-1].first_block + len(tasks[-1].positions)
        output, logsumexp = torch.empty_like(q), torch.empty(blocks, LANES, dtype=torch.float32)
        parallel(_forward, tasks, *options, q, k, v, output, logsumexp)
        ctx.save_for_backward(q, k, v, output, logsumexp)
        ctx.tasks, ctx.options = tasks, options
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, *_ = saved = ctx.saved_tensors
        rows = np.concatenate([task.key_rows for task in ctx.tasks])
        q_grad, by_task = torch.empty_like(q), np.empty((2, len(rows), k.shape[1]), np.float32)
        parallel(_backward, ctx.tasks, *ctx.options, *saved, output_grad.contiguous(), q_grad, *by_task)
        kv_grads = k.new_empty(2, *k.shape)
        parallel(_sum_by_key, range(2), rows, by_task, kv_grads)
        return q_grad, *kv_grads, None, None


@lru_cache(maxsize=4)
def _tasks(documents: Documents, heads: int, kv_heads: int, threads: int) -> list[Task]:
    """The longest first. A long document is cut into pieces of equal work, so that all threads have some."""
    ends, shared = np.array(documents.key_lengths), documents.key_rows
    firsts = ends - documents.query_lengths
    paths = np.split(np.arange(ends.sum()) if shared is None else shared.numpy(), ends.cumsum()[:-1])
    most, pieces = (ends**2 - firsts**2).sum() * kv_heads / (2 * threads), []
    for first, end, path in zip(firsts, ends, paths, strict=True):
        squares = np.linspace(first**2, end**2, 1 + math.ceil((end**2 - first**2) / most))
        pieces += [(a, path[:b]) for a, b in pairwise(np.unique(np.sqrt(squares).round().astype(int)))]

    tasks, blocks, keys, group = [], 0, 0, heads // kv_heads
    for first, path in sorted(pieces, key=lambda piece: piece[0] ** 2 - len(piece[1]) ** 2):
        count = (len(path) - first) * group
        lanes = np.arange(count + -count % LANES).reshape(-1, LANES)
        positions = np.where(lanes < count, first + lanes // group, -1).astype(np.int32)
        padded = path[np.arange(len(path) + -len(path) % TILE_ROWS).clip(max=len(path) - 1)]
        for head in range(kv_heads):
            query_rows = path[positions] * heads + head * group + lanes % group
            tasks.append(Task(query_rows, positions, padded * kv_heads + head, blocks, keys))
            blocks, keys = blocks + len(lanes), keys + len(padded)
    return tasks


@jit
def _forward(task: Task, scale: float, window: int, *arrays: Any) -> None:
    """An online softmax, in base 2."""
    q, k, v, output, logsumexp = arrays
    keys, values_down = _paired_across(k, task.key_rows), _paired_down(v, task.key_rows)
    scores, probs_down = np.empty((KEYS, LANES), np.float32), np.empty((KEYS // 2, LANES), np.uint32)
    sums, factors = np.empty((LANES, q.shape[1]), np.float32), np.empty(LANES, np.float32)
    for block in range(len(task.positions)):
        rows, positions = task.query_rows[block], task.positions[block]
        queries, own = _transposed(q, rows), load(positions, 0, 0)
        largest, total = broadcast(-1e30), broadcast(1)
        first, end = _reach(positions, window)
        for start in range(first, end, KEYS):
            count, before = min(KEYS, end - start), largest
            matmul(scores, keys[start : start + count], queries, False)
            for i in range(count):
                score = _masked(load(scores, i, 0) * (scale * LOG2_E), start + i, own, window)
                largest = if_less(largest, score, score, largest)
                store(scores, i, 0, score)
            store(factors, 0, 0, exp2(before - largest))
            total = total * load(factors, 0, 0)
            for i in range(count // 2):
                pair = exp2(load(scores, 2 * i, 0) - largest), exp2(load(scores, 2 * i + 1, 0) - largest)
                total = total + (pair[0] + pair[1])
                store(probs_down, i, 0, pair)
            for lane in range(LANES if start > first else 0):
                for j in range(0, q.shape[1], LANES):
                    store(sums, lane, j, load(sums, lane, j) * factors[lane])
            matmul(sums, probs_down.T, values_down[start // 2 : (start + count) // 2], start > first)
        store(factors, 0, 0, total)
        store(logsumexp, task.first_block + block, 0, largest)
        for lane in range(LANES):
            logsumexp[task.first_block + block, lane] += np.log2(factors[lane])
            if positions[lane] >= 0:
                _store_row(output, rows[lane], sums, lane, 1 / factors[lane])


@jit
def _backward(task: Task, scale: float, window: int, *arrays: Any) -> None:
    """d loss / d scores = probs * (d loss / d probs - the sum of output * upstream)."""
    q, k, v, output, logsumexp, upstream, q_grad, k_grads, v_grads = arrays
    seen, place = task.key_rows, slice(task.first_key, task.first_key + len(task.key_rows))
    keys, values, keys_down = _paired_across(k, seen), _paired_across(v, seen), _paired_down(k, seen)
    k_grad, v_grad = k_grads[place], v_grads[place]
    k_grad.fill(0)
    v_grad.fill(0)
    scores, prob_grads = np.empty((KEYS, LANES), np.float32), np.empty((KEYS, LANES), np.float32)
    probs, score_grads = np.empty((KEYS, LANES), np.uint16), np.empty((KEYS, LANES), np.uint16)
    score_grads_down = np.empty((KEYS // 2, LANES), np.uint32)
    sums, means = np.empty((LANES, q.shape[1]), np.float32), np.empty(LANES, np.float32)
    for block in range(len(task.positions)):
        rows, positions = task.query_rows[block], task.positions[block]
        queries, grads = _transposed(q, rows), _transposed(upstream, rows)
        queries_down, grads_down = _paired_down(q, rows), _paired_down(upstream, rows)
        matmul(scores, _paired_across(output, rows), grads, False)
        for lane in range(LANES):
            means[lane] = scores[lane, lane]
        mean, total = load(means, 0, 0), load(logsumexp, task.first_block + block, 0)
        own = previous = load(positions, 0, 0)
        first, end = _reach(positions, window)
        for start in range(first, end, KEYS):
            count = min(KEYS, end - start)
            matmul(scores, keys[start : start + count], queries, False)
            matmul(prob_grads, values[start : start + count], grads, False)
            for i in range(count):
                prob = exp2(_masked(load(scores, i, 0) * (scale * LOG2_E) - total, start + i, own, window))
                grad = prob * ((load(prob_grads, i, 0) - mean) * scale)
                store(probs, i, 0, prob)
                store(score_grads, i, 0, grad)
                if i % 2:
                    store(score_grads_down, i // 2, 0, (previous, grad))
                previous = grad
            matmul(v_grad[start:], probs.view(np.uint32)[:count], grads_down, True)
            matmul(k_grad[start:], score_grads.view(np.uint32)[:count], queries_down, True)
            matmul(sums, score_grads_down.T, keys_down[start // 2 : (start + count) // 2], start > first)
        for lane in range(LANES):
            if positions[lane] >= 0:
                _store_row(q_grad, rows[lane], sums, lane, 1.0)


@jit
def _sum_by_key(n: int, rows: Any, by_task: Any, grads: Any) -> None:
    """The tasks that share a key each have a part of its gradient. Those are added in fp32."""
    parts, sums = by_task[n], np.zeros(grads.shape[1:], np.float32)
    for i in range(len(rows)):
        for j in range(0, sums.shape[1], LANES):
            store(sums, rows[i], j, load(sums, rows[i], j) + load(parts, i, j))
    grad = grads[n]
    for row in range(len(sums)):
        _store_row(grad, row, sums, row, 1.0)


@jit
def _paired_across(x: Any, rows: Any) -> Any:
    """x[rows] as pairs of neighbouring columns."""
    gathered = np.empty((len(rows), x.shape[1]), np.uint16)
    for i in range(len(rows)):
        _store_row(gathered, i, x, rows[i], 1.0)
    return gathered.view(np.uint32)


@jit
def _paired_down(x: Any, rows: Any) -> Any:
    """x[rows] as pairs of neighbouring rows."""
    pairs = np.empty((len(rows) // 2, x.shape[1]), np.uint32)
    for i in range(len(pairs)):
        for j in range(0, x.shape[1], LANES):
            store(pairs, i, j, (load(x, rows[2 * i], j), load(x, rows[2 * i + 1], j)))
    return pairs


@jit
def _transposed(x: Any, rows: Any) -> Any:
    """A block of queries, as pairs of neighbouring columns, with a lane for each query."""
    words, pairs = x.view(np.uint32), np.empty((x.shape[1] // 2, LANES), np.uint32)
    for lane in range(LANES):
        row = np.uintp(rows[lane])  # A signed index would be checked for counting from the end.
        for j in range(len(pairs)):
            pairs[j, lane] = words[row, j]
    return pairs


@jit
def _reach(positions: Any, window: int) -> tuple[int, int]:
    """The bounds of the keys that a block of queries sees, in whole tiles."""
    first = max(0, positions[0] - window + 1)
    return first - first % TILE_ROWS, (positions.max() // TILE_ROWS + 1) * TILE_ROWS


@jit
def _masked(scores: Any, key: int, positions: Any, window: int) -> Any:
    return if_less(positions, key, -np.inf, if_less(positions, key + window, scores, -np.inf))


@jit
def _store_row(target: Any, row: int, source: Any, source_row: int, factor: float) -> None:
    for j in range(0, target.shape[1], LANES):
        store(target, row, j, load(source, source_row, j) * factor)
