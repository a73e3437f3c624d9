"""Scan a pack, segment by segment, on the fastest kernel that works here."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from packtune.kernels.check import SWITCHES, fault, going_on_without, random_inputs
from packtune.kernels.cpu import LANES, has_numba
from packtune.kernels.recurrent.chunked import chunk_shape, chunked_scan
from packtune.kernels.recurrent.layout import NONE, make_schedule
from packtune.packing.pack import Documents, make_documents

# The values of v in one batch of the torch kernel. A CPU's batch stays in its cache.
CPU_BATCH, GPU_BATCH = 2**19, 2**25

# A kernel takes each input's segments and their first states, and gives their outputs and last states.
Segments = Sequence[Tensor]
Kernel = Callable[[list[Segments], Segments, bool, bool], tuple[Segments, Tensor | None]]


def scan(inputs: Sequence[Tensor], documents: Documents, delta: bool) -> Tensor:
    """The output of the delta rule or of Mamba-2's (see chunked.py), shaped like v.

    The inputs are q and k [tokens, groups, key size], v [tokens, heads, value size], and log_decay and beta
    [tokens, heads] in fp32. Each group serves consecutive heads.
    """
    _, k, v, *_ = inputs
    sizes, wide = (k.shape[2], v.shape[2]), v.dtype == torch.float32
    if v.is_cpu:
        rounds = v.dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("avx512_bf16")
        fused = (wide or rounds) and not any(size % LANES for size in sizes) and has_numba()
        return _scan(inputs, documents, delta, _numba if fused else _torch)
    fused = not wide and SWITCHES.fused and fla_works(v.device, v.dtype, *sizes, delta)
    return _scan(inputs, documents, delta, _fla if fused else _torch)


def _scan(inputs: Sequence[Tensor], documents: Documents, delta: bool, kernel: Kernel) -> Tensor:
    v = inputs[2]
    tokens = max((CPU_BATCH if v.is_cpu else GPU_BATCH) // v.shape[1:].numel(), 128)
    segments, batches, continued = make_schedule(documents, tokens if kernel is _torch else None)
    parts = [x.split_with_sizes([segment.length for segment in segments]) for x in inputs]
    outputs: dict[int, Tensor] = {}
    states: dict[int, Tensor] = {}
    for batch in batches:
        first = [states[segments[n].parent] for n in batch if segments[n].parent != NONE]
        keep_state = not continued.isdisjoint(batch)
        found, last = kernel([[part[n] for n in batch] for part in parts], first, delta, keep_state)
        outputs.update(zip(batch, found, strict=True))
        if last is not None:  # A view would keep the states of the whole batch.
            states |= {n: state.clone() for n, state in zip(batch, last, strict=True) if n in continued}
    return torch.cat([outputs[n] for n in range(len(segments))])


def _torch(inputs: list[Segments], states: Segments, delta: bool, keep_state: bool) -> tuple[Segments, Any]:
    lengths = [len(x) for x in inputs[0]]
    count, size = chunk_shape(max(lengths))
    gaps = [count * size - length for length in lengths]

    def padded(parts: Segments) -> Tensor:  # Zeros neither decay the state nor add to it.
        zeros = {gap: parts[0].new_zeros(gap, *parts[0].shape[1:]) for gap in set(gaps)}
        joined = torch.cat([*chain(*zip(parts, map(zeros.__getitem__, gaps), strict=True))])
        return joined.view(len(parts), count, size, *joined.shape[1:])

    def run(*flat: Tensor) -> tuple[Tensor, Tensor | None]:
        *parts, first = (flat[n : n + len(gaps)] for n in range(0, 6 * len(gaps), len(gaps)))
        return chunked_scan(
            list(map(padded, parts)), torch.stack(first) if first else None, delta, keep_state
        )

    # Only the inputs are kept for backward, and not the state of every chunk.
    output, last = checkpoint(run, *chain(*inputs, states), use_reentrant=False, preserve_rng_state=False)
    return output.flatten(0, 2).split_with_sizes([*chain(*zip(lengths, gaps, strict=True))])[::2], last


def _numba(inputs: list[Segments], states: Segments, delta: bool, keep_state: bool) -> tuple[Segments, Any]:
    from packtune.kernels.cpu.scan import fused_scan

    lengths, joined = [len(x) for x in inputs[0]], [torch.cat([*parts]) for parts in inputs]
    output, last = fused_scan(joined, [0, *accumulate(lengths)], [*states], delta)
    return output.split_with_sizes(lengths), last


def _fla(inputs: list[Segments], states: Segments, delta: bool, keep_state: bool) -> tuple[Segments, Any]:
    """flash-linear-attention's kernels. Mamba-2's rule is what it calls simple gated linear attention."""
    lengths = [len(x) for x in inputs[0]]
    q, k, v, log_decay, beta = (torch.cat([*parts])[None] for parts in inputs)
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
    if delta:
        kernel = partial(import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule, beta=beta)
    else:
        kernel, v = import_module("fla.ops.simple_gla").chunk_simple_gla, (v * beta[..., None]).to(v.dtype)
    bounds = torch.tensor([0, *accumulate(lengths)])
    output, last = kernel(
        q,
        k,
        v,
        g=log_decay,
        scale=1.0,
        initial_state=torch.stack([*states]) if states else None,
        output_final_state=keep_state,
        cu_seqlens=bounds.to(v.device, non_blocking=True),
        cu_seqlens_cpu=bounds,
    )
    return output.squeeze(0).split_with_sizes(lengths), last


@cache
def fla_works(device: torch.device, dtype: torch.dtype, key_size: int, value_size: int, delta: bool) -> bool:
    """Whether its outputs and gradients match the fp32 torch kernel's, with grouped heads and a prefix."""
    documents = make_documents([90, 23, 9], [90, 93, 9])

    def run(kernel: Kernel, compute_dtype: torch.dtype, *inputs: Tensor) -> Tensor:
        q, k, v = (x.to(compute_dtype) for x in inputs[:3])
        rates, beta = inputs[3].float().sigmoid()
        scaled = [q * key_size**-0.5, k * key_size**-0.5, v, -0.05 * rates, beta]
        return _scan(scaled, documents, delta, kernel).to(dtype)

    inputs = random_inputs(device, dtype, *[(122, 2, key_size)] * 2, (122, 4, value_size), (2, 122, 4))
    if cause := fault(partial(run, _fla, dtype), partial(run, _torch, torch.float32), inputs):
        going_on_without("flash-linear-attention (pip install fla-core)", cause)
    return not cause
