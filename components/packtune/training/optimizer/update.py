"""From a step's gradients to its update: clipping, the learning rate and the optimizer."""

import math
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from packtune.config.training import OptimizerConfig
from packtune.errors import UserError
from packtune.kernels.device import has_compiler, local_part
from packtune.kernels.rounding import as_matrix
from packtune.model.weights.masters import master_of, read_rows, write_rows
from packtune.training.optimizer.adamw import LowPrecisionAdamW
from packtune.training.ranks.gradients import gradients_of, sum_gradients_in_fp32
from packtune.training.state import RunState


def build_optimizer(
    weights: nn.Module | list[dict[str, Any]], cfg: OptimizerConfig, compiled: bool | None = None
) -> Optimizer:
    """AdamW over a model's trained weights, sparing norms and biases the weight decay, or over groups."""
    if isinstance(weights, nn.Module):
        decayed: list[Any] = []
        spared: list[Any] = []
        for name, weight in weights.named_parameters():
            if weight.requires_grad:
                (decayed if weight.ndim > 1 and not name.endswith("bias") else spared).append(weight)
        weights = [{"params": decayed}, {"params": spared, "weight_decay": 0.0}]
    groups = [group | {"params": list(group["params"])} for group in weights]
    trained = [weight for group in groups for weight in group["params"]]
    defaults = {key: getattr(cfg, key) for key in ("lr", "betas", "eps", "weight_decay")}
    narrow = [weight for weight in trained if weight.dtype == torch.bfloat16]
    if cfg.state == "full" and not narrow and len(set(map(type, trained))) == 1:  # all sharded, or none
        return torch.optim.AdamW(groups, fused=True, **defaults)
    for weight in narrow:
        sum_gradients_in_fp32(weight)
    device = trained[0].device
    if compiled is None:
        compiled = has_compiler(device) and sum(map(torch.numel, trained)) > 2**22
    # On a CPU, the compiled update is the slower.
    return LowPrecisionAdamW(groups, defaults, cfg.state == "8bit", compiled and device.type != "cpu")


def step_on_masters(optimizer: Any) -> None:
    """Have any optimizer update the fp32 masters of bf16 weights, where most updates would round away."""
    lists = [group["params"] for group in optimizer.param_groups]
    narrow = [(params, i, w) for params in lists for i, w in enumerate(params) if w.dtype == torch.bfloat16]
    if isinstance(optimizer, LowPrecisionAdamW) or hasattr(optimizer, "steps_on_masters"):
        return
    for _, _, weight in narrow:
        if not master_of(weight):
            raise UserError("train.bf16_weights needs build_optimizer, which takes parameter groups too.")
        sum_gradients_in_fp32(weight)

    def widen(*_: object) -> None:
        for params, i, weight in narrow:
            params[i] = master = torch.empty_like(weight, dtype=torch.float32, requires_grad=False)
            as_matrix(local_part(master)).copy_(read_rows(weight, slice(None)))
            master.grad, state = weight.grad, optimizer.state.pop(weight, {})
            optimizer.state[master] = {key: x.float() for key, x in state.items()}  # Some start it in bf16.

    def write_back(*_: object) -> None:
        for params, i, weight in narrow:
            master, params[i] = params[i], weight
            optimizer.state[weight] = optimizer.state.pop(master)
            write_rows(weight, slice(None), as_matrix(local_part(master)))

    optimizer.steps_on_masters = True
    optimizer.register_step_pre_hook(widen)
    optimizer.register_step_post_hook(write_back)


def learning_rate(cfg: OptimizerConfig, step: int, steps: int, peak: float | None = None) -> float:
    """The rate for `step`, counted from 1, of a run of `steps`. Its `peak` is by default `cfg.lr`.

    These are transformers' curves, but the first step of a warm-up has half the second's rate, not zero.
    """
    done, peak, floor = step - 1, cfg.lr if peak is None else peak, cfg.min_lr / cfg.lr
    warmup = int(cfg.warmup) if cfg.warmup >= 1 else min(math.ceil(cfg.warmup * steps), steps - 1)
    if done < warmup:
        return peak * max(done, 0.5) / warmup
    decay = steps - warmup
    if cfg.schedule == "wsd":
        decay = min(decay, int(cfg.decay) if cfg.decay >= 1 else math.ceil(cfg.decay * steps))
    progress = max(done - (steps - decay), 0) / decay
    curve = {"constant": 1.0, "cosine": math.cos(math.pi * progress / 2) ** 2}.get(cfg.schedule, 1 - progress)
    return peak * (floor + (1 - floor) * curve)


def set_learning_rate(optimizer: Optimizer, cfg: OptimizerConfig, state: RunState) -> float:
    """Put each group on the schedule, from the rate that it had at first. Returns the first group's rate."""
    step, steps = state.step - state.schedule_start, state.steps - state.schedule_start
    for group in optimizer.param_groups:
        group["lr"] = learning_rate(cfg, step, steps, group.setdefault("initial_lr", group["lr"]))
    return float(optimizer.param_groups[0]["lr"])


def clip_gradients(optimizer: Any, grad_norm: float, max_norm: float | None) -> None:
    """Make the next `optimizer.step()` use gradients whose norm is at most `max_norm`."""
    excess = grad_norm / max_norm if max_norm else 0.0
    if isinstance(optimizer, LowPrecisionAdamW) or optimizer.defaults.get("fused"):
        # A fused kernel divides the gradients as it reads them, which saves reading them twice.
        device = gradients_of(optimizer)[0].device
        optimizer.grad_scale = torch.full((), excess, device=device) if excess > 1 else None
    elif excess > 1:
        torch._foreach_div_([local_part(gradient) for gradient in gradients_of(optimizer)], excess)
