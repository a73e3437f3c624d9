"""Losses on a chosen and a rejected answer: DPO, IPO, SimPO and ORPO."""

from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from packtune.config.training import PreferenceConfig
from packtune.data import Row
from packtune.model import PackedModel
from packtune.objectives.objective import Objective, Stats
from packtune.packing import Pack


class Answers(NamedTuple):
    """Each is [pairs, 2], with the chosen answer first. A log-probability is the sum over its tokens."""

    log_probs: Tensor
    reference: Tensor  # the reference's log-probabilities, or zeros
    lengths: Tensor


Loss = Callable[[Answers, PreferenceConfig], tuple[Tensor, Tensor]]  # each pair's loss and reward margin
Reference = Callable[[Row], list[float]]


def _lead(values: Tensor) -> Tensor:
    return values[:, 0] - values[:, 1]


def _logistic(margin: Tensor, smoothing: float) -> Tensor:
    return -(1 - smoothing) * logsigmoid(margin) - smoothing * logsigmoid(-margin)


def sigmoid(answers: Answers, cfg: PreferenceConfig) -> tuple[Tensor, Tensor]:
    margin = cfg.beta * _lead(answers.log_probs - answers.reference)
    return _logistic(margin, cfg.label_smoothing), margin


def ipo(answers: Answers, cfg: PreferenceConfig) -> tuple[Tensor, Tensor]:
    ratios = answers.log_probs - answers.reference
    return (_lead(ratios / answers.lengths) - 0.5 / cfg.beta).square(), cfg.beta * _lead(ratios)


def simpo(answers: Answers, cfg: PreferenceConfig) -> tuple[Tensor, Tensor]:
    margin = cfg.beta * _lead(answers.log_probs / answers.lengths)
    return _logistic(margin - cfg.margin, cfg.label_smoothing), margin


def orpo(answers: Answers, cfg: PreferenceConfig) -> tuple[Tensor, Tensor]:
    means = (answers.log_probs / answers.lengths).clamp(max=-1e-30)  # A certain answer's odds are infinite.
    log_odds = means - (-means.expm1()).log()
    return -means[:, 0] - cfg.beta * logsigmoid(_lead(log_odds)), cfg.beta * _lead(means)


LOSSES: dict[str, Loss] = {"sigmoid": sigmoid, "ipo": ipo, "simpo": simpo, "orpo": orpo}


def preference(cfg: PreferenceConfig, reference: Reference | None, loss: Loss | None = None) -> Objective:
    """The mean over a step's pairs of `loss`, which by default is the one that `cfg` names."""

    def summed(model: PackedModel, pack: Pack) -> tuple[Tensor, Stats]:
        log_probs, lengths = score_answers(model, pack)
        known = [reference(row) if reference else [0.0, 0.0] for row in pack.whole_rows]
        answers = Answers(log_probs, _beside(log_probs, known).view(-1, 2), lengths)
        losses, margins = (loss or LOSSES[cfg.loss])(answers, cfg)
        losses = losses - cfg.cross_entropy * log_probs[:, 0] / lengths[:, 0]
        tokens = lengths.sum(dim=1).long()
        weights = pack.weights[tokens.cumsum(0) - tokens]  # All of a pair's tokens have its weight.
        stats = {"reward_accuracy": (margins > 0).sum(), "reward_margin": margins.sum()}
        return (losses * weights).sum(), stats

    return Objective(summed, attrgetter("rows"), whole_rows=True)


def score_answers(model: PackedModel, pack: Pack) -> tuple[Tensor, Tensor]:
    """The log-probabilities and the lengths of the answers in a pack, [pairs, 2] in float64."""
    sides = [side for row in pack.whole_rows for side in row.answers]
    counts = [sum(np.count_nonzero(sample.trained) for sample in side) for side in sides]
    if sum(counts) != len(pack.targets) or not all(counts):
        raise ValueError("A preference loss needs rows from filter_pairs, and pack_step with whole=True.")
    # Keeping the softmax saves a matmul. Where layers are recomputed to save memory, so is this.
    by_token = model.log_probs(pack, keep=not model.checkpoint_layers).double()
    lengths = _beside(by_token, counts)
    answers = torch.repeat_interleave(lengths.long(), output_size=len(by_token))
    return torch.zeros_like(lengths).index_add(0, answers, by_token).view(-1, 2), lengths.view(-1, 2)


def _beside(tensor: Tensor, values: object) -> Tensor:
    """`values` on the device of `tensor`, without waiting for it."""
    return torch.tensor(values, dtype=tensor.dtype).to(tensor.device, non_blocking=True)
