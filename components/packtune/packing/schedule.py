"""Deal one step's samples into packs, so that the ranks finish each microbatch together.

Everything here is a pure function of the samples' lengths, so every rank derives the same plan by itself.
"""

import heapq
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packtune.packing.cost import Cost, Floats
from packtune.packing.splits import Part, lay_out, ways_to_split

# [microbatch][rank] -> sample numbers, ascending, or none for filler. One on several ranks is split.
Plan = list[list[list[int]]]
Ids = NDArray[np.intp]
Parts = list[Part]
EVEN_ENOUGH = 0.98  # a plan that keeps the ranks this busy splits no more samples
SEARCH_STEPS = 10  # halvings in the search for even runs, which then are within 0.1% of the best


def schedule(
    lengths: Sequence[int],
    capacity: int,
    ranks: int = 1,
    cost: Cost = Cost(),
    shared: Sequence[int] | None = None,
) -> Plan:
    """Put every sample into one pack, or split it, in few microbatches of evenly loaded ranks.

    A pack holds at most `capacity` tokens, or one longer sample or part. `shared[i]` is the number of leading
    tokens that sample i has in common with sample i - 1. Of a few plans, the one that ends first is taken.
    """
    sizes = np.asarray(lengths, dtype=np.float64)
    overlaps = np.zeros_like(sizes) if shared is None else np.asarray(shared, dtype=np.float64)
    ideal = cost.work(sizes, overlaps).sum() / ranks
    best: tuple[float, Plan] = math.inf, []
    for groups in ways_to_split(sizes, capacity, ranks, cost):
        parts, whole = lay_out(sizes, groups, ranks, cost), np.flatnonzero(groups == 1)
        for loads in _fills(parts, whole, sizes, overlaps, _Room(capacity, ranks, cost)):
            best = min(best, _deal(loads, ranks, len(parts)), key=lambda timed: timed[0])
        if ideal >= EVEN_ENOUGH * best[0]:
            break
    return best[1]


def schedule_padded(lengths: Sequence[int], capacity: int, ranks: int = 1) -> Plan:
    """The reference: samples as they come, as many to a pack as fit when padded to the step's longest."""
    rows = max(1, min(capacity // max(lengths), math.ceil(len(lengths) / ranks)))
    numbers = list(range(len(lengths)))
    return _deal([_Load(0.0, numbers[i : i + rows]) for i in numbers[::rows]], ranks)[1]


def schedule_whole(
    bounds: list[int],
    lengths: list[int],
    capacity: int,
    ranks: int,
    cost: Cost,
    shared: list[int],
    packing: bool,
) -> Plan:
    """A plan that keeps row i, the samples from `bounds[i]` up to `bounds[i + 1]`, in one pack.

    Each row is scheduled as one sample, as long as the room that its samples take together.
    """
    firsts, overlaps = bounds[:-1], np.array(shared)
    between, overlaps[firsts] = overlaps[firsts].tolist(), 0
    if packing:
        sizes = np.add.reduceat(cost.size(lengths, overlaps), firsts).round().tolist()
        plan = schedule(sizes, capacity, ranks, cost._replace(heads=0), between)
    else:
        plan = schedule_padded((np.diff(bounds) * max(lengths)).tolist(), capacity, ranks)
    return [[[n for i in rows for n in range(*bounds[i : i + 2])] for rows in packs] for packs in plan]


class _Load(NamedTuple):
    work: float
    samples: list[int]


class _Room(NamedTuple):
    capacity: int
    ranks: int
    cost: Cost


def _fills(parts: Parts, whole: Ids, lengths: Floats, shared: Floats, room: _Room) -> Iterator[list[_Load]]:
    """Packs that begin with the `parts`, and hold the `whole` samples too.

    Spreading samples balances best, and keeping neighbours together shares most.
    """
    alone = [_Load(part.work, list(part.samples)) for part in parts]
    if not len(whole):
        yield alone
        return
    # With the split samples gone, neighbours share the least of what lay between them.
    between = np.minimum.reduceat(shared[: whole[-1] + 1], whole[:-1] + 1)
    if between.any():
        runs = _keep_neighbours(lengths[whole], np.append(0.0, between), *room)
        yield alone + [_Load(work, whole[run].tolist()) for work, run in runs]
    if room.ranks > 1 or not between.any():
        common = min(between.min(), room.capacity - 1) if len(between) else 0.0
        yield _spread(parts, whole, lengths[whole], common, room)


def _deal(packs: list[_Load], ranks: int, placed: int = 0) -> tuple[float, Plan]:
    """Run packs of like work together, but for the first `placed`, which keep their ranks.

    Gives the time too: a microbatch lasts as long as its slowest pack.
    """
    packs = packs[:placed] + sorted((load for load in packs[placed:] if load.samples), key=lambda p: -p.work)
    packs += [_Load(0.0, []) for _ in range(-len(packs) % ranks)]
    microbatches = [packs[first : first + ranks] for first in range(0, len(packs), ranks)]
    time = sum(max(load.work for load in each_rank) for each_rank in microbatches)
    return time, [[sorted(load.samples) for load in each_rank] for each_rank in microbatches]


def _spread(parts: Parts, numbers: Ids, lengths: Floats, common: float, limits: _Room) -> list[_Load]:
    """Longest sample first, into the pack with the least work. Counts on a prefix `common` to them all."""
    capacity, ranks, cost = limits
    prefix_size = common - float(cost.size(common, common))
    prefix_work = float(cost.work(common) - cost.work(common, common))
    room = capacity - prefix_size
    sizes, works = cost.size(lengths, common).clip(1, room), cost.work(lengths, common)
    order = np.argsort(-lengths, kind="stable")
    items = list(zip(numbers[order].tolist(), sizes[order].tolist(), works[order].tolist(), strict=True))
    # No two samples that fill over half a pack can go together.
    least = max((sizes.sum() + sum(min(part.size, room) for part in parts)) / room, (sizes > room / 2).sum())
    microbatches = math.ceil(max(1, least, len(parts)) / ranks)
    while True:
        held = parts + [Part()] * (microbatches * ranks - len(parts))
        starts = _head_starts(np.reshape([part.work for part in held], (microbatches, ranks)), works)
        if packs := _fill_cheapest(items, starts, [part.size for part in held], room):
            return [
                _Load(part.work + work + prefix_work * bool(samples), [*part.samples, *samples])
                for part, (work, samples) in zip(held, packs, strict=True)
            ]
        microbatches += 1 + microbatches // 16


def _head_starts(held: Floats, works: Floats) -> list[float]:
    """A starting load for each pack, which steers work away from the packs that should get less.

    A microbatch lasts as long as its longest sample or part, so its other packs should fill that time. The
    other `works` go evenly to the other microbatches. `held` is the parts' work, [microbatch, rank].
    """
    floors = held.max(axis=1)
    emptiest = held.min(axis=1).argmin()
    floors[emptiest] = max(floors[emptiest], works.max())
    highest = np.sort(floors)[::-1]
    left = (held.sum() + works.sum()) / held.shape[1] - (highest.cumsum() - highest)
    goals = np.maximum(floors, (left / np.arange(len(floors), 0, -1)).min())
    starts: list[float] = (held + goals.max() - goals[:, None]).ravel().tolist()
    return starts


def _fill_cheapest(
    items: list[tuple[int, float, float]], starts: list[float], taken: list[float], room: float
) -> list[_Load] | None:
    """Deal (number, size, work) items, largest first, into one pack per start. None if one fits nowhere."""
    members: list[list[int]] = [[] for _ in starts]
    by_work = sorted(zip(starts, range(len(starts)), taken, strict=True))  # heap of (work, pack, used)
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
    loads = {pack: load for load, pack, _ in by_work} | {pack: load for _, pack, load in too_full}
    return [_Load(loads[pack] - start, members[pack]) for pack, start in enumerate(starts)]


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
