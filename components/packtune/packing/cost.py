"""All that packing knows of the model: what a sample costs, and whether it can be shared or split."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

# Estimates of what the all-to-alls of a split sample cost each of its ranks: in tokens, and per token.
EXCHANGE_START, EXCHANGE_PER_TOKEN = 128, 0.1


class Cost(NamedTuple):
    """Work is in units of one token's way through the model's matrices."""

    quadratic: float = 0.0  # attention, per squared length
    gathered: float = 0.0  # the key and value of one shared token, copied for one more branch
    heads: int = 0  # of attention, which the ranks of a split sample deal out; 0: no sample is split
    can_share: bool = True  # whether samples can share a prefix
    stages: int = 1  # ranks that take the same packs, one after the other
    packs: int = 1  # a rank's packs come in multiples of this

    def size(self, length: ArrayLike, shared: ArrayLike = 0) -> Floats:
        """The room that samples of `length` tokens take in a pack that holds their first `shared` already."""
        room: Floats = np.subtract(length, np.multiply(shared, 1.0 - self.gathered))
        return room

    def work(self, length: ArrayLike, shared: ArrayLike = 0) -> Floats:
        work: Floats = self.size(length, shared) + self.quadratic * (np.square(length) - np.square(shared))
        return work

    def part_work(self, length: ArrayLike, ranks: ArrayLike) -> Floats:
        """The work of the busiest of the `ranks` that split a sample, which is the one with most heads."""
        exchanged = EXCHANGE_START + np.divide(length, ranks) * (1 + EXCHANGE_PER_TOKEN)
        attention = self.quadratic * np.square(length) * np.ceil(np.divide(self.heads, ranks)) / self.heads
        work: Floats = exchanged + attention
        return work
