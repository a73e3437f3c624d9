"""What a recipe minimizes. Training, evaluation and `packtune verify` all use the same objective."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from torch import Tensor

from packtune.model import PackedModel
from packtune.packing import Pack, Step

Stats = dict[str, Tensor]  # further sums over a pack, which are divided as the loss is, and logged


@dataclass(frozen=True)
class Objective:
    """`loss` is a sum over one pack, and `count` is what the whole step's sum is divided by.

    Since nothing is averaged over a pack, pack size and ranks cannot change the update.
    """

    loss: Callable[[PackedModel, Pack], tuple[Tensor, Stats]]
    count: Callable[[Step], int] = attrgetter("loss_tokens")
    whole_rows: bool = False  # whether it needs each row's samples in one pack, by `pack_step`'s `whole`

    def __call__(self, model: PackedModel, pack: Pack) -> tuple[Tensor, Stats]:
        return self.loss(model, pack)
