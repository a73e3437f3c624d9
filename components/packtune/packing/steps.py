"""Which rows make up each step. That depends on the data, the seed and the batch size alone."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from torchdata.nodes import BaseNode

from packtune.config.batch import BatchConfig
from packtune.data.rows import Row
from packtune.data.store.blend import Ids
from packtune.data.store.dataset import Dataset
from packtune.errors import UserError


class Cursor(NamedTuple):
    """The whole state of the data path: the next row to read."""

    epoch: int = 0
    row: int = 0


class Batch(NamedTuple):
    """The rows of one step."""

    rows: list[Row]
    cursor: Cursor = Cursor()  # where the next step starts


def count_steps(data: Dataset, cfg: BatchConfig, epochs: float) -> int:
    """A part of an epoch ends with the step that holds its last row."""
    whole, rows = int(epochs), math.ceil(Fraction(str(epochs)) % 1 * len(data))
    if cfg.size:
        return whole * -(-len(data) // cfg.size) - (-rows // cfg.size)
    # Each epoch has its own order, and so its own number of steps. Counting them all must stay quick.
    if epochs > (most := min(10_000, max(100, 10**8 // max(len(data), 1)))):
        raise UserError(f"With batch.tokens, train.epochs is at most {most:,} here. Set train.steps.")
    steps = sum(len(edges) - 1 for epoch in range(whole) for _, edges in _cut(data, cfg, Cursor(epoch)))
    for _, edges in _cut(data, cfg, Cursor(whole)) if rows else ():
        steps, rows = steps + bisect_left(edges[:-1], rows), rows - edges[-1]
    return steps


def _cut(data: Dataset, cfg: BatchConfig, start: Cursor) -> Iterator[tuple[Ids, list[int]]]:
    """The rest of an epoch, a block at a time: the rows' numbers, and the edges of the steps among them."""
    rest = np.zeros(0, dtype=np.int64)  # A block's last step may go on in the next block.
    for block in data.order_in_blocks(*start):
        rows = np.concatenate([rest, block])
        if cfg.tokens:
            # A memoryview gives Python's own numbers, which `bisect` compares quickest.
            sums = np.cumulative_sum(data.row_tokens[rows], dtype=np.int64, include_initial=True).data
            edges, edge, count = [], 0, len(rows)
            while edge < count:
                edges.append(edge)
                edge = bisect_right(sums, sums[edge] + cfg.tokens, edge + 2) - 1
        else:
            edges = list(range(0, len(rows), cfg.size or 1))
        yield rows, edges
        rest = rows[edges[-1] :]
    yield rest, [0, len(rest)]


class StepRows(BaseNode[Batch]):  # type: ignore[misc]
    """The steps of `data` from `start` on: until `epochs` epochs are done, or without end."""

    def __init__(
        self, data: Dataset, cfg: BatchConfig, start: Cursor = Cursor(), epochs: int | None = None
    ) -> None:
        super().__init__()
        self.data, self.cfg, self.start, self.epochs = data, cfg, start, epochs

    def reset(self, initial_state: dict[str, Any] | None = None) -> None:
        super().reset(initial_state)
        self.cursor = Cursor(**initial_state) if initial_state else self.start
        self.steps: Iterator[Ids] | None = None

    def get_state(self) -> dict[str, Any]:
        return self.cursor._asdict()

    def next(self) -> Batch:
        epoch, first = self.cursor
        if self.epochs is not None and epoch >= self.epochs:
            raise StopIteration
        if first == 0 or self.steps is None:
            blocks = _cut(self.data, self.cfg, self.cursor)
            self.steps = (rows[start:stop] for rows, edges in blocks for start, stop in pairwise(edges))
        numbers = next(self.steps).tolist()
        end = first + len(numbers)
        self.cursor = Cursor(epoch, end) if end < len(self.data) else Cursor(epoch + 1, 0)
        return Batch([self.data[row] for row in numbers], self.cursor)


def batch_rows(rows: Iterable[Row], cfg: BatchConfig) -> Iterator[Batch]:
    """The steps of a stream of rows, for a loop without the token store. Dropped rows are passed over."""
    step: list[Row] = []
    tokens = read = 0
    for row in rows:
        if not row.dropped:
            length = sum(len(sample.input_ids) for sample in row.samples)
            if step and cfg.tokens and tokens + length > cfg.tokens:
                yield Batch(step, Cursor(row=read))
                step, tokens = [], 0
            step.append(row)
            tokens += length
        read += 1
        if len(step) == cfg.size:
            yield Batch(step, Cursor(row=read))
            step, tokens = [], 0
    if step:
        yield Batch(step, Cursor(row=read))
