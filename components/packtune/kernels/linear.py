"""Linear layers' matrix multiplications, which are most of a step.

With AVX-512, torch's own matmul reorders the weight piecemeal as it goes, and in fp32 does not use oneDNN.
Handing oneDNN the weight in the layout that it wants is quicker. With AVX2 alone, torch's own is the quicker.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from packtune.kernels.cpu import LANES

FEWEST_ROWS = 384  # to win back the time that reordering takes
NARROW = 64  # Reordering does not pay for a weight with a side this short, such as an adapter's.
INT8_ROWS = range(512, 2**17)  # Fewer do not pay for quantizing the weight, and more could overflow int32.
ACCUMULATED_FROM = 2**22  # values in a weight; for fewer, the Python call would cost more than it saves
ONEDNN_TYPES: list[torch.dtype] = []
if torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available():
    ONEDNN_TYPES = [torch.float32, *[torch.bfloat16] * torch.ops.mkldnn._is_mkldnn_bf16_supported()]


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x W^T, for x [tokens, inputs] and weight [outputs, inputs]."""
    matmul = torch.ops.packtune.linear if x.is_cpu and x.dtype in ONEDNN_TYPES else functional.linear
    if not (x.is_cpu or torch.compiler.is_compiling()) and weight.is_leaf and weight.requires_grad:
        matmul = _AccumulatingLinear.apply if weight.numel() >= ACCUMULATED_FROM else matmul
    output: Tensor = matmul(x, weight)
    return output


def int8_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`linear`, whose backward is mostly in int8. It needs `has_cpu_kernels`."""
    output: Tensor = (torch.ops.packtune.int8_linear if _int8_pays(weight) else linear)(x, weight)
    return output


def _int8_pays(weight: Tensor) -> bool:
    return weight.dtype == torch.bfloat16 and min(weight.shape) >= 256 and weight.shape[1] % LANES == 0


def grouped_linear(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """`linear` with weight [groups, outputs, inputs], of which group i takes the next counts[i] tokens."""
    aligned = all(size * x.dtype.itemsize % 16 == 0 for size in weight.shape[1:])
    if aligned and (
        len(x) < FEWEST_ROWS * len(weight) or not ONEDNN_TYPES if x.is_cpu else x.dtype == torch.bfloat16
    ):
        return functional.grouped_mm(x.contiguous(), weight.mT, offs=counts.cumsum(0, dtype=torch.int32))
    return torch.cat(list(map(linear, x.split_with_sizes(counts.tolist()), weight.unbind())))


def _forward(x: Tensor, weight: Tensor) -> Tensor:
    transposing = x.dtype == torch.bfloat16 and not weight.is_contiguous()  # Then reordering is slow.
    if len(x) < FEWEST_ROWS * (4 if transposing else 1) or min(weight.shape) <= NARROW:
        return x @ weight.T
    reordered = torch.ops.mkldnn._reorder_linear_weight(weight, len(x))
    output: Tensor = torch.ops.mkldnn._linear_pointwise(x, reordered, None, "none", [], "")
    return output


def weight_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    """gradient^T x. Reordering either costs more than it saves in bf16."""
    return linear(gradient.T, x.T) if x.dtype == torch.float32 else gradient.T @ x


def add_weight_gradient(total: Tensor, gradient: Tensor, x: Tensor) -> None:
    """Add gradient^T x to an fp32 `total`. A GPU does so inside the matmul, if it passes a check."""
    if x.dtype == torch.float32 and not (x.is_cpu and ONEDNN_TYPES):
        total.addmm_(gradient.T, x)
    elif x.is_cpu or not _adds_in_fp32(x.device, x.dtype):
        total.add_(weight_gradient(gradient, x))
    else:
        torch.addmm(total, gradient.T, x, out_dtype=torch.float32, out=total)


@cache
def _adds_in_fp32(device: torch.device, dtype: torch.dtype) -> bool:
    x, total = torch.ones(8, 16, device=device, dtype=dtype), torch.full((16, 16), 1001.0, device=device)
    with suppress(RuntimeError):
        torch.addmm(total, x.T, x, out_dtype=torch.float32, out=total)
    return bool((total == 1009).all())  # which bf16 cannot hold


class _AccumulatingLinear(torch.autograd.Function):
    """After a step's first microbatch, the matmul itself adds the weight's gradient to its fp32 sum."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight = weight  # Checkpointing would hand back a copy, which has no `grad`.
        return x @ weight.T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        (x,), weight = ctx.saved_tensors, ctx.weight
        if weight.grad is None or weight.grad.dtype != torch.float32:
            return gradient @ weight, gradient.T @ x
        add_weight_gradient(weight.grad, gradient, x)
        return gradient @ weight, None


def _remember(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    x, weight = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight)


def _gradients(gradient: Tensor, x: Tensor | None, weight: Tensor) -> list[Tensor]:
    """That of the input and, given x, that of the weight."""
    return [linear(gradient, weight.T), *([] if x is None else [weight_gradient(gradient, x)])]


@torch.library.custom_op("packtune::int8_gradients", mutates_args=())
def _int8_gradients(gradient: Tensor, x: Tensor | None, weight: Tensor) -> list[Tensor]:
    from packtune.kernels.cpu.int8 import int8_gradients

    return (int8_gradients if len(gradient) in INT8_ROWS else _gradients)(gradient, x, weight)


def _define(name: str, gradients: Callable[..., list[Tensor]]) -> None:
    """An operator, so that the compiler calls it as it is."""

    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return (*gradients(gradient, *ctx.saved_tensors), None)[:2]

    torch.library.define(name, "(Tensor x, Tensor weight) -> Tensor")
    torch.library.impl(name, "cpu", _forward)
    torch.library.register_fake(name, lambda x, weight: x.new_empty(x.shape[0], weight.shape[0]))
    torch.library.register_autograd(name, backward, setup_context=_remember)


@torch.library.custom_op("packtune::linear_plus", mutates_args=())
def linear_plus(x: Tensor, frozen: Tensor, narrow: Tensor, up: Tensor, int8: bool) -> Tensor:
    """x frozen^T + narrow up^T, in one of ONEDNN_TYPES. A compiled `addmm_` would copy the first term."""
    return _forward(x, frozen).addmm_(narrow, up.T)


def _remember_plus(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.int8 = inputs[4] and _int8_pays(inputs[1])


def _backward_plus(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    frozen, narrow, up = ctx.saved_tensors
    (x_grad,) = (_int8_gradients if ctx.int8 else _gradients)(gradient, None, frozen)
    return x_grad, None, gradient @ up, (narrow.T @ gradient).T, None


linear_plus.register_fake(lambda x, frozen, *_: x.new_empty(x.shape[0], frozen.shape[0]))
linear_plus.register_autograd(_backward_plus, setup_context=_remember_plus)
_int8_gradients.register_fake(_gradients)
_define("packtune::linear", _gradients)
_define("packtune::int8_linear", _int8_gradients)
