"""Cross-entropy on the trained tokens."""

import torch
from torch import Tensor

from packtune.model import PackedModel
from packtune.objectives.objective import Stats
from packtune.packing import Pack


def cross_entropy(model: PackedModel, pack: Pack) -> tuple[Tensor, Stats]:
    """An evaluation also gets `accuracy`, the targets that are the model's first choice."""
    if torch.is_grad_enabled():
        return model(pack), {}
    log_probs, hits = model.predictions(pack)
    return -(log_probs * pack.weights).sum(), {"accuracy": hits.sum()}


def balanced_cross_entropy(model: PackedModel, pack: Pack) -> tuple[Tensor, Stats]:
    """In a mixture of experts, the load-balancing loss adds to the gradient. It is logged apart."""
    if not model.balance or not torch.is_grad_enabled():
        return cross_entropy(model, pack)
    model.balance.watch_routers()
    loss, imbalance = model(pack), model.balance.loss(pack)
    return loss + model.balance.coefficient * (imbalance - imbalance.detach()), {"balance_loss": imbalance}
