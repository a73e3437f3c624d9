"""Rows by number, from one or more sources, and their order in each epoch."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray

from packtune.data.blend import Ids, blend, take_rows
from packtune.data.rows import Row


class RowSource(Protocol):
    """Tokenized rows that can be read in any order."""

    row_tokens: NDArray[np.integer[Any]]  # for each row, the tokens of all its samples
    longest_sample: int  # no sample is longer
    max_token_id: int  # no token is larger
    fingerprint: str  # the hash of the tokens, masks and grouping into rows

    def __len__(self) -> int: ...

    def __getitem__(self, row: int, /) -> Row: ...


class Subset:
    """Some rows of a source."""

    def __init__(self, source: RowSource, rows: Ids) -> None:
        self.source, self.rows = source, rows
        self.row_tokens = source.row_tokens[rows]
        self.longest_sample = min(source.longest_sample, int(self.row_tokens.max(initial=0)))
        self.max_token_id = source.max_token_id
        self.fingerprint = source.fingerprint + xxhash.xxh3_128_hexdigest(rows.data)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> Row:
        return self.source[self.rows.item(row)]


class Dataset:
    """The rows of several sources, numbered one source after another.

    Without `weights` an epoch holds each row once. With them it is as many draws as there are rows, and each
    source goes on where the last epoch left it. Without a `seed` nothing is shuffled.
    """

    def __init__(
        self, sources: Sequence[RowSource], weights: Sequence[float] = (), seed: int | None = None
    ) -> None:
        self.sources, self.weights, self.seed = sources, weights, seed
        self._starts = list(accumulate(map(len, sources), initial=0))
        tokens = [source.row_tokens for source in sources]
        self.row_tokens = tokens[0] if len(tokens) == 1 else np.concatenate(tokens)
        self.longest_sample = max(source.longest_sample for source in sources)
        self.max_token_id = max(source.max_token_id for source in sources)
        self.fingerprint = xxhash.xxh3_128_hexdigest("".join(s.fingerprint for s in sources).encode())

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, row: int) -> Row:
        if not 0 <= row < self._starts[-1]:
            raise IndexError(f"row {row} of {len(self)}")
        source = bisect_right(self._starts, row) - 1
        return self.sources[source][int(row) - self._starts[source]]

    def order(self, epoch: int) -> Ids:
        """The numbers of the rows that make up `epoch`."""
        start, stop = epoch * len(self), (epoch + 1) * len(self)
        if self.weights:
            return blend(self.weights, start, stop, self._take)
        return take_rows(len(self), start, stop, self._seed_for(0))

    def _take(self, source: int, start: int, stop: int) -> Ids:
        return self._starts[source] + take_rows(
            len(self.sources[source]), start, stop, self._seed_for(source)
        )

    def _seed_for(self, source: int) -> tuple[int, int] | None:
        return None if self.seed is None else (self.seed, source)
