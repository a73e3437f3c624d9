"""Deal one step's samples into packs, so that the ranks finish each pass together.

Everything here is a pure function of the samples' lengths, so every rank derives the same plan by itself.
"""

import heapq
import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from packtune.packing.cost import Cost, Floats

Plan = list[list[list[int]]]  # [pass][rank] -> sample numbers, ascending; none means filler
SEARCH_STEPS = 10  # halvings in the search for even runs, which then are within 0.1% of the best


def schedule(
    lengths: Sequence[int],
    capacity: int,
    ranks: int = 1,
    cost: Cost = Cost(),
    shared: Sequence[int] | None = None,
) -> Plan:
    """Put every sample into one pack, in few passes of evenly loaded ranks.

    A pack holds at most `capacity` tokens, or one longer sample. `shared[i]` is the number of leading tokens
    that sample i has in common with sample i - 1. Spreading samples balances best and keeping neighbours
    together shares most, so both are tried, and the plan that would finish first is taken.
    """
    sizes = np.asarray(lengths, dtype=np.float64)
    overlaps = np.zeros_like(sizes) if shared is None else np.asarray(shared, dtype=np.float64)
    common = overlaps[1:].min() if len(sizes) > 1 else 0.0
    plans = []
    if overlaps.any():
        plans.append(_passes(_keep_neighbours(sizes, overlaps, capacity, ranks, cost), ranks))
    if ranks > 1 or not plans:
        plans.append(_passes(_spread(sizes, common, capacity, ranks, cost), ranks))
    return min(plans, key=lambda timed: timed[0])[1]


def schedule_padded(lengths: Sequence[int], capacity: int, ranks: int = 1) -> Plan:
    """The reference: samples as they come, as many to a pass as fit when padded to the step's longest."""
    rows = max(1, min(capacity // max(lengths), math.ceil(len(lengths) / ranks)))
    numbers = list(range(len(lengths)))
    return _passes([_Load(0.0, numbers[i : i + rows]) for i in numbers[::rows]], ranks)[1]


class _Load(NamedTuple):
    work: float
    samples: list[int]


def _passes(packs: list[_Load], ranks: int) -> tuple[float, Plan]:
    """Run packs of like work together. Gives the time too: a pass lasts as long as its slowest pack."""
    packs = sorted(packs, key=lambda load: -load.work)
    packs += [_Load(0.0, []) for _ in range(-len(packs) % ranks)]
    plan = [[sorted(load.samples) for load in packs[i : i + ranks]] for i in range(0, len(packs), ranks)]
    return sum(load.work for load in packs[::ranks]), plan


def _spread(lengths: Floats, common: float, capacity: int, ranks: int, cost: Cost) -> list[_Load]:
    """Longest sample first, into the pack with the least work. Counts on a prefix `common` to them all."""
    prefix_size = common - float(cost.size(common, common))
    prefix_work = float(cost.work(common) - cost.work(common, common))
    room = max(capacity - prefix_size, 1.0)
    sizes = np.minimum(cost.size(lengths, common), room)
    order = np.argsort(-lengths, kind="stable")
    works = cost.work(lengths, common)
    items = list(zip(order.tolist(), sizes[order].tolist(), works[order].tolist(), strict=True))
    # No two samples that fill over half a pack can go together.
    passes = max(1, math.ceil(max(sizes.sum() / room, (sizes > room / 2).sum()) / ranks))
    while (packs := _fill_cheapest(items, _head_starts(works, passes, ranks), room)) is None:
        passes += 1 + passes // 16
    return [_Load(work + prefix_work, samples) for work, samples in packs if samples]


def _head_starts(works: Floats, passes: int, ranks: int) -> list[float]:
    """The work that each pack pretends to hold at first, so that it ends up with that much less.

    The first pass lasts as long as the longest sample in any case. Its other packs should fill that time.
    """
    later = (passes - 1) * ranks
    later_work = max(0.0, works.sum() - ranks * works.max()) / max(later, 1)
    return [0.0] * ranks + [float(max(0.0, works.max() - later_work))] * later


def _fill_cheapest(
    items: list[tuple[int, float, float]], starts: list[float], room: float
) -> list[_Load] | None:
    """Deal (number, size, work) items, largest first, into one pack per start. None if one fits nowhere."""
    members: list[list[int]] = [[] for _ in starts]
    by_work = [(start, pack, 0.0) for pack, start in enumerate(starts)]  # heap of (work, pack, used)
    too_full: list[tuple[float, int, float]] = []  # heap of (used, pack, work), waiting for smaller items
    for number, size, work in items:
        while too_full and too_full[0][0] + size <= room:
            used, pack, load = heapq.heappop(too_full)
            heapq.heappush(by_work, (load, pack, used))
        while by_work and by_work[0][2] + size > room:
            load, pack, used = heapq.heappop(by_work)
            heapq.heappush(too_full, (used, pack, load))
        if not by_work:
            return None
        load, pack, used = by_work[0]
        heapq.heapreplace(by_work, (load + work, pack, used + size))
        members[pack].append(number)
    loads = [(load, pack) for load, pack, _ in by_work] + [(load, pack) for _, pack, load in too_full]
    return [_Load(load - starts[pack], members[pack]) for load, pack in loads]


def _keep_neighbours(lengths: Floats, shared: Floats, capacity: int, ranks: int, cost: Cost) -> list[_Load]:
    """Cut the samples, in their order, into runs of even work. Only a run's first sample shares nothing."""
    size_sums, work_sums = np.cumsum(cost.size(lengths, shared)), np.cumsum(cost.work(lengths, shared))
    # A run from sample i to sample j takes sums[j] - bases[i].
    last_to_fit = (np.searchsorted(size_sums, size_sums - lengths + capacity, side="right") - 1).tolist()
    work_bases = (work_sums - cost.work(lengths)).tolist()
    sums = work_sums.tolist()

    def cut(work_limit: float) -> list[int]:
        bounds = [0]
        while (first := bounds[-1]) < len(sums):
            last = min(last_to_fit[first], bisect_right(sums, work_bases[first] + work_limit, first) - 1)
            bounds.append(max(last, first) + 1)
        return bounds

    def loads(bounds: list[int]) -> list[_Load]:
        return [
            _Load(sums[end - 1] - work_bases[first], list(range(first, end)))
            for first, end in pairwise(bounds)
        ]

    bounds = cut(math.inf)
    count = math.ceil((len(bounds) - 1) / ranks) * ranks
    low, high = 0.0, max(load.work for load in loads(bounds))
    for _ in range(SEARCH_STEPS if count > 1 else 0):
        middle = (low + high) / 2
        if len(tighter := cut(middle)) - 1 <= count:
            high, bounds = middle, tighter
        else:
            low = middle
    return loads(bounds)
