"""Which rows make up each step. That depends on the data, the seed and the batch size alone."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torchdata.nodes import BaseNode

from packtune.data.dataset import Dataset
from packtune.data.rows import Row
from packtune.packing.config import BatchConfig


class Cursor(NamedTuple):
    """The whole state of the data path: the next row to read."""

    epoch: int = 0
    row: int = 0


class Batch(NamedTuple):
    """The rows of one step."""

    rows: list[Row]
    cursor: Cursor = Cursor()  # where the next step starts


def count_steps(data: Dataset, cfg: BatchConfig, epochs: int) -> int:
    if cfg.size:
        return epochs * -(-len(data) // cfg.size)
    steps = 0
    for epoch in range(epochs):
        token_sums, row = np.cumsum(data.row_tokens[data.order(epoch)], dtype=np.int64), 0
        while row < len(token_sums):
            row = _step_end(token_sums, row, cfg)
            steps += 1
    return steps


def _step_end(token_sums: NDArray[np.int64], first: int, cfg: BatchConfig) -> int:
    """The row after the step that starts at `first`, given the running sums of the rows' tokens."""
    if not cfg.tokens:
        return min(first + (cfg.size or 1), len(token_sums))
    before = token_sums[first - 1] if first else 0
    return max(first + 1, int(token_sums.searchsorted(before + cfg.tokens, side="right")))


class StepRows(BaseNode[Batch]):  # type: ignore[misc]
    """The steps of `data` from `start` on: until `epochs` epochs are done, or without end."""

    def __init__(
        self, data: Dataset, cfg: BatchConfig, start: Cursor = Cursor(), epochs: int | None = None
    ) -> None:
        super().__init__()
        self.data, self.cfg, self.start, self.epochs = data, cfg, start, epochs
        self.ordered_epoch: int | None = None

    def reset(self, initial_state: dict[str, Any] | None = None) -> None:
        super().reset(initial_state)
        self.cursor = Cursor(**initial_state) if initial_state else self.start

    def get_state(self) -> dict[str, Any]:
        return self.cursor._asdict()

    def next(self) -> Batch:
        epoch, first = self.cursor
        if self.epochs is not None and epoch >= self.epochs:
            raise StopIteration
        if self.ordered_epoch != epoch:
            self.order, self.ordered_epoch = self.data.order(epoch), epoch
            self.token_sums = np.cumsum(self.data.row_tokens[self.order], dtype=np.int64)
        end = _step_end(self.token_sums, first, self.cfg)
        self.cursor = Cursor(epoch, end) if end < len(self.order) else Cursor(epoch + 1, 0)
        return Batch([self.data[row] for row in self.order[first:end].tolist()], self.cursor)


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
