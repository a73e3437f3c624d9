"""Frozen matrices in torchao's 4-bit NF4 format."""

import math
from typing import Any

import torch
from torch import Tensor

from packtune.model.product import product
from packtune.model.quiet_torchao import import_torchao


class NF4Matrix:
    """Holds a matrix W as plain tensors, which compile and decode faster than torchao's. Gives x W^T."""

    def __init__(self, weight: Tensor) -> None:
        # torchao's blocks are 64 values under 256 scales. Where those do not divide W, smaller ones do.
        block = math.gcd(weight.numel(), 64)
        run = math.gcd(weight.numel() // block, 256)
        packed = import_torchao().quantization.to_nf4(weight.float(), block, run)
        pairs = torch.cartesian_prod(packed.nf4, packed.nf4).view(torch.int64).flatten()  # by byte
        scales = packed.quantized_scalers.view(-1, run), packed.quantization_factor, packed.scaler_mean
        self.parts, self.rows = [packed.quantized_data, pairs, *scales], len(weight)

    def __call__(self, x: Tensor) -> Tensor:
        output: Tensor = _product(x, self.parts, self.rows, True)
        return output


def dequantize(parts: list[Tensor], rows: int) -> Tensor:
    codes, pairs, scales, factors, mean = parts
    blocks = pairs.index_select(0, codes.int()).view(torch.float32).view(scales.numel(), -1)
    return blocks.mul_((scales / factors[:, None] + mean).view(-1, 1)).view(rows, -1)


# The compiler cannot see into an operator. If it could, it would decode W once and keep that for backward.
@torch.library.custom_op("packtune::nf4_product", mutates_args=())
def _product(x: Tensor, parts: list[Tensor], rows: int, transpose: bool) -> Tensor:
    weight = dequantize(parts, rows).to(x.dtype)
    return product(x, weight if transpose else weight.T)


@_product.register_fake
def _shape(x: Tensor, parts: list[Tensor], rows: int, transpose: bool) -> Tensor:
    return x.new_empty(x.shape[0], rows if transpose else 2 * parts[0].numel() // rows)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.parts, ctx.rows, _ = inputs


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    return _product(gradient, ctx.parts, ctx.rows, False), [None] * len(ctx.parts), None, None


_product.register_autograd(_backward, setup_context=_remember)
