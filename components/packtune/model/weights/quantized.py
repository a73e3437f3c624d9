"""Quantization-aware training: the matrices in torchao's int4 or int8, in training and in the export."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from packtune.errors import UserError
from packtune.kernels.quiet import import_torchao
from packtune.model.architecture import Architecture, Matrix

GROUP = 32  # int4 values with one scale. In int8 a whole row has one.


def quantized_matrices(architecture: Architecture) -> list[Matrix]:
    """The linear layers in the blocks. The embedding, the head and recurrent layers' gates stay floats."""
    matrices = [matrix for matrix in architecture.matrices if matrix.adaptable and not matrix.router]
    if odd := [m.name for m in matrices if m.experts or m.transposed or m.inputs % GROUP]:
        raise UserError(f"train.qat takes linear layers whose inputs {GROUP} divides, which {odd[0]} is not.")
    return matrices


def quantize(weight: Tensor, kind: str) -> Any:
    """torchao's tensor, as its `quantize_` would make it with the settings of `quantization_config`."""
    block = 1, GROUP if kind == "int4" else weight.shape[1]
    return import_torchao().quantization.IntxUnpackedToInt8Tensor.from_hp(weight, block, getattr(torch, kind))


@torch.library.custom_op("packtune::fake_quantize", mutates_args=())
def fake_quantize(weight: Tensor, kind: str, dtype: torch.dtype) -> Tensor:
    """The values of `weight` once it is exported in `dtype` and quantized. Gradients go straight through.

    It is an operator because the compiler would round it otherwise than the export does.
    """
    values: Tensor = quantize(weight.to(dtype), kind).dequantize()
    return values.to(weight.dtype)


fake_quantize.register_fake(lambda weight, *_: weight.new_empty(weight.shape))
fake_quantize.register_autograd(lambda _, gradient: (gradient, None, None))


def through_quantized(matmul: Callable[..., Tensor], kind: str, dtype: torch.dtype) -> Callable[..., Tensor]:
    return lambda x, weight: matmul(x, fake_quantize(weight, kind, dtype))


def quantization_config(architecture: Architecture, kind: str) -> dict[str, Any]:
    """What transformers reads in config.json."""
    from transformers import TorchAoConfig

    torchao, modules = import_torchao().quantization, {m.module for m in quantized_matrices(architecture)}
    granularity = torchao.PerGroup(GROUP) if kind == "int4" else torchao.PerAxis(0)
    linear = (name for name, module in architecture.network.named_modules() if isinstance(module, nn.Linear))
    scheme = torchao.IntxWeightOnlyConfig(getattr(torch, kind), granularity)
    return dict(TorchAoConfig(scheme, [name for name in linear if name not in modules]).to_dict())


def flatten(tensors: dict[str, Any], names: Iterable[str]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """One file's plain tensors and metadata. transformers wants all quantized weights' `names` in each."""
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    plain, metadata = flatten_tensor_state_dict(tensors)
    return plain, metadata | {"tensor_names": json.dumps(sorted(names))}
