"""torchao's AdamW update and 8-bit code, on this rank's part of each weight, with state in plain tensors.

torchao's own optimizers cut a shard into blocks of 256 values, and leave it unquantized if that does not come
out even. Here a block never crosses a row, so the state splits over any number of ranks as its weight does.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from packtune.model.quiet_torchao import import_torchao
from packtune.training.sharding import local_part, zeros_by_rows

quant_utils = import_torchao().optim.quant_utils
single_param_adam = import_torchao().optim.adam.single_param_adam

MOMENTS = {"exp_avg": True, "exp_avg_sq": False}  # whether each can be negative
EAGER_VALUES = 2**20  # Uncompiled, an update makes dozens of temporaries, so it takes this many at a time.


class LowPrecisionAdamW(Optimizer):
    """Moments have their weight's type, or 8 bits for matrices. All that is in bf16 rounds stochastically."""

    def __init__(self, groups: list[Any], defaults: dict[str, Any], eight_bit: bool, compiled: bool) -> None:
        super().__init__(groups, defaults)
        self.eight_bit = eight_bit
        self.compiled = torch.compile(_update, dynamic=True) if compiled else None
        self.weights = [(weight, group) for group in self.param_groups for weight in group["params"]]
        self.random = torch.Generator(self.weights[0][0].device)
        self.steps = 0  # a copy of the count in the state, since reading that would wait for the device
        self.codebooks = {
            name: torch.tensor(quant_utils.create_dynamic_map(signed), device=self.random.device)
            for name, signed in MOMENTS.items()
        }

    def step(self) -> None:  # type: ignore[override]
        moving = [(weight, group) for weight, group in self.weights if weight.grad is not None]
        steps = [(self.state[weight] or self._start(weight))["step"] for weight, _ in moving]
        torch._foreach_add_(steps, 1)
        self.steps = self.steps + 1 if self.steps else int(steps[0])
        self.random.manual_seed(self.steps)  # So a run resumes exactly, and replicas round alike.
        on_device = cache(lambda *values: torch.stack([steps[0].new_full((), value) for value in values]))
        for step, (weight, group) in zip(steps, moving, strict=True):
            update = self.compiled if self.compiled and weight.ndim == 2 else _update
            settings = on_device(group["lr"], *group["betas"], group["weight_decay"], group["eps"])
            for part in self._parts(weight, EAGER_VALUES if update is _update else weight.numel()):
                update(part, step, settings, self.codebooks)

    def _start(self, weight: Tensor) -> dict[str, Tensor]:
        self.state[weight] = state = {"step": torch.zeros((), device=weight.device)}
        quantized = self.eight_bit and weight.ndim == 2
        for name in MOMENTS:
            state[name] = torch.zeros_like(weight, dtype=torch.uint8 if quantized else None)
            if quantized:
                shape = len(weight), weight.shape[1] // _block_size(weight)
                state[f"{name}_scale"] = zeros_by_rows(weight, shape, torch.float32)
        return state

    def _parts(self, weight: Tensor, values: int) -> Iterator[dict[str, Tensor]]:
        """Views of a weight, its gradient and its state, a block to a row, and the noise to round them."""
        tensors = {"weight": weight, "grad": weight.grad, **self.state[weight]}
        del tensors["step"]
        blocks, stride = local_part(weight).numel() // _block_size(weight), values // _block_size(weight)
        for first in range(0, blocks, stride):
            rows = slice(first, first + stride)
            part = {key: local_part(whole).view(blocks, -1)[rows].detach() for key, whole in tensors.items()}
            if weight.dtype == torch.bfloat16:
                for key, count in zip(("row_noise", "column_noise"), part["weight"].shape, strict=True):
                    part[key] = torch.randint(
                        2**16, [count], generator=self.random, device=weight.device
                    ).int()
            yield part


def _block_size(weight: Tensor) -> int:
    return math.gcd(math.prod(weight.shape[1:]), 256)


def _update(part: dict[str, Tensor], step: Tensor, settings: Tensor, codebooks: dict[str, Tensor]) -> None:
    """Widen a weight and its moments to fp32, take the step, and narrow them again."""
    wide = {name: part[name].float() for name in ("weight", *MOMENTS)}
    for name in MOMENTS:
        if part[name].dtype == torch.uint8:
            wide[name] = quant_utils.dequant_with_qmap(part[name], codebooks[name], part[f"{name}_scale"])
    weight, *moments = wide.values()
    single_param_adam(
        weight,
        part["grad"],
        step,
        *moments,
        None,
        *settings.unbind(),
        IS_ADAMW=True,
        BF16_STOCHASTIC_ROUND=False,
    )
    for name, values in wide.items():
        if part[name].dtype == torch.uint8:
            scaled, scale = quant_utils.scale_tensor(values, values.shape[1])
            part[name].copy_(quant_utils.quantize_8bit_with_qmap(scaled, codebooks[name]))
            part[f"{name}_scale"].copy_(scale[:, None])
        elif part[name].dtype == torch.bfloat16:
            # bf16 is the upper half of fp32, and 16 random bits carry into it as the lower half is large.
            # A row's crossed with a column's will do. torchao draws for each value, which is slow on a CPU.
            bits = values.view(torch.int32) + (part["row_noise"][:, None] ^ part["column_noise"])
            part[name].copy_((bits & -(2**16)).view(torch.float32))
