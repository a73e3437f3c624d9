"""A step's loss and gradients, summed over its microbatches and its ranks."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from packtune.data.rows import Location
from packtune.errors import UserError
from packtune.kernels.device import local_part
from packtune.training.ranks.world import World


class Outcome(NamedTuple):
    """A step, over all its microbatches and ranks. The same on each of them."""

    metrics: dict[str, float]  # the loss and the objective's other sums, divided by its count
    grad_norm: float
    save: bool
    stop: bool


def sum_gradients_in_fp32(weight: Any) -> None:
    """A sum in bf16 would stop growing once it is 256 times a microbatch's gradient."""

    def widen(weight: Any) -> None:
        weight.grad = weight.grad.float()

    weight.grad_dtype = None  # any, since FSDP hands over each microbatch's in the weight's dtype
    weight.register_post_accumulate_grad_hook(widen)


def squared_norm(tensors: list[Tensor]) -> Tensor:
    """The sum of the squares of all elements, in float64."""
    if not tensors[0].is_cpu:
        norms = torch.stack(torch._foreach_norm(tensors, dtype=torch.float32))
    else:  # The CPU kernel adds in order, which is off by 0.1% over a whole embedding matrix. Go by rows.
        norms = torch.cat([tensor.norm(dim=-1, dtype=torch.float32).flatten() for tensor in tensors])
    return norms.double().square().sum()


def reduce_step(
    sums: list[dict[str, Tensor]], count: int, optimizer: Optimizer, requests: tuple[bool, bool], world: World
) -> Outcome:
    """Agree on the mean of the microbatches' `sums`, the gradient norm, and any `requests` to save or stop.

    This is the step's only wait for the device.
    """
    gradients = gradients_of(optimizer)
    whole = [gradient for gradient in gradients if not hasattr(gradient, "device_mesh")]
    if whole and world.dp_size > 1:  # FSDP has left these alone.
        flat = torch.cat([gradient.flatten() for gradient in whole])
        torch.distributed.all_reduce(flat, group=world.dp_group)
        for gradient, part in zip(whole, flat.split_with_sizes([x.numel() for x in whole]), strict=True):
            gradient.copy_(part.view_as(gradient))
    by_copies: dict[int, list[Tensor]] = {}  # how many ranks hold each value
    for gradient in gradients:
        copies = world.replicas if hasattr(gradient, "device_mesh") else world.dp_size
        by_copies.setdefault(copies, []).append(local_part(gradient))
    squares = sum(squared_norm(tensors) / copies for copies, tensors in by_copies.items())
    totals = [torch.stack([each[name] for each in sums]).sum() for name in sums[0]]
    total, saves, stops, *summed = world.sum(squares, *requests, *totals)
    means = {name: value / count for name, value in zip(sums[0], summed, strict=True)}
    return Outcome(means, math.sqrt(total), saves > 0, stops > 0)


def require_finite(outcome: Outcome, step: int, locations: Sequence[Location]) -> None:
    """Stop the run before a loss or gradient that is not finite reaches the weights."""
    if math.isfinite(loss := outcome.metrics["loss"]) and math.isfinite(outcome.grad_norm):
        return
    lines: dict[str, list[str]] = {}
    for file, line in sorted(set(locations)):
        lines.setdefault(file, []).append(str(line))
    rows = "".join(f"\n  {file}:{', '.join(numbers)}" for file, numbers in lines.items())
    raise UserError(
        f"Step {step} is not finite (loss {loss:g}, gradient norm {outcome.grad_norm:g}), so the run "
        f"stopped before its update. Lower optimizer.lr, or check the model and the step's rows:{rows}"
    )


def gradients_of(optimizer: Optimizer) -> list[Tensor]:
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    return [weight.grad for weight in weights if weight.grad is not None]
