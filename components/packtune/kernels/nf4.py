"""Frozen matrices in torchao's 4-bit NF4 format."""

import math

import torch
from torch import Tensor

from packtune.kernels.gpu import fused
from packtune.kernels.quiet import import_torchao


class NF4Matrix:
    """Holds W as plain tensors, which compile and decode faster than torchao's."""

    def __init__(self, weight: Tensor) -> None:
        # torchao's blocks are 64 values under 256 scales. Where those do not divide W, smaller ones do.
        block = math.gcd(weight.numel(), 64)
        run = math.gcd(weight.numel() // block, 256)
        packed = import_torchao().quantization.to_nf4(weight.flatten(0, -2).float().contiguous(), block, run)
        pairs = torch.cartesian_prod(packed.nf4, packed.nf4).view(torch.int64).flatten()  # by byte
        scales = packed.quantized_scalers.view(-1, run), packed.quantization_factor, packed.scaler_mean
        self.parts, self.shape = [packed.quantized_data, pairs, *scales], list(weight.shape)
        fused.usable(weight.device)  # Its check needs autograd, which is off inside an operator.

    def decoded(self, dtype: torch.dtype = torch.float32) -> Tensor:
        weight: Tensor = _decode(self.parts, self.shape, dtype)
        return weight


# An operator, since tracing its views with symbolic sizes would take the compiler long.
@torch.library.custom_op("packtune::nf4_decode", mutates_args=())
def _decode(parts: list[Tensor], shape: list[int], dtype: torch.dtype) -> Tensor:
    return (fused.decode_nf4 if fused.usable(parts[0].device) else fused.plain_nf4)(parts, shape, dtype)


_decode.register_fake(lambda parts, shape, dtype: parts[0].new_empty(shape, dtype=dtype))
