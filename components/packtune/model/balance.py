"""The load-balancing loss of a mixture of experts, in a form that packing cannot change.

The usual loss is experts x the sum over experts of (share of picks) x (mean router probability), both taken
over one forward pass. Here the shares are those of the whole last step, so the loss is a sum over tokens.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import linear

from packtune.model.architecture import Architecture
from packtune.packing import Pack

DEFAULT_COEFFICIENT = 0.001  # where config.json has no router_aux_loss_coef


class Balance:
    def __init__(self, architecture: Architecture, model: nn.Module, device: torch.device | str) -> None:
        self.model, self.layers = model, [experts for experts in architecture.experts if experts.router]
        settings = architecture.settings.get_text_config()
        self.coefficient = getattr(settings, "router_aux_loss_coef", DEFAULT_COEFFICIENT)
        # Each expert's picks in the last step and in this one. Checkpoints hold the first.
        self.last_picks = torch.ones(len(self.layers), max(each.size for each in self.layers), device=device)
        self.picks = torch.zeros_like(self.last_picks)
        self.watching = False
        self.logits: dict[int, Tensor] = {}  # by layer
        self.chosen: dict[int, Tensor] = {}
        # In a pipeline, how the names of the layers that just ran start, and the loss of those before them.
        self.chunk: tuple[tuple[str, ...], Any] = ("",), 0

    def watch_routers(self) -> None:
        for number, experts in enumerate([] if self.watching else self.layers):
            for name in (str(experts.router), experts.module):
                self.model.get_submodule(name).register_forward_pre_hook(partial(self._note, number))
        self.watching = True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _note(self, number: int, module: Any, inputs: tuple[Tensor, ...]) -> None:
        if hasattr(module, "weight"):  # the router
            logits = linear(inputs[0].flatten(0, -2), module.weight.to(inputs[0].dtype)).float()
            self.logits[number] = logits if getattr(module, "bias", None) is None else logits + module.bias
        else:
            self.chosen[number] = inputs[1]

    def loss(self, pack: Pack) -> Tensor:
        """Summed over the trained tokens of the pack that was just computed. An even load gives 1 a token."""
        rows, counts, (names, total) = pack.distinct.rows, pack.distinct.counts.float(), self.chunk
        for number, experts in (each for each in enumerate(self.layers) if each[1].module.startswith(names)):
            chosen, probs = self.chosen.pop(number)[rows], self.logits.pop(number)[rows].softmax(-1)
            self.picks[number].index_add_(0, chosen.flatten(), counts.repeat_interleave(chosen.shape[1]))
            last = self.last_picks[number, : experts.size]
            total = total + counts @ probs @ (last * experts.size / last.sum()) / len(self.layers)
        return torch.as_tensor(total)

    def finish_step(self) -> None:
        if self.watching:
            if dist.is_initialized():
                dist.all_reduce(self.picks)
            # A pipeline's last chunk counts no picks unless the objective asks for this loss.
            self.last_picks.copy_(torch.where(self.picks.any(dim=1).all(), self.picks, self.last_picks))
            self.picks.zero_()
