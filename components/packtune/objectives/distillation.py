"""The KL divergence between a teacher's next-token distribution and the model's, on the trained tokens."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from packtune.config.training import DivergenceConfig
from packtune.model import PackedModel
from packtune.objectives.objective import Objective, Stats
from packtune.packing import Pack


def distillation(cfg: DivergenceConfig, teacher: PackedModel) -> Objective:
    """With a share of cross-entropy, `kl` and `cross_entropy` are logged beside the loss."""
    names = ["kl", "cross_entropy"] * bool(cfg.cross_entropy) + ["accuracy"]

    def summed(model: PackedModel, pack: Pack) -> tuple[Tensor, Stats]:
        loss, parts = model.divergence(pack, teacher.teach(pack), partial(_token_losses, cfg))
        return loss, dict(zip(names, parts, strict=False))

    return Objective(summed)


def _token_losses(cfg: DivergenceConfig, student: Tensor, teacher: Tensor, targets: Tensor) -> Tensor:
    heat, share = cfg.temperature, cfg.cross_entropy
    ours, theirs = ((logits if heat == 1 else logits / heat).log_softmax(-1) for logits in (student, teacher))
    p, q = (theirs, ours) if cfg.kl == "forward" else (ours, theirs)
    kl = (p.exp() * (p - q)).sum(dim=-1)
    loss = heat**2 * kl  # The factor keeps the gradient's size as the temperature rises.
    parts = [loss]
    if share:
        hard = cross_entropy(student, targets, reduction="none")
        parts = [(1 - share) * loss + share * hard, kl, hard]
    if not torch.is_grad_enabled():
        parts.append((student.argmax(dim=-1) == targets).float())
    return torch.stack(parts)
