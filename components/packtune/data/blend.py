"""The order of the rows: shuffled, blended by weight, or held out. All pure functions of their arguments."""

import heapq
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]

SHUFFLE_BLOCK = 4096  # a small source is shuffled for many passes at once, about this many rows in all


def take_rows(size: int, start: int, stop: int, seed: Sequence[int] | None) -> Ids:
    """Draws `start` to `stop` from endless passes over `size` rows, each shuffled anew if there is a seed."""
    if seed is None or start == stop:
        return np.arange(start, stop) % size
    passes = max(1, SHUFFLE_BLOCK // size)
    first, skip = divmod(start, passes * size)
    blocks: list[Ids] = []
    for block in range(first, (stop - 1) // (passes * size) + 1):
        # numpy keeps the raw bits the same from version to version, but not its shuffles.
        bits = np.random.PCG64([*(part % 2**64 for part in seed), block]).random_raw(passes * size)
        blocks.append(bits.reshape(passes, size).argsort(axis=1).ravel())
    return np.concatenate(blocks)[skip : skip + stop - start]


class _Group(NamedTuple):
    """One source, or two groups that share their draws by weight."""

    weight: float
    source: int  # for a pair, only a tie-break
    pair: "tuple[_Group, _Group] | None" = None


def _pair_up(weights: Sequence[float]) -> _Group:
    """Huffman's tree. Each level rounds by at most half a draw, and in this tree those errors fade so fast
    that every source stays within two draws of its share, however many sources there are."""
    largest = max(weights)
    groups = sorted(_Group(weight / largest, source) for source, weight in enumerate(weights))
    while len(groups) > 1:
        light, heavy = heapq.heappop(groups), heapq.heappop(groups)
        heapq.heappush(groups, _Group(light.weight + heavy.weight, light.source, (light, heavy)))
    return groups[0]


def _share(draws: Ids, part: _Group, whole: _Group) -> Ids:
    """How many of the first `draws` draws of `whole` go to `part`."""
    return (draws * (part.weight / whole.weight) + 0.5).astype(np.int64)


def blend(weights: Sequence[float], start: int, stop: int, take: Callable[[int, int, int], Ids]) -> Ids:
    """Draws `start` to `stop` of an endless blend. `take(source, start, stop)` gives one source's draws."""

    def draw(group: _Group, start: int, stop: int) -> Ids:
        if group.pair is None:
            return take(group.source, start, stop)
        light, heavy = group.pair
        taken = _share(np.arange(start, stop + 1), light, group)
        before, after = int(taken[0]), int(taken[-1])
        is_light = taken[1:] > taken[:-1]
        rows = np.empty(stop - start, dtype=np.int64)
        rows[np.flatnonzero(is_light)] = draw(light, before, after)
        rows[np.flatnonzero(~is_light)] = draw(heavy, start - before, stop - after)
        return rows

    return draw(_pair_up(weights), start, stop)


def count_draws(weights: Sequence[float], draws: int) -> list[int]:
    """How many of the first `draws` draws of the blend each source gets."""
    sources = blend(weights, 0, draws, lambda source, start, stop: np.full(stop - start, source))
    return [int(count) for count in np.bincount(sources, minlength=len(weights))]


def count_held_out(sizes: Sequence[int], share: float, weighted: bool) -> list[int]:
    """How many rows each source gives for evaluation: `share` of all, but a row on each side if it can be."""
    total = sum(sizes)
    if not share or total < 2:
        return [0] * len(sizes)
    # A source with a weight must keep a row to be drawn.
    spare = np.maximum(np.array(sizes) - weighted, 0)
    wanted = min(max(round(share * total), 1), total - 1, int(spare.sum()))
    reached = (spare.cumsum() * wanted + spare.sum() // 2) // max(spare.sum(), 1)
    return [int(count) for count in np.diff(reached, prepend=0)]


def hold_out(size: int, count: int) -> tuple[Ids, Ids]:
    """The rows to train on and the rows held out. The run's seed has no say, so that runs compare."""
    held = np.zeros(size, dtype=bool)
    held[take_rows(size, 0, count, seed=())] = True
    return np.flatnonzero(~held), np.flatnonzero(held)
