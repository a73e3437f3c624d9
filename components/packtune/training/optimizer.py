"""From a step's gradients to its update: their norm, clipping, the learning rate and AdamW."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from packtune.data.rows import Location
from packtune.errors import UserError
from packtune.training.config import OptimizerConfig
from packtune.training.sharding import local_part
from packtune.training.world import World


class Outcome(NamedTuple):
    """A step's passes, summed over all ranks. The same on each of them."""

    loss: float
    grad_norm: float
    save: bool
    stop: bool


def build_optimizer(model: nn.Module, cfg: OptimizerConfig) -> Optimizer:
    """Fused AdamW over the weights that are not frozen. Norms and biases get no weight decay."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [weight for weight in trained if weight.ndim > 1], "weight_decay": cfg.weight_decay},
        {"params": [weight for weight in trained if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=cfg.lr, betas=(cfg.betas[0], cfg.betas[1]), eps=cfg.eps, fused=True)


def learning_rate(cfg: OptimizerConfig, step: int, steps: int) -> float:
    """The rate for `step`, counted from 1, of a run of `steps`.

    These are transformers' curves, but the first step of a warm-up has half the second's rate, not zero.
    """
    done = step - 1
    warmup = int(cfg.warmup) if cfg.warmup >= 1 else min(math.ceil(cfg.warmup * steps), steps - 1)
    if done < warmup:
        return cfg.lr * max(done, 0.5) / warmup
    progress = (done - warmup) / (steps - warmup)
    decay = {"constant": 1.0, "linear": 1 - progress, "cosine": math.cos(math.pi * progress / 2) ** 2}
    return cfg.lr * decay[cfg.schedule]


def set_learning_rate(optimizer: Optimizer, cfg: OptimizerConfig, step: int, steps: int) -> float:
    lr = learning_rate(cfg, step, steps)
    for group in optimizer.param_groups:
        group["lr"] = lr
    return lr


def backward(loss: Tensor) -> Tensor:
    """Add the gradient of `loss` to the weights' gradients, and return its value."""
    loss.backward()
    return loss.detach()


def squared_norm(tensors: list[Tensor]) -> Tensor:
    """The sum of the squares of all elements, in float64."""
    if tensors[0].is_cuda:
        norms = torch.stack(torch._foreach_norm(tensors, dtype=torch.float32))
    else:  # The CPU kernel adds in order, which is off by 0.1% over a whole embedding matrix. Go by rows.
        norms = torch.cat([tensor.norm(dim=-1, dtype=torch.float32).flatten() for tensor in tensors])
    return norms.double().square().sum()


def reduce_step(
    losses: list[Tensor], optimizer: Optimizer, requests: tuple[bool, bool], world: World
) -> Outcome:
    """Agree on the loss, the gradient norm, and whether any rank `requests` to save or to stop.

    This is the step's only wait for the device.
    """
    squares = squared_norm(_gradients(optimizer)) / world.replicas
    loss, total, saves, stops = world.sum(torch.stack(losses).sum(), squares, *requests)
    return Outcome(loss, math.sqrt(total), saves > 0, stops > 0)


def require_finite(outcome: Outcome, step: int, locations: Sequence[Location]) -> None:
    """Stop the run before a loss or gradient that is not finite reaches the weights."""
    if math.isfinite(outcome.loss) and math.isfinite(outcome.grad_norm):
        return
    lines: dict[str, list[str]] = {}
    for file, line in sorted(set(locations)):
        lines.setdefault(file, []).append(str(line))
    rows = "".join(f"\n  {file}:{', '.join(numbers)}" for file, numbers in lines.items())
    raise UserError(
        f"Step {step} is not finite (loss {outcome.loss:g}, gradient norm {outcome.grad_norm:g}), so the run "
        f"stopped before its update. Lower optimizer.lr, or check the model and the step's rows:{rows}"
    )


def clip_gradients(optimizer: Optimizer, grad_norm: float, max_norm: float | None) -> None:
    """Make the next `optimizer.step()` use gradients whose norm is at most `max_norm`."""
    excess = grad_norm / max_norm if max_norm else 0.0
    gradients = _gradients(optimizer)
    if optimizer.defaults.get("fused"):  # Its kernel divides by `grad_scale` as it reads: no extra pass.
        scale = torch.full((), excess, device=gradients[0].device) if excess > 1 else None
        optimizer.grad_scale = scale  # type: ignore[attr-defined]
    elif excess > 1:
        torch._foreach_div_(gradients, excess)


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    return [local_part(weight.grad) for weight in weights if weight.grad is not None]
