"""Causal attention within each document of a pack, on the fastest kernel that works here."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from packtune.model.split_attention import split_attention
from packtune.model.tiled_attention import tiled_attention
from packtune.packing.pack import Documents, make_documents

Kernel = Callable[[Tensor, Tensor, Tensor, Documents, int | None], Tensor]

# Newest first: each release's module, and the window that it takes to mean none.
FLASH_RELEASES = {
    "flash-attn 4": ("flash_attn.cute", (None, None)),
    "flash-attn 3": ("flash_attn_interface", (-1, -1)),
    "flash-attn 2": ("flash_attn", (-1, -1)),
}


def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, documents: Documents, window: int | None = None
) -> Tensor:
    """Attend from q [tokens, heads, size] to k and v [tokens, kv_heads, size]. The result is shaped like q.

    A token sees itself and what came before it in its document, at most `window` tokens in all.
    """
    if documents.mask is not None:
        return _masked_attention(q, k, v, documents.mask, window)
    attend = partial(KERNELS[attention_backend(q.device, q.dtype, q.shape[2])], window=window)
    if documents.split is None:
        return attend(q, k, v, documents)
    own = sum(documents.query_lengths)
    whole, part = zip(*(x.split_with_sizes([own, len(x) - own]) for x in (q, k, v)), strict=True)
    attended = split_attention(part[0], part[1], part[2], documents.split, attend)
    return torch.cat([attend(*whole, documents), attended]) if own else attended


def attention_backend(device: torch.device, dtype: torch.dtype, head_size: int) -> str:
    """The name of the kernel in use. A flash kernel must first give the right answer to a small problem."""
    if device.type == "cpu" or dtype == torch.float32:
        return "per-document"
    return _first_that_works(device, dtype, head_size, torch.are_deterministic_algorithms_enabled())


@cache  # for each mode, since on some GPUs a kernel has no deterministic backward
def _first_that_works(device: torch.device, dtype: torch.dtype, head_size: int, deterministic: bool) -> str:
    *fused, fallback = KERNELS
    return next((name for name in fused if passes_check(KERNELS[name], device, dtype, head_size)), fallback)


def passes_check(kernel: Kernel, device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether outputs and gradients match the fp32 per-document path, with grouped heads and a prefix."""
    documents = make_documents(
        [40, 9, 23], [40, 9, 43], torch.cat([torch.arange(49), torch.arange(20), torch.arange(49, 72)])
    ).to(device)

    def results(attend: Kernel, compute_dtype: torch.dtype, window: int | None) -> list[Tensor]:
        random = torch.Generator().manual_seed(0)
        *qkv, upstream = (
            torch.randn(72, n, head_size, generator=random).to(device, compute_dtype) for n in (6, 2, 2, 6)
        )
        q, k, v = (tensor.requires_grad_() for tensor in qkv)
        output = attend(q, k, v, documents, window)
        return [tensor.float() for tensor in (output, *torch.autograd.grad(output, qkv, upstream))]

    try:
        with torch.inference_mode(False), torch.enable_grad():
            return all(
                (found - expected).norm() < 0.03 * expected.norm()
                for window in (None, 8)
                for found, expected in zip(
                    results(kernel, dtype, window),
                    results(tiled_attention, torch.float32, window),
                    strict=True,
                )
            )
    except Exception:  # Not installed, or not for this torch, GPU or head size: all mean no.
        return False


def _flash_attn(name: str, q: Tensor, k: Tensor, v: Tensor, documents: Documents, window: int | None) -> Any:
    module, no_window = FLASH_RELEASES[name]  # They agree on the arguments' names, but not on their places.
    output = import_module(module).flash_attn_varlen_func(
        q,
        *_gather_keys(k, v, documents),
        cu_seqlens_q=documents.query_bounds,
        cu_seqlens_k=documents.key_bounds,
        max_seqlen_q=max(documents.query_lengths),
        max_seqlen_k=max(documents.key_lengths),
        causal=True,
        window_size=(window - 1, 0) if window else no_window,
        deterministic=torch.are_deterministic_algorithms_enabled(),
    )
    return output[0] if isinstance(output, tuple) else output


def _torch_varlen(q: Tensor, k: Tensor, v: Tensor, documents: Documents, window: int | None) -> Tensor:
    output: Tensor = _varlen_attn()(
        q,
        *_gather_keys(k, v, documents),
        documents.query_bounds,
        documents.key_bounds,
        max(documents.query_lengths),
        max(documents.key_lengths),
        window_size=(window - 1 if window else -1, 0),
    )
    return output


@cache
def _varlen_attn() -> Callable[..., Tensor]:
    from torch.nn.attention.varlen import varlen_attn

    # torch 2.11 takes fewer KV heads as they are. Later releases want to be told.
    flags = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
    attend: Callable[..., Any] = varlen_attn
    return partial(attend, **flags)


def _gather_keys(k: Tensor, v: Tensor, documents: Documents) -> tuple[Tensor, Tensor]:
    """Give each document a copy of its shared prefix. Flash kernels align queries with the last keys."""
    rows = documents.key_rows
    if rows is None:
        return k, v
    return _Gather.apply(k, rows), _Gather.apply(v, rows)  # type: ignore[no-untyped-call]


class _Gather(torch.autograd.Function):
    """x[rows]. Backward sums the gradients of many branches in fp32, and without sorting the rows."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor) -> Tensor:
        ctx.rows, ctx.shape = rows, x.shape
        return x.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.new_zeros(ctx.shape, dtype=torch.float32).index_add_(0, ctx.rows, grad.float()), None


def _masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, window: int | None) -> Tensor:
    """The reference, for padded rows and a dense mask [rows, 1, length, length]."""
    q, k, v = (tensor.unflatten(0, (len(mask), -1)).transpose(1, 2) for tensor in (q, k, v))
    output = scaled_dot_product_attention(q, k, v, mask.triu(1 - window) if window else mask, enable_gqa=True)
    return output.transpose(1, 2).flatten(0, 1)


KERNELS: dict[str, Callable[..., Tensor]] = {
    **{name: partial(_flash_attn, name) for name in FLASH_RELEASES},
    "torch varlen_attn": _torch_varlen,
    "per-document": tiled_attention,
}
