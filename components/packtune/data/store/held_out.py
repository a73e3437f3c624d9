"""Which rows are held out for evaluation. The run's seed is not used, so that runs can be compared."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packtune.data.store.blend import LARGE, Ids, take_rows

Hashes = NDArray[np.uint64]  # one for each row
NO_HASHES: Hashes = np.zeros(0, np.uint64)


class Parts(NamedTuple):
    """One source's rows, by number."""

    train: Ids | range
    held: Ids | range = range(0)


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


def split_in_ranges(size: int, split: Sequence[float]) -> Parts:
    """Rounded as Megatron rounds them. The rows after both ranges are the test part."""
    train, evaluation = (part / sum(split) for part in split[:2])
    first, last = round(train * size), round((train + evaluation) * size)
    return Parts(range(first), range(first, last))


def split_at_random(size: int, count: int) -> Parts:
    return _without(size, np.sort(_shuffled(size, count)))


def count_shared(rows: Iterable[Hashes], others: Iterable[Hashes]) -> int:
    """How many of `rows` equal one of `others`, which are not read if there are no rows."""
    if not len(hashes := np.concatenate([NO_HASHES, *rows])):
        return 0
    known = np.sort(np.concatenate([NO_HASHES, *others]))  # several times quicker than np.isin
    return int(np.count_nonzero(known.searchsorted(hashes) < known.searchsorted(hashes, side="right")))


def keep_equal_rows_together(
    parts: Sequence[Parts], hashes: Sequence[Hashes], in_ranges: bool, weighted: bool
) -> list[Parts]:
    """Divide the same rows again, so that equal rows are on one side and about as many are held out.

    Each source's rows queue up to be held out, with those that `parts` holds out at the front. A group of
    equal rows goes at the turn of its first copy, so having many copies makes a row no likelier to be taken.
    """
    queues, turns, every, start = [], [], [], 0
    for (train, held), own in zip(parts, hashes, strict=True):
        size = len(train) + len(held)
        queues.append(start + (np.arange(size)[::-1] if in_ranges else _shuffled(size, size)))
        turns.append(np.arange(1, size + 1) / (len(held) + 0.5))  # each queue moves at the pace of its share
        every.append(own[:size])
        start += size
    queue = np.concatenate(queues)[np.concatenate(turns).argsort(kind="stable")]
    _, first_copy, group_of, copies = np.unique_all(np.concatenate(every))
    # A row must be left to train on, in each source that has a weight. Its largest group is never held out.
    for rows in filter(len, queues) if weighted else [queue]:
        groups = group_of[rows[::-1]]
        first_copy[groups[copies[groups].argmax()]] = -1
    groups = group_of[queue[first_copy[group_of[queue]] == queue]]
    taken = groups[_fill(copies[groups], sum(len(part.held) for part in parts))]
    by_source = np.split(np.isin(group_of, taken), np.cumsum(list(map(len, every)))[:-1])
    return [_without(len(is_held), np.flatnonzero(is_held)) for is_held in by_source]


def _fill(sizes: Ids, wanted: int) -> NDArray[np.bool_]:
    """Take each of `sizes` in turn that still fits in `wanted`, then one more if that comes nearer."""
    taken = np.zeros(len(sizes), dtype=bool)
    while len(fitting := np.flatnonzero(~taken & (sizes <= wanted))):
        chosen = fitting[sizes[fitting].cumsum() <= wanted]
        taken[chosen] = True
        wanted -= int(sizes[chosen].sum())
    if len(left := np.flatnonzero(~taken)):
        smallest = left[sizes[left].argmin()]
        taken[smallest] = sizes[smallest] < 2 * wanted or not taken.any()
    return taken


def _shuffled(size: int, count: int) -> Ids:
    return take_rows(size, 0, count, seed=(), large=size > LARGE)


def _without(size: int, held: Ids) -> Parts:
    if not len(held):
        return Parts(range(size))
    rows = np.arange(size, dtype=np.min_scalar_type(size) if size > LARGE else np.int64)
    return Parts(np.delete(rows, held), held)
