"""The modules that every family is built from."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from packtune.model.frozen import FrozenLinear, project_frozen
from packtune.model.product import product


class Linear(nn.Linear):
    """Computes in the type of its input."""

    product = staticmethod(product)  # `use_float8` replaces it

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x, self.weight.to(x.dtype), None if self.bias is None else self.bias.to(x.dtype))


def project(x: Tensor, *layers: Linear) -> Sequence[Tensor]:
    """The outputs of several layers for one input, from one matrix product where they are cast anyway.

    A joined copy of weights that need no cast would be kept for backward, even of those that FSDP frees.
    """
    if isinstance(layers[0], FrozenLinear):
        return project_frozen(x, layers)
    if layers[0].weight.dtype == x.dtype:
        return [layer.forward(x) for layer in layers]
    weight = torch.cat([layer.weight.to(x.dtype) for layer in layers])
    biases = [layer.bias.to(x.dtype) for layer in layers if layer.bias is not None]
    outputs = layers[0].product(x, weight, torch.cat(biases) if biases else None)
    return outputs.split_with_sizes([layer.out_features for layer in layers], dim=-1)


class Embedding(nn.Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        if not ids.is_cpu:
            return super().forward(ids)
        # A CPU would sum a token's gradients in the table's type, and a sum in bf16 soon stops growing.
        distinct, places = ids.unique(return_inverse=True)
        return embedding(places, super().forward(distinct).float())


class RMSNorm(nn.Module):
    """Normalizes each of `groups` equal runs of the last dimension on its own."""

    def __init__(self, size: int, eps: float, groups: int = 1) -> None:
        super().__init__()
        self.weight, self.eps, self.groups = nn.Parameter(torch.ones(size)), eps, groups

    def forward(self, x: Tensor) -> Tensor:
        wide: Tensor = x.float().unflatten(-1, (self.groups, -1))
        normal = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
        return (normal.flatten(-2) * self.weight).to(x.dtype)
