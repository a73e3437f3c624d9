"""AdamW for bf16 weights or 8-bit moments: widen a chunk to fp32, run torch's fused kernel, narrow it again.

The 8-bit code is torchao's. Its optimizers cut a shard into blocks of 256 values, and leave it unquantized
if that does not come out even. Here a block never crosses a row, so the state is sharded as its weight is.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from packtune.kernels.device import local_part
from packtune.kernels.eight_bit import Codebook, decode, encode_into, make_codebook
from packtune.kernels.gpu import fused
from packtune.kernels.rounding import Dither, as_matrix, join, row_chunks, split_into
from packtune.model.weights.masters import master_of
from packtune.training.ranks.sharding import zeros_sharded_like

MOMENTS = {"exp_avg": True, "exp_avg_sq": False}  # whether each can be negative
Chunk = dict[str, Tensor]  # the same rows of a weight and of its state


class LowPrecisionAdamW(Optimizer):
    """A bf16 weight with a master gets exactly fp32's update. Without one, it rounds stochastically."""

    grad_scale: Tensor | None = None  # As in torch's fused AdamW, the gradients are divided by this.

    def __init__(self, groups: list[Any], defaults: dict[str, Any], eight_bit: bool, compiled: bool) -> None:
        super().__init__(groups, defaults)
        self.eight_bit = eight_bit
        self.widen = torch.compile(_widen, dynamic=True, disable=not compiled)
        self.narrow = torch.compile(_narrow, dynamic=True, disable=not compiled)
        self.steps = 0  # a copy of the count in the state, since reading that would wait for the device
        self.counts: dict[Tensor, int] = {}  # the same for each weight, since one may skip a step
        self.device = next(weight.device for group in self.param_groups for weight in group["params"])
        self.random = torch.Generator(self.device)
        coded = MOMENTS if eight_bit else {}
        self.codebooks = {name: make_codebook(signed, self.device) for name, signed in coded.items()}

    def step(self) -> None:  # type: ignore[override]
        moving = [(w, group) for group in self.param_groups for w in group["params"] if w.grad is not None]
        steps = [(self.state[weight] or self._start(weight))["step"] for weight, _ in moving]
        self.steps = 1 + (self.steps or int(steps[0]))
        self.random.manual_seed(self.steps)  # So a run resumes exactly, and replicas round alike.
        scale = torch.ones((), device=self.device) if self.grad_scale is None else self.grad_scale
        for step, (weight, group) in zip(steps, moving, strict=True):
            if (master := master_of(weight)) and not self.eight_bit and fused.usable(self.device):
                self.counts[weight] = count = 1 + (self.counts.get(weight) or int(step))
                tensors = weight.grad, weight, *(self.state[weight][name] for name in MOMENTS)
                grad, shard, *moments = map(local_part, tensors)
                fused.adamw([shard, master.remainder, *moments], grad, master.dither, scale, group, count)
                continue
            # Vectors would each need a graph of their own, and are too small to matter.
            widen, narrow = (self.widen, self.narrow) if weight.ndim > 1 else (_widen, _narrow)
            settings = {key: group[key] for key in ("lr", "eps", "weight_decay")}
            settings |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False}
            settings |= {"grad_scale": self.grad_scale, "fused": True, "maximize": False}
            for chunk, dither in self._chunks(weight):
                gradient, wide = chunk.pop("grad").float(), widen(chunk, dither, self.codebooks)
                values, means, squares = ([tensor] for tensor in wide.values())
                adamw(values, [gradient], means, squares, [], [step.clone()], **settings)
                narrow(chunk, wide, dither, self.codebooks)
        torch._foreach_add_(steps, 1)

    def _start(self, weight: Tensor) -> dict[str, Tensor]:
        self.state[weight] = state = {"step": torch.zeros((), device=weight.device)}
        quantized = self.eight_bit and weight.ndim > 1 and weight.shape[1] > 1  # not a depthwise convolution
        dtype = torch.uint8 if quantized else torch.float32 if master_of(weight) else weight.dtype
        for name in MOMENTS:
            state[name] = torch.zeros_like(weight, dtype=dtype)
            if quantized:
                *rows, columns = weight.shape
                blocks = columns // math.gcd(columns, 256)
                state[f"{name}_scale"] = zeros_sharded_like(weight, (*rows, blocks), torch.float32)
        return state

    def _chunks(self, weight: Tensor) -> Iterator[tuple[Chunk, Dither]]:
        tensors = {"weight": weight, "grad": weight.grad, **self.state[weight]}
        del tensors["step"]
        if master := master_of(weight):
            tensors["remainder"] = master.remainder
        matrices = {key: as_matrix(local_part(tensor)) for key, tensor in tensors.items()}
        height, width = matrices["weight"].shape
        dither = master.dither if master else Dither(self._draw(height, 1), self._draw(width))
        for rows in row_chunks(matrices["weight"]):
            yield {key: matrix[rows].detach() for key, matrix in matrices.items()}, dither.at(rows)

    def _draw(self, *shape: int) -> Tensor:
        return torch.randint(2**16, shape, generator=self.random, dtype=torch.int32, device=self.device)


def _widen(chunk: Chunk, dither: Dither, codebooks: dict[str, Codebook]) -> Chunk:
    """The weight and its moments in fp32. Those that are fp32 already are not copied."""
    wide = {}
    for name in ("weight", *MOMENTS):
        values = chunk[name]
        if name == "weight" and "remainder" in chunk:
            wide[name] = join(values, chunk["remainder"], dither.bits())
        elif values.dtype == torch.uint8:
            wide[name] = decode(values, chunk[f"{name}_scale"], codebooks[name])
        else:
            wide[name] = values.float()
    return wide


def _narrow(chunk: Chunk, wide: Chunk, dither: Dither, codebooks: dict[str, Codebook]) -> None:
    for name, values in wide.items():
        if chunk[name].dtype == torch.bfloat16:
            split_into(chunk[name], chunk.get("remainder"), values, dither.bits())
        elif chunk[name].dtype == torch.uint8:
            encode_into(chunk[name], chunk[f"{name}_scale"], values, codebooks[name])
