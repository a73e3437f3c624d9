"""The tensors in a model's safetensors files. Quantized ones are decoded as they are read."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

MAPPED_BYTES = 2**26
FP4_VALUES = [sign * value for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]  # by E2M1 code
FP8_SCALES = ("_scale_inv", "_scale")  # after the name of the weight


class Stored(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype  # of a quantized tensor, the one to export it in
    read: Callable[[], Tensor] | None  # maps the tensor, which is read only as it is used

    def load(self) -> Tensor:
        assert self.read
        return self.read().to(self.dtype)


Layout = Mapping[str, Stored]  # by the names in the files


def stored_tensors(files: Mapping[str, Path], config: Mapping[str, Any]) -> dict[str, Stored]:
    """Each tensor of `files`, under its name there."""
    opened, mapped = cache(partial(safe_open, framework="pt")), 0

    def read(key: str) -> Tensor:
        nonlocal mapped
        tensor: Tensor = opened(files[key]).get_tensor(key)
        mapped += tensor.nbytes
        # An open file keeps the pages that were read, but each opening parses its whole list of tensors.
        if mapped > MAPPED_BYTES:
            opened.cache_clear()
            mapped = 0
        return tensor

    mapped_tensors = ((key, opened(file).get_tensor(key)) for key, file in files.items())
    stored = {key: Stored(x.shape, x.dtype, partial(read, key)) for key, x in mapped_tensors}
    if not (quantization := config.get("quantization_config")):
        return stored
    for key, (shape, dtype, _) in list(stored.items()):
        if key.endswith("_blocks") and (scales := key.replace("_blocks", "_scales")) in stored:
            shape = torch.Size([shape[0], shape[2] * shape[3] * 2, shape[1]])
            decode = partial(_decode_mxfp4, read, key, scales)
            stored[key.removesuffix("_blocks")] = Stored(shape, torch.bfloat16, decode)
            del stored[key], stored[scales]
        elif key.endswith("._weight_qdata"):  # as train.qat exports them
            parts = [key.replace("_qdata", end) for end in ("_qdata", "_scale", "_zero_point")]
            decode = partial(_decode_intx, read, *parts)
            stored[key.replace("_weight_qdata", "weight")] = Stored(shape, stored[parts[1]].dtype, decode)
            for part in parts:
                del stored[part]
        elif dtype.itemsize == 1 and (found := [key + end for end in FP8_SCALES if key + end in stored]):
            decode = partial(_decode_fp8, read, key, found[0], quantization.get("weight_block_size"))
            stored[key] = Stored(shape, torch.bfloat16, decode)
            del stored[found[0]]
    return {key: x for key, x in stored.items() if not key.endswith(("activation_scale", "input_scale"))}


def _decode_mxfp4(read: Callable[[str], Tensor], blocks: str, scales: str) -> Tensor:
    """A byte holds two 4-bit values, the low one first. Each block of 32 is multiplied by 2^(scale - 127)."""
    values = torch.tensor(FP4_VALUES, dtype=torch.bfloat16)
    by_byte = torch.cartesian_prod(values, values).flip(1)
    decoded = by_byte[read(blocks).int()].flatten(-2)
    return decoded.mul_(torch.exp2(read(scales) - 127.0).bfloat16()[..., None]).flatten(2).mT.contiguous()


def _decode_fp8(read: Callable[[str], Tensor], weight: str, scales: str, block: list[int] | None) -> Tensor:
    """There is one scale for each block of the matrix, for each row, or for all of it."""
    values, factors = read(weight).float(), read(scales).float()
    if factors.ndim == values.ndim and block:
        for axis, size in zip((-2, -1), block, strict=True):
            factors = factors.repeat_interleave(size, dim=axis).narrow(axis, 0, values.shape[axis])
    return values.mul_(factors.view(*factors.shape, *[1] * (values.ndim - factors.ndim)))


def _decode_intx(read: Callable[[str], Tensor], values: str, scales: str, zeros: str) -> Tensor:
    """Each group of a row has a scale and a zero point."""
    factors = read(scales)[..., None]
    groups: Tensor = read(values).int().unflatten(1, (factors.shape[1], -1)) - read(zeros)[..., None]
    return (groups.to(factors.dtype) * factors).flatten(1)
