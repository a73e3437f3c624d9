"""torch's fused AdamW kernel, on this rank's part of each weight.

`torch.optim.AdamW` gives the same update. But it imports the compiler, which takes a second, and it sends
every sharded tensor through DTensor's dispatch on every step.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from packtune.training.sharding import local_part


class FusedAdamW(Optimizer):
    excess = 0.0  # Above 1, the kernel divides the gradients by this as it reads them.

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.param_groups.append({**self.defaults, **param_group})

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                weight.grad = None

    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            states = [self.state[weight] or self._start(weight) for weight in weights]
            adamw(
                params=[local_part(weight) for weight in weights],
                grads=[local_part(weight.grad) for weight in weights],
                exp_avgs=[local_part(state["exp_avg"]) for state in states],
                exp_avg_sqs=[local_part(state["exp_avg_sq"]) for state in states],
                max_exp_avg_sqs=[],
                state_steps=[state["step"] for state in states],
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                eps=group["eps"],
                weight_decay=group["weight_decay"],
                grad_scale=torch.full((), self.excess, device=weights[0].device) if self.excess > 1 else None,
                fused=True,
                amsgrad=False,
                maximize=False,
            )

    def _start(self, weight: Tensor) -> dict[str, Tensor]:
        moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        self.state[weight] = state = {"step": torch.zeros((), device=weight.device), **moments}
        return state
