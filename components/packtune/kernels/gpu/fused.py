"""One GPU kernel each for what torch does in several. They need no tracing, so they suit a short run."""

import math
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from packtune.kernels.check import SWITCHES, fault, going_on_without, random_inputs
from packtune.kernels.device import has_compiler
from packtune.kernels.linear import add_weight_gradient
from packtune.kernels.rounding import Dither, fixed_dither, join, split_into

BLOCK = 1024  # values for each program
Curve = tuple[float, float]  # a and b of the activation x sigmoid(a x + b x^3)
SILU, GELU_TANH = (1.0, 0.0), (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


def launch(kernel: str, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    if all(grid):
        function = getattr(import_module("packtune.kernels.gpu.triton_kernels"), kernel)
        function[grid](*args, **constants, enable_fp_fusion=True)


def _for_each(kernel: str, count: int, *args: Any, **constants: Any) -> None:
    launch(kernel, (-(-count // BLOCK),), *args, count, BLOCK=BLOCK, **constants)


def plain_gate(x: Tensor, up: Any, curve: Curve) -> Any:
    return x * (curve[0] * x + curve[1] * x**3).sigmoid() * up


class _Gate(torch.autograd.Function):
    """`plain_gate` for x and up of one shape and dtype. Backward computes the activation again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor, curve: Curve) -> Tensor:
        rows = [_dense_rows(each.reshape(-1, x.shape[-1])) for each in (x, up)]
        ctx.save_for_backward(*rows)
        ctx.rest, out = (rows[0].stride(0), rows[1].stride(0), *curve), x.new_empty(x.shape)
        _for_each("gate", x.numel(), *rows, None, out, None, *ctx.rest, WIDTH=x.shape[-1])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads, rows = [grad.new_empty(grad.shape) for _ in range(2)], ctx.saved_tensors
        _for_each("gate", grad.numel(), *rows, grad.contiguous(), *grads, *ctx.rest, WIDTH=grad.shape[-1])
        return *grads, None


def plain_rotate(x: Tensor, cos: Tensor, sin: Tensor, head_dim: int) -> Tensor:
    """RoPE, for x [1, heads, tokens, size] or [1, tokens, heads, size] and cos [1, tokens, rotated size]."""
    half = cos.shape[2] // 2
    first, second, rest = x.split([half, half, x.shape[3] - 2 * half], dim=3)
    cos, sin = cos.unsqueeze(head_dim), sin.unsqueeze(head_dim)
    turned = x[..., : 2 * half] * cos + torch.cat([-second, first], dim=3) * sin
    return torch.cat([turned.to(x.dtype), rest], dim=3)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, head_dim: int) -> Tensor:
        ctx.rest = cos.contiguous(), sin.contiguous(), head_dim
        return _rotate(x, *ctx.rest, back=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _rotate(grad, *ctx.rest, back=True), None, None, None


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, head_dim: int, *, back: bool) -> Tensor:
    x, heads, size, half = _dense_rows(x), x.shape[head_dim], x.shape[3], cos.shape[2] // 2
    out = torch.empty_permuted(x.shape, (0, 3 - head_dim, head_dim, 3), dtype=x.dtype, device=x.device)
    if 2 * half < size:
        out.copy_(x)
    args = x, cos, sin, out, x.stride(3 - head_dim), x.stride(head_dim)
    _for_each("rotate", cos.shape[1] * heads * half, *args, heads, size, half, back)
    return out


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


class _LowRank(torch.autograd.Function):
    """x W^T + scale x A^T B^T for the frozen W that `weight` gives. The matmuls do all scaling and adding."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, b: Tensor, weight: Any, scale: float) -> Tensor:
        down, up = a.to(x.dtype), b.to(x.dtype)
        narrow = x.new_empty(len(x), len(a)).addmm_(x, down.T, beta=0, alpha=scale)
        ctx.save_for_backward(x, narrow, down, up)
        ctx.rest = a, b, weight, scale
        return torch.mm(x, weight().T).addmm_(narrow, up.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, narrow, down, up), (a, b, weight, scale) = ctx.saved_tensors, ctx.rest
        narrow_grad = torch.empty_like(narrow).addmm_(grad, up, beta=0, alpha=scale)
        x_grad = torch.mm(grad, weight()).addmm_(narrow_grad, down) if ctx.needs_input_grad[0] else None
        if any(each.grad is None or each.grad.dtype != torch.float32 for each in (a, b)):
            return x_grad, narrow_grad.T @ x, grad.T @ narrow, None, None
        add_weight_gradient(a.grad, narrow_grad, x)
        add_weight_gradient(b.grad, grad, narrow)
        return x_grad, None, None, None, None


low_rank: Any = _LowRank.apply
gate: Any = _Gate.apply
rotate: Any = _Rotate.apply


def softmax_and_logsumexp(logits: Tensor, cap: float | None) -> tuple[Tensor, Tensor]:
    """As in cross_entropy.py, but the softmax takes the place of the logits."""
    logits, logsumexp = logits.contiguous(), logits.new_empty(len(logits), dtype=torch.float32)
    rows, width = logits.shape
    launch("softmax", (rows,), logits, logsumexp, width, CAP=cap or None, BLOCK=8192, num_warps=16)
    return logits, logsumexp


def plain_nf4(parts: list[Tensor], shape: list[int], dtype: torch.dtype) -> Tensor:
    codes, pairs, scales, factors, mean = parts
    blocks = pairs.index_select(0, codes.int()).view(torch.float32).view(scales.numel(), -1)
    return blocks.mul_((scales / factors[:, None] + mean).view(-1, 1)).view(shape).to(dtype)


def decode_nf4(parts: list[Tensor], shape: list[int], dtype: torch.dtype) -> Tensor:
    codes, pairs, scales, factors, mean = parts
    out = codes.new_empty(shape, dtype=dtype)
    sizes = {"SIZE": out.numel() // scales.numel(), "RUN": scales.shape[1]}
    _for_each("nf4", out.numel(), codes, pairs.view(torch.float32), scales, factors, mean, out, **sizes)
    return out


def adamw(state: list[Tensor], grad: Tensor, dither: Dither, scale: Tensor, group: Any, step: int) -> None:
    """Update a bf16 weight, its master's remainder and its two fp32 moments, by `grad` / `scale`."""
    lr, (beta1, beta2), (weight, *others) = float(group["lr"]), group["betas"], state
    rates = lr * group["weight_decay"], lr / (1 - beta1**step), 1 - beta1, 1 - beta2
    settings = map(float, (*rates, math.sqrt(1 - beta2**step), group["eps"]))
    args = weight.view(torch.int16), *others, grad.contiguous(), *dither, scale, *settings
    _for_each("adamw", grad.numel(), *args, WIDTH=len(dither.columns))


def wanted(device: torch.device) -> bool:
    return device.type != "cpu" and SWITCHES.fused


def usable(device: torch.device) -> bool:
    return wanted(device) and _passes_check(device)


@cache
def _passes_check(device: torch.device) -> bool:
    if not has_compiler(device):
        cause: str | None = "they need Triton, gcc, Python's headers and compute capability 8.0"
    else:
        cause = next(filter(None, (fault(*case) for case in _cases(device))), None)
    if cause:
        going_on_without("fused kernels", cause)
    return not cause


def _cases(device: torch.device) -> list[Any]:
    """A kernel, its reference, and inputs. `fault` gives each of the two its own copy of those."""
    shapes = (1, 3, 40, 32), (1, 3, 40, 32), (1, 40, 16), (1, 40, 16), (3, 9008)
    x, up, *others = random_inputs(device, torch.bfloat16, *shapes)
    cos, sin, logits = (each.detach() for each in others)
    master, grad = (each.detach() for each in random_inputs(device, torch.float32, (48, 32), (48, 32)))

    codes, pairs = (grad.flatten() * 99).long().byte(), master[:16].flatten().view(torch.int64)
    nf4 = [codes, pairs, (grad[:3, :16] * 30).char(), master[0, :3], master[1, 0]], [96, 32], x.dtype

    def update(master: Tensor, grad: Tensor) -> Tensor:
        weight, remainder, dither = master.bfloat16(), master.short(), fixed_dither("", master)
        split_into(weight, remainder, master, dither.bits())
        group = {"lr": 0.1, "betas": (0.9, 0.99), "weight_decay": 0.5, "eps": 0.25}
        adamw([weight, remainder, 0 * grad, 0 * grad], grad, dither, grad.new_full((), 2), group, 1)
        return join(weight, remainder, dither.bits())

    return [
        (lambda *xs: gate(*xs, GELU_TANH), partial(plain_gate, curve=GELU_TANH), [x, up]),
        (lambda *xs: rotate(*xs, 1), partial(plain_rotate, head_dim=1), [x, cos, sin]),
        (
            partial(softmax_and_logsumexp, cap=None),
            lambda x: (x.softmax(1), x.float().logsumexp(1)),
            [logits],
        ),
        (lambda _: decode_nf4(*nf4), lambda _: plain_nf4(*nf4), [cos]),
        (update, lambda master, grad: 0.95 * master - 0.1 * grad / (grad.abs() + 0.5), [master, grad]),
    ]
