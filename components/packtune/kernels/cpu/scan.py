"""The chunked scan of recurrent/chunked.py for a CPU, in fp32, with each chunk's matrices in the cache.

A chunk is 32 tokens, filled up with zeros. With a the decay from its start, e the decay to its end, D that
between two of its tokens, and S the state before it:

    r = v - a (k S) - (D k k^T, below the diagonal) u  in the delta rule, and r = v in Mamba-2
    u = beta r
    output = a (q S) + (D q k^T) u
    next S = a[-1] S + k^T (e u)
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from packtune.kernels.cpu import LANES
from packtune.kernels.cpu.matrices import (
    column_dots,
    gather,
    mm,
    row_dots,
    scaled,
    scatter,
    transposed,
)
from packtune.kernels.cpu.simd import LOG2_E, broadcast, exp2, if_less, jit, load, matmul, store
from packtune.kernels.cpu.threads import parallel
from packtune.kernels.recurrent.chunked import FORGOTTEN

MOST_HEADS = 12  # in a task, so that their states stay in the second-level cache
PLACES = np.arange(LANES, dtype=np.float32)
BELOW_DIAGONAL = np.tri(LANES, k=-1, dtype=np.float32)
Array = Any


class Task(NamedTuple):
    """One segment, for some heads that have the same q and k. An array's rows count tokens times heads."""

    segment: int
    first: int  # token
    end: int
    head: int  # the first
    width: int  # how many heads
    heads: int  # of all tasks
    groups: int
    delta: bool


def fused_scan(inputs: list[Tensor], bounds: list[int], states: list[Tensor], delta: bool) -> Any:
    """The output and each segment's last state. Without first `states`, they are zeros."""
    groups, heads = inputs[1].shape[1], inputs[2].shape[1]
    most = max(1, min(MOST_HEADS, heads // torch.get_num_threads()))
    width = max(n for n in range(1, most + 1) if heads // groups % n == 0)
    tasks = [
        Task(segment, first, end, head, width, heads, groups, delta)
        for segment, (first, end) in enumerate(pairwise(bounds))
        for head in range(0, heads, width)
    ]
    return _FusedScan.apply(tasks, *(x.contiguous() for x in inputs), *states)


class _FusedScan(torch.autograd.Function):
    """Keeps only its inputs. Backward makes each chunk's state again."""

    @staticmethod
    def forward(ctx: Any, tasks: list[Task], *tensors: Tensor) -> tuple[Tensor, Tensor]:
        output, states = torch.empty_like(tensors[2]), _first_states(tasks, *tensors)
        parallel(_forward, tasks, *_by_row(*tensors[:5], output), states)
        ctx.save_for_backward(*tensors)
        ctx.tasks = tasks
        return output, states

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, last_grads: Tensor) -> tuple[Tensor | None, ...]:
        tensors, task = ctx.saved_tensors, ctx.tasks[0]
        (tokens, groups, size), state_grads = tensors[0].shape, last_grads.clone().contiguous()
        by_task = tensors[0].new_empty(2, tokens, task.heads // task.width, size)
        grads = list(map(torch.empty_like, tensors[2:5]))
        rows = _by_row(*tensors[:5], upstream.contiguous(), *by_task, *grads)
        parallel(_backward, ctx.tasks, *rows, _first_states(ctx.tasks, *tensors), state_grads)
        if by_task.shape[2] > groups:
            by_task = by_task.unflatten(2, (groups, -1)).sum(dim=3)
        return None, *by_task, *grads, *state_grads[: len(tensors) - 5]


def _by_row(*tensors: Tensor) -> list[Tensor]:
    return [x.flatten(0, 1) for x in tensors]


def _first_states(tasks: list[Task], q: Tensor, k: Tensor, v: Tensor, *rest: Tensor) -> Tensor:
    shape = tasks[-1].segment + 1, v.shape[1], k.shape[2], v.shape[2]
    return torch.stack(rest[2:]) if rest[2:] else torch.zeros(shape, dtype=torch.float32)


@jit
def _forward(task: Task, *arrays: Array) -> None:
    q, k, v, log_decay, beta, output, states = arrays
    for first in range(task.first, task.end, LANES):
        rows, queries, keys, scores, overlaps = _read_chunk(task, first, q, k)
        for head in range(task.head, task.head + task.width):
            state, gates = states[task.segment, head], _gates(log_decay, beta, rows + head)
            result = scaled(mm(queries, state), gates[0])
            u = _advance(state, keys, overlaps, gather(v, rows + head), gates, task.delta)
            matmul(result, scores * gates[1], u, True)
            scatter(output, rows + head, result)


@jit
def _backward(task: Task, *arrays: Array) -> None:
    q, k, v, log_decay, beta, upstream, q_grad, k_grad, v_grad, decay_grad, beta_grad = arrays[:11]
    states, state_grads = arrays[11][task.segment], arrays[12][task.segment]
    chunks, kept = [_read_chunk(task, first, q, k) for first in range(task.first, task.end, LANES)], []
    for rows, _, keys, _, overlaps in chunks:
        for head in range(task.head, task.head + task.width):
            state, r = states[head].copy(), gather(v, rows + head)
            gates = _gates(log_decay, beta, rows + head)
            kept.append((state, r, _advance(states[head], keys, overlaps, r, gates, task.delta), gates))

    for rows, queries, keys, scores, overlaps in chunks[::-1]:
        # These two have a lane for each token, which spares transposing the states.
        queries_grad, keys_grad = np.zeros((2, k.shape[1], LANES), np.float32)
        scores_grad, overlaps_grad = np.zeros((2, LANES, LANES), np.float32)
        queries_down = transposed(queries)
        for head in range(task.head + task.width - 1, task.head - 1, -1):
            state, r, u, (from_start, between, strength) = kept.pop()
            state_grad, output_grad = state_grads[head], gather(upstream, rows + head)
            u_grad = scaled(mm(keys, state_grad), between[-1])
            matmul(u_grad, transposed(scores * between), output_grad, True)
            r_grad = _solve(transposed(overlaps * between), u_grad, strength, task.delta, True)
            scatter(v_grad, rows + head, r_grad)
            beta_grad[rows + head] = row_dots(u_grad, r)[: len(rows)]

            u_down = transposed(u)
            own_scores_grad = mm(output_grad, u_down) * between
            scores_grad += own_scores_grad
            matmul(keys_grad, state_grad, transposed(scaled(u, between[-1])), True)
            read_grad = scaled(output_grad, from_start)
            own_queries_grad = mm(state, transposed(read_grad))
            queries_grad += own_queries_grad
            _fade(state_grad, from_start[-1])
            matmul(state_grad, queries.T, read_grad, True)
            if task.delta:
                read_grad = scaled(r_grad, -from_start)
                overlaps_grad -= mm(r_grad, u_down) * between * BELOW_DIAGONAL
                matmul(keys_grad, state, transposed(read_grad), True)
                matmul(state_grad, keys.T, read_grad, True)

            # A log-decay's gradient is the dot product of the state before it and that state's gradient.
            # From one token to the next, that gains v . d v and loses q . d q.
            changes = row_dots(gather(v, rows + head), r_grad) - row_dots(own_scores_grad, scores)
            changes -= column_dots(own_queries_grad, queries_down)
            running = row_dots(state, state_grad).sum()
            for i in range(len(rows)):
                row = rows[i] + head  # Where all is forgotten, `running` is only rounding noise.
                decay_grad[row] = 0 if log_decay[row] < FORGOTTEN else running
                running += changes[i]

        queries_grad, keys_grad = transposed(queries_grad), transposed(keys_grad)
        matmul(queries_grad, scores_grad, keys, True)
        matmul(keys_grad, scores_grad.T, queries, True)
        if task.delta:
            matmul(keys_grad, overlaps_grad + transposed(overlaps_grad), keys, True)
        scatter(q_grad, (rows + task.head) // task.width, queries_grad)
        scatter(k_grad, (rows + task.head) // task.width, keys_grad)


@jit
def _read_chunk(task: Task, first: int, q: Array, k: Array) -> tuple[Array, ...]:
    """The rows of head 0, then q, k, q k^T and, in the delta rule, k k^T."""
    tokens = np.arange(first, min(first + LANES, task.end))
    rows = tokens * task.groups + task.head * task.groups // task.heads
    queries, keys = gather(q, rows), gather(k, rows)
    keys_down = transposed(keys)
    scores = mm(queries, keys_down)
    return tokens * task.heads, queries, keys, scores, mm(keys, keys_down) if task.delta else scores


@jit
def _gates(log_decay: Array, beta: Array, rows: Array) -> tuple[Array, Array, Array]:
    """a, D and beta. The last row of D is e."""
    logs, from_start, strength = np.zeros((3, LANES), np.float32)
    between, running = np.empty((LANES, LANES), np.float32), 0.0
    for i in range(LANES):
        if i < len(rows):
            running, strength[i] = running + log_decay[rows[i]], beta[rows[i]]
        logs[i] = running
    store(from_start, 0, 0, _decay(load(logs, 0, 0)))
    for i in range(LANES):
        store(between, i, 0, if_less(i, load(PLACES, 0, 0), 0, _decay(broadcast(logs[i]) - load(logs, 0, 0))))
    return from_start, between, strength


@jit
def _advance(state: Array, keys: Array, overlaps: Array, v: Array, gates: Any, delta: bool) -> Array:
    """Return u. In place, move the state past the chunk, and turn v into r."""
    from_start, between, strength = gates
    if delta:
        matmul(v, scaled(keys, -from_start), state, True)
    u = _solve(overlaps * between, v, strength, delta, False)
    _fade(state, from_start[-1])
    matmul(state, keys.T, scaled(u, between[-1]), True)
    return u


@jit
def _solve(weights: Array, r: Array, beta: Array, delta: bool, backward: bool) -> Array:
    """beta r. In the delta rule, each row of r first loses the weighted results of those solved before it."""
    if not delta:
        return scaled(r, beta)
    u = np.empty_like(r)
    for i in range(LANES - 1, -1, -1) if backward else range(LANES):
        for j in range(0, r.shape[1], LANES):
            value = load(r, i, j)
            for other in range(i + 1, LANES) if backward else range(i):
                value = value - load(u, other, j) * weights[i, other]
            store(r, i, j, value)
            store(u, i, j, value * beta[i])
    return u


@jit
def _decay(logs: Any) -> Any:
    return if_less(logs, FORGOTTEN, 0, exp2(logs * LOG2_E))


@jit
def _fade(state: Array, factor: float) -> None:
    for i in range(len(state)):
        for j in range(0, state.shape[1], LANES):
            store(state, i, j, load(state, i, j) * factor)
