"""torchao's 8-bit code for an optimizer's moments: 256 levels up to 1, and a scale for each block."""

from typing import NamedTuple

import torch
from torch import Tensor

from packtune.kernels.quiet import import_torchao


class Codebook(NamedTuple):
    levels: Tensor
    midpoints: Tensor  # between each level and the next
    # By a float's top 16 bits, the lowest code of any float that has them. The only other one is the next.
    floors: Tensor


def make_codebook(signed: bool, device: torch.device) -> Codebook:
    levels = torch.tensor(import_torchao().optim.quant_utils.create_dynamic_map(signed))
    midpoints = torch.cat([(levels[:-1] + levels[1:]) / 2, torch.tensor([torch.inf])])
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    lowest = torch.minimum(bits.view(torch.float32), (bits | 0xFFFF).view(torch.float32))
    floors = torch.bucketize(lowest, midpoints[:-1], out_int32=True, right=True)
    return Codebook(*(table.to(device) for table in (levels, midpoints, floors)))


def decode(codes: Tensor, scales: Tensor, codebook: Codebook) -> Tensor:
    """The fp32 values of uint8 `codes` [rows, columns], with `scales` [rows, blocks]."""
    levels = codebook.levels.index_select(0, codes.flatten().int())
    return levels.view(*scales.shape, -1).mul_(scales[..., None]).flatten(1)


def encode_into(codes: Tensor, scales: Tensor, values: Tensor, codebook: Codebook) -> None:
    """The reverse of `decode`. Two look-ups find the nearest level, where a binary search takes ten."""
    blocks = values.view(*scales.shape, -1)
    scales.copy_(blocks.abs().amax(dim=-1).clamp(min=1e-12))
    scaled = (blocks / scales[..., None]).flatten()
    floors = codebook.floors.index_select(0, (scaled.view(torch.int32) >> 16).add_(2**15))
    codes.copy_(floors.add_(scaled >= codebook.midpoints.index_select(0, floors)).view_as(codes))
