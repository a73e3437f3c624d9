"""The order of the rows: shuffled, or blended by weight. All pure functions of their arguments."""

import heapq
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]

SHUFFLE_BLOCK = 4096  # a small source is shuffled for many passes at once, about this many rows in all
LARGE = 1 << 22  # rows: a larger dataset's order is computed in blocks, to save memory


def take_rows(size: int, start: int, stop: int, seed: Sequence[int] | None, large: bool = False) -> Ids:
    """Draws `start` to `stop` from endless passes over `size` rows, each shuffled anew if there is a seed.

    With `large`, the shuffle is a different one, whose cost depends on the draws and not on `size`.
    """
    if seed is None or start == stop:
        return np.arange(start, stop) % size
    passes = max(1, SHUFFLE_BLOCK // size)
    span, blocks = passes * size, []
    for block in range(start // span, (stop - 1) // span + 1):
        low, high = max(start - block * span, 0), min(stop - block * span, span)
        # numpy keeps the raw bits the same from version to version, but not its shuffles.
        bits = np.random.PCG64([*(part % 2**64 for part in seed), block])
        if large and size > SHUFFLE_BLOCK:
            blocks.append(_permute(np.arange(low, high), size, bits))
        else:
            blocks.append(bits.random_raw(span).reshape(passes, size).argsort(axis=1).ravel()[low:high])
    return np.concatenate(blocks)


def _permute(places: Ids, size: int, bits: np.random.PCG64) -> Ids:
    """The entries at `places` of a random permutation of `size` rows, by a Feistel network.

    The rows lie in a grid. Twice over, each column is rotated, then each line is scrambled within itself.
    """
    shift = size.bit_length() // 2
    width, height = 1 << shift, ((size - 1) >> shift) + 1
    scrambles = (bits.random_raw((2, height)) % width).astype(np.int64)
    rotations = (bits.random_raw((2, width)) % height).astype(np.int64)
    wrapped = np.tile(np.arange(height), 2)  # quicker than a remainder

    def move(cells: Ids) -> Ids:
        line, column = cells >> shift, cells & (width - 1)
        for scramble, rotation in zip(scrambles, rotations, strict=True):
            line = wrapped[line + rotation[column]]
            column ^= scramble[line]
        return line << shift | column

    rows = move(places)
    while len(outside := np.flatnonzero(rows >= size)):  # Cycle walking: the grid has a few more cells.
        rows[outside] = move(rows[outside])
    return rows


class _Group(NamedTuple):
    """One source, or two groups that share their draws by weight."""

    weight: float
    source: int  # for a pair, only a tie-break
    pair: "tuple[_Group, _Group] | None" = None


def _huffman_tree(weights: Sequence[float]) -> _Group:
    """The Huffman tree of the weights. Each level rounds by at most half a draw, and the errors shrink down
    the tree, so every source stays within two draws of its share however many there are."""
    largest = max(weights)
    groups = sorted(_Group(weight / largest, source) for source, weight in enumerate(weights))
    while len(groups) > 1:
        light, heavy = heapq.heappop(groups), heapq.heappop(groups)
        heapq.heappush(groups, _Group(light.weight + heavy.weight, light.source, (light, heavy)))
    return groups[0]


def blend(weights: Sequence[float], start: int, stop: int, take: Callable[[int, int, int], Ids]) -> Ids:
    """Draws `start` to `stop` of an endless blend. `take(source, start, stop)` gives one source's draws."""

    def draw(group: _Group, start: int, stop: int) -> Ids:
        if group.pair is None:
            return take(group.source, start, stop)
        light, heavy = group.pair
        # How many of the group's draws so far have gone to the lighter half.
        taken = (np.arange(start, stop + 1) * (light.weight / group.weight) + 0.5).astype(np.int64)
        before, after = int(taken[0]), int(taken[-1])
        is_light = taken[1:] > taken[:-1]
        rows = np.empty(stop - start, dtype=np.int64)
        rows[np.flatnonzero(is_light)] = draw(light, before, after)
        rows[np.flatnonzero(~is_light)] = draw(heavy, start - before, stop - after)
        return rows

    return draw(_huffman_tree(weights), start, stop)


def count_draws(weights: Sequence[float], draws: int) -> list[int]:
    """How many of the first `draws` draws of the blend each source gets."""
    counts = [0] * len(weights)

    def note(source: int, start: int, stop: int) -> Ids:
        counts[source] = start
        return np.arange(start, stop)

    blend(weights, draws, draws, note)
    return counts
