"""Causal attention within each document of a pack, on the fastest kernel that works here."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.types import Device

from packtune.kernels.check import SWITCHES, fault, going_on_without, random_inputs
from packtune.kernels.cpu import LANES, has_cpu_kernels
from packtune.kernels.cross_entropy import soft_cap
from packtune.kernels.gpu.attention import attend as attend_in_triton
from packtune.kernels.tiled_attention import Scoring, tiled_attention
from packtune.packing.pack import Documents, make_documents

Kernel = Callable[[Tensor, Tensor, Tensor, Documents, Scoring], Tensor]
FALLBACK, FUSED_CPU = "per-document", "fused CPU"

# Newest first: each release's module, and the window that it takes to mean none.
FLASH_RELEASES = {
    "flash-attn 4": ("flash_attn.cute", (None, None)),
    "flash-attn 3": ("flash_attn_interface", (-1, -1)),
    "flash-attn 2": ("flash_attn", (-1, -1)),
}


def attention_backend(
    device: torch.device, dtype: torch.dtype, head_size: int, softcap: bool = False, sinks: bool = False
) -> str:
    """The name of the kernel for such a layer. A flash kernel must first solve a small problem right."""
    if dtype == torch.float32:
        return FALLBACK
    if device.type == "cpu":
        plain = dtype == torch.bfloat16 and head_size % LANES == 0 and not softcap and not sinks
        return FUSED_CPU if plain and SWITCHES.attention != FALLBACK and has_cpu_kernels() else FALLBACK
    mode = SWITCHES.attention, torch.are_deterministic_algorithms_enabled()
    return _first_that_works(mode, device, dtype, head_size, softcap, sinks)


@cache  # for each mode, since on some GPUs a kernel has no deterministic backward
def _first_that_works(mode: tuple[str, bool], *problem: Any) -> str:
    wanted = [name for name in KERNELS if name.replace(" ", "-").endswith(mode[0])]
    for name in takewhile(FALLBACK.__ne__, dict.fromkeys([*wanted, *KERNELS])):
        if not (cause := attention_fault(KERNELS[name], *problem)):
            return name
        if name in wanted or "No module named 'flash_attn" not in cause:
            going_on_without(f"{name} for heads of {problem[2]}", cause)
    return FALLBACK


@torch.inference_mode(False)  # Flash kernels save cu_seqlens for backward.
def attention_fault(
    kernel: Kernel, device: Device, dtype: torch.dtype, size: int, softcap: bool = False, sinks: bool = False
) -> str | None:
    """How it differs from the fp32 per-document path, with grouped heads, a prefix and a window."""
    key_rows = torch.cat([torch.arange(49), torch.arange(20), torch.arange(49, 72)])
    documents = make_documents([40, 9, 23], [40, 9, 43], key_rows).to(str(device))

    def run(attend: Kernel, compute_dtype: torch.dtype, window: int | None, *inputs: Tensor) -> Tensor:
        q, k, v, *logits = (x.to(compute_dtype) for x in inputs)
        scoring = Scoring(window, 0.7 * size**-0.5, 1.0 if softcap else None, *logits)
        return attend(q, k, v, documents, scoring).to(dtype)

    inputs = random_inputs(device, dtype, *[(72, heads, size) for heads in (6, 2, 2)], *[(6,)] * sinks)
    tried, reference = partial(run, kernel, dtype), partial(run, tiled_attention, torch.float32)
    faults = (fault(partial(tried, window), partial(reference, window), inputs) for window in (None, 8))
    return next(filter(None, faults), None)


def _flash_attn(name: str, q: Tensor, k: Tensor, v: Tensor, documents: Documents, scoring: Scoring) -> Any:
    module, no_window = FLASH_RELEASES[name]  # They agree on the arguments' names, but not on their places.
    extras = {"softcap": scoring.softcap, "learnable_sink": scoring.sinks}  # Older releases lack them.
    attend = import_module(module).flash_attn_varlen_func
    if name == "flash-attn 3" and q.is_cuda and torch.cuda.get_device_capability(q.device)[0] != 9:
        raise NotImplementedError("it is for Hopper GPUs, and on others it may end the process.")
    output = attend(
        q,
        *_gather_keys(k, v, documents),
        cu_seqlens_q=documents.cu_seqlens_q,
        cu_seqlens_k=documents.cu_seqlens_k,
        max_seqlen_q=max(documents.query_lengths),
        max_seqlen_k=max(documents.key_lengths),
        softmax_scale=scoring.scale,
        causal=True,
        window_size=(scoring.window - 1, 0) if scoring.window else no_window,
        deterministic=torch.are_deterministic_algorithms_enabled(),
        **{key: value for key, value in extras.items() if value is not None},
    )
    return output[0] if isinstance(output, tuple) else output


def _torch_varlen(q: Tensor, k: Tensor, v: Tensor, documents: Documents, scoring: Scoring) -> Tensor:
    if scoring.softcap or scoring.sinks is not None:
        raise NotImplementedError("torch's varlen_attn has neither soft caps nor sinks.")
    bounds = documents.cu_seqlens_q, documents.cu_seqlens_k
    longest = max(documents.query_lengths), max(documents.key_lengths)
    options = {"scale": scoring.scale, "window_size": (scoring.window - 1 if scoring.window else -1, 0)}
    return _varlen_attn()(q, *_gather_keys(k, v, documents), *bounds, *longest, **options)


def _triton(q: Tensor, k: Tensor, v: Tensor, documents: Documents, scoring: Scoring) -> Any:
    return attend_in_triton(q, *_gather_keys(k, v, documents), scoring.sinks, documents, scoring)


@cache
def _varlen_attn() -> Callable[..., Tensor]:
    from torch.nn.attention.varlen import varlen_attn

    # torch 2.11 takes fewer KV heads as they are. Later releases want to be told.
    flags = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
    return partial(varlen_attn, **flags)  # type: ignore[arg-type, return-value]


def _gather_keys(k: Tensor, v: Tensor, documents: Documents) -> tuple[Tensor, Tensor]:
    """Give each document a copy of its shared prefix. Flash kernels align queries with the last keys."""
    rows, gather = documents.key_rows, _Gather.apply
    return (k, v) if rows is None else (gather(k, rows), gather(v, rows))


class _Gather(torch.autograd.Function):
    """x[rows]. Backward sums the gradients of many branches in fp32, and without sorting the rows."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor) -> Tensor:
        ctx.rows, ctx.shape = rows, x.shape
        return x.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.new_zeros(ctx.shape, dtype=torch.float32).index_add_(0, ctx.rows, grad.float()), None


def masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    """The reference, for padded samples and a dense mask [samples, 1, length, length]."""
    q, k, v = (tensor.unflatten(0, (len(mask), -1)).transpose(1, 2) for tensor in (q, k, v))
    mask = mask.triu(1 - scoring.window) if scoring.window else mask
    if not scoring.softcap and scoring.sinks is None:
        output = scaled_dot_product_attention(q, k, v, mask, scale=scoring.scale, enable_gqa=True)
    else:
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
        scores = soft_cap(q @ k.mT * (scoring.scale or q.shape[3] ** -0.5), scoring.softcap)
        scores = scores.masked_fill(~mask, -torch.inf)
        if scoring.sinks is not None:
            scores = torch.cat([scores, scoring.sinks[:, None, None].expand(*scores.shape[:3], 1)], dim=-1)
        output = scores.softmax(dim=-1)[..., : k.shape[2]].to(v.dtype) @ v
    return output.transpose(1, 2).flatten(0, 1)


KERNELS: dict[str, Callable[..., Tensor]] = {
    **{name: partial(_flash_attn, name) for name in FLASH_RELEASES},
    "torch varlen_attn": _torch_varlen,
    "triton": _triton,
    FALLBACK: tiled_attention,  # A GPU tries those above it, in order.
    FUSED_CPU: lambda *inputs: import_module("packtune.kernels.cpu.attention").fused_attention(*inputs),
}
