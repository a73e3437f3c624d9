"""The layers of a LoRA model: frozen weights, with small trained ones beside them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, embedding, linear, pad

from packtune.model.config import LoraConfig
from packtune.model.product import product


class FrozenLinear(nn.Module):
    """x W^T + bias, and where it is `adapted`, plus alpha / rank * dropout(x) A^T B^T."""

    product = staticmethod(product)  # `use_float8` replaces it

    def __init__(self, layer: nn.Linear, cfg: LoraConfig, adapted: bool) -> None:
        super().__init__()
        self.weight, self.bias = None if cfg.quantize else layer.weight, layer.bias
        self.quantized: Callable[[Tensor], Tensor]  # gives x W^T where there is no `weight`
        self.adapted, self.scale, self.dropout = adapted, cfg.alpha / cfg.rank, cfg.dropout
        if adapted:
            self.lora_A = nn.Parameter(torch.empty(cfg.rank, layer.in_features))
            self.lora_B = nn.Parameter(torch.empty(layer.out_features, cfg.rank))

    def forward(self, x: Tensor) -> Tensor:
        return project_frozen(x, [self])[0]


def project_frozen(x: Tensor, layers: Sequence[FrozenLinear]) -> list[Tensor]:
    """The outputs of several layers for one input. Their A matrices share one product, and one dropout.

    Merging B A into W first would be quicker, but in bf16 it rounds small updates away.
    """
    outputs = [
        layer.quantized(x) if layer.weight is None else layer.product(x, layer.weight) for layer in layers
    ]
    pairs = list(zip(layers, outputs, strict=True))
    if adapted := [(layer, output) for layer, output in pairs if layer.adapted]:
        x = dropout(x, layers[0].dropout, layers[0].training)
        narrow = linear(x, torch.cat([layer.lora_A for layer, _ in adapted]).to(x.dtype))
        for (layer, output), part in zip(adapted, narrow.chunk(len(adapted), dim=1), strict=True):
            output.addmm_(part, (layer.lora_B * layer.scale).to(x.dtype).T)
    return [output if layer.bias is None else output + layer.bias.to(x.dtype) for layer, output in pairs]


class FrozenTable(nn.Module):
    """An embedding or a head, in which the rows of `tokens` are trained by adding `row_changes` to them.

    `weight` has an extra column for each such token, which is 1 in its row and 0 in all others. So a lookup
    also tells which change to add, and the head adds the changes' logits with no gradient of its own size.
    """

    def __init__(self, weight: Tensor, tokens: Sequence[int]) -> None:
        super().__init__()
        self.tokens, self.size = list(tokens), weight.shape[1]
        self.extra = len(tokens) + -len(tokens) % 8  # Matrix kernels want aligned rows.
        self.weight = nn.Parameter(pad(weight, (0, self.extra)), requires_grad=False)
        if tokens:
            self.row_changes = nn.Parameter(torch.empty(len(tokens), self.size))

    def forward(self, ids: Tensor) -> Tensor:
        rows = embedding(ids, self.weight)
        if not self.tokens:
            return rows.requires_grad_(torch.is_grad_enabled())  # Else the first layer compiles on its own.
        return rows[:, : self.size].addmm(rows[:, self.size :], self._changes())

    def head_input(self, hidden: Tensor) -> Tensor:
        """What to multiply `weight` by, for the logits of `hidden`."""
        return torch.cat([hidden, linear(hidden, self._changes())], dim=1) if self.tokens else hidden

    def with_extra_columns(self, table: Tensor) -> Tensor:
        wide = pad(table, (0, self.extra))
        for column, token in enumerate(self.tokens, start=self.size):
            wide[token, column] = 1
        return wide

    def _changes(self) -> Tensor:
        return pad(self.row_changes.to(self.weight.dtype), (0, 0, 0, self.extra - len(self.tokens)))
