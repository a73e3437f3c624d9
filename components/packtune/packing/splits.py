"""Choose the samples to split across ranks, and the ranks that each one gets.

A group is a run of ranks that starts at a multiple of its size, and its size divides the number of ranks. So
few groups can occur, and all can be formed before the first step.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packtune.packing.cost import Cost, Floats

Sizes = NDArray[np.int64]
SHORT = 512  # tokens; the wait for such a sample is too brief to be worth any exchange


class Part(NamedTuple):
    """What one rank takes, in one microbatch, of a split sample. The default is no part."""

    samples: tuple[int, ...] = ()  # the sample's number
    size: float = 0.0
    work: float = 0.0


def group_sizes(ranks: int) -> list[int]:
    return [size for size in range(2, ranks + 1) if ranks % size == 0]


def ways_to_split(lengths: Floats, capacity: int, ranks: int, cost: Cost) -> Iterator[Sizes]:
    """Choices of each sample's number of ranks. The first splits only what does not fit a pack."""
    if ranks == 1 or not cost.heads:
        yield np.ones(len(lengths), dtype=np.int64)
        return
    packs = math.ceil(lengths.sum() / capacity / ranks) * ranks
    even, tried = cost.work(lengths).sum() / packs, 0
    for most_work in (math.inf, even, even / 2):
        groups = _smallest_groups(lengths, capacity, ranks, cost, most_work)
        if groups.sum() > tried:
            tried = int(groups.sum())
            yield groups


def _smallest_groups(lengths: Floats, capacity: int, ranks: int, cost: Cost, most_work: float) -> Sizes:
    groups, work = np.ones(len(lengths), dtype=np.int64), cost.work(lengths)
    for size in group_sizes(ranks):
        too_long, too_slow = lengths > capacity * groups, (work > most_work) & (lengths > SHORT)
        if not (too_long | too_slow).any():
            break
        less = cost.part_work(lengths, size)
        # The compiler makes a special case of a pack of one token.
        grows = (too_long | too_slow & (less < work)) & (lengths >= 2 * size)
        groups[grows], work[grows] = size, less[grows]
    return groups


def lay_out(lengths: Floats, groups: Sizes, ranks: int, cost: Cost) -> list[Part]:
    """The part of each rank in turn, microbatch after microbatch. Parts of like work run together."""
    numbers = np.flatnonzero(groups > 1)
    works = cost.part_work(lengths[numbers], groups[numbers]).tolist()
    splits = zip(groups[numbers].tolist(), works, numbers.tolist(), strict=True)
    parts: list[Part] = []
    for size, work, number in sorted(splits, reverse=True):
        parts += [Part()] * (-len(parts) % size)
        parts += [Part((number,), math.ceil(lengths[number] / size), work)] * size
    return parts + [Part()] * (-len(parts) % ranks)
