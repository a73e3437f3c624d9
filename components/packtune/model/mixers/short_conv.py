"""LFM's gated short convolution, whose only state is its last few inputs."""

from typing import Any

from torch import Tensor

from packtune.model.mixers.mixer import Mixer, packed_convolution


def cost(mixer: Any) -> tuple[int, int]:
    return mixer.conv.weight.numel(), 3 * mixer.conv.in_channels


def forward(mixer: Any, x: Tensor) -> Tensor:
    B, C, values = mixer.in_proj(x).chunk(3, dim=-1)
    output: Tensor = mixer.out_proj(C * packed_convolution(mixer.conv, B * values))
    return output


MIXERS = dict.fromkeys(["Lfm2ShortConv", "Lfm2MoeShortConv", "Lfm3ShortConv"], Mixer(forward, cost))
