"""Rows by number, from one or more sources, and their order in each epoch."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from packtune.data.rows import Row
from packtune.data.store.blend import LARGE, Ids, blend, take_rows
from packtune.data.store.documents import DocumentRows
from packtune.data.store.token_store import Tally, TokenStore

BLOCK = 1 << 16  # rows of a large dataset's order that are computed at once


class Subset:
    """Some rows of a source."""

    def __init__(self, source: "RowSource", rows: Ids | range) -> None:
        self.source, self.rows = source, rows
        self.row_tokens: NDArray[Any]
        if isinstance(rows, range):
            self.row_tokens, which = source.row_tokens[rows.start : rows.stop : rows.step], str(rows)
        else:
            self.row_tokens, which = source.row_tokens[rows], xxhash.xxh3_128_hexdigest(rows.data)
        self.longest_sample: int = min(source.longest_sample, int(self.row_tokens.max(initial=0)))
        self.fingerprint: str = source.fingerprint + which
        self.checksum: str = source.checksum
        self.tally: Tally = source.tally  # of the whole source

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> Row:
        return self.source[int(self.rows[row])]


RowSource = TokenStore | DocumentRows | Subset


class Dataset:
    """The rows of several sources, numbered one source after another.

    Without `weights` an epoch holds each row once. With them it is as many draws as there are rows, and each
    source goes on where the last epoch left it. Without a `seed` nothing is shuffled.
    """

    def __init__(
        self,
        sources: Sequence[RowSource],
        weights: Sequence[float] = (),
        seed: int | None = None,
        names: Sequence[str] = (),
    ):
        self.sources, self.weights, self.seed, self.names = sources, weights, seed, names
        self._starts = list(accumulate(map(len, sources), initial=0))
        tokens = [source.row_tokens for source in sources]
        self.row_tokens = tokens[0]  # for each row, the tokens of all its samples
        if len(tokens) > 1:
            narrowest = np.min_scalar_type(max(int(each.max(initial=0)) for each in tokens))
            self.row_tokens = np.concatenate(tokens, dtype=narrowest, casting="unsafe")
        self.longest_sample = max(source.longest_sample for source in sources)
        self.fingerprint = xxhash.xxh3_128_hexdigest("".join(s.fingerprint for s in sources).encode())
        self.checksum = "".join(source.checksum for source in sources)  # of what the fingerprint only samples

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, row: int) -> Row:
        if not 0 <= row < self._starts[-1]:
            raise IndexError(f"row {row} of {len(self)}")
        source = bisect_right(self._starts, row) - 1
        return self.sources[source][int(row) - self._starts[source]]

    def order(self, epoch: int, first: int = 0, count: int | None = None) -> Ids:
        """The numbers of the rows that make up `epoch`: all from its `first` on, or `count` at most."""
        start = epoch * len(self) + first
        stop = min(start + (count or len(self)), (epoch + 1) * len(self))
        if self.weights:
            return blend(self.weights, start, stop, self._take)
        return self._shuffled(len(self), start, stop, source=0)

    def order_in_blocks(self, epoch: int, first: int = 0) -> Iterator[Ids]:
        """The same order, in one block unless the dataset is large."""
        # Each source of a blend costs a little for each block, so many sources get larger blocks.
        count = BLOCK * min(1 + len(self.weights) // 4, 16) if len(self) > LARGE else len(self)
        return (self.order(epoch, start, count) for start in range(first, len(self), count))

    def _take(self, source: int, start: int, stop: int) -> Ids:
        return self._starts[source] + self._shuffled(len(self.sources[source]), start, stop, source)

    def _shuffled(self, size: int, start: int, stop: int, source: int) -> Ids:
        seed = None if self.seed is None else (self.seed, source)
        return take_rows(size, start, stop, seed, large=len(self) > LARGE)
