"""The ledger: what became of every row of every source."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from packtune.data.config import DataConfig, Source
from packtune.data.dataset import RowSource
from packtune.data.rows import INVALID, TOO_LONG, Row


@dataclass
class Tally:
    """Counts of rows. `truncated`, `samples` and the tokens are those of the kept rows."""

    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    truncated: int = 0
    samples: int = 0
    tokens: int = 0
    loss_tokens: int = 0
    # A row's length is that of its longest sample. These two cover the kept and the over-long rows.
    rows_by_length: Counter[int] = field(default_factory=Counter)
    tokens_by_length: Counter[int] = field(default_factory=Counter)

    @property
    def rows(self) -> int:
        return self.kept + self.dropped.total()

    def count(self, row: Row) -> None:
        lengths = [len(sample.input_ids) for sample in row.samples]
        if lengths and row.dropped in (None, TOO_LONG):
            self.rows_by_length[max(lengths)] += 1
            self.tokens_by_length[max(lengths)] += sum(lengths)
        if row.dropped:
            self.dropped[row.dropped] += 1
            return
        self.kept += 1
        self.truncated += row.truncated
        self.samples += len(lengths)
        self.tokens += sum(lengths)
        self.loss_tokens += sum(int(np.count_nonzero(sample.trained[1:])) for sample in row.samples)

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    def lengths(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Each length that occurs, in rising order, and how many rows have it."""
        table = np.array(sorted(self.rows_by_length.items()), dtype=np.int64).reshape(-1, 2)
        return table[:, 0], table[:, 1]

    def percentiles(self) -> dict[str, int]:
        lengths, rows = self.lengths()
        points = {"min": 0, "p50": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100} if len(rows) else {}
        reached = rows.cumsum() * 100
        return {name: int(lengths[reached.searchsorted(p * rows.sum())]) for name, p in points.items()}


class CountedRows(RowSource, Protocol):
    """The kept rows of a source, with a record of the others."""

    files: list[str]
    tally: Tally

    def dropped_rows(self) -> Iterator[Row]: ...


@dataclass
class Account:
    """One source's part of the ledger."""

    source: Source
    rows: CountedRows
    held_out: int = 0  # of the kept rows


@dataclass
class Ledger:
    setting: str  # "data.train" or "data.eval"
    accounts: list[Account]

    @property
    def total(self) -> Tally:
        return sum((account.rows.tally for account in self.accounts), Tally())

    @property
    def held_out(self) -> int:
        return sum(account.held_out for account in self.accounts)

    @property
    def weights(self) -> list[float]:
        """One for each source, or none."""
        return [account.source.weight for account in self.accounts if account.source.weight]

    def dropped_rows(self, reason: str) -> Iterator[Row]:
        for account in self.accounts:
            if account.rows.tally.dropped[reason]:
                yield from (row for row in account.rows.dropped_rows() if row.dropped == reason)


def refused_reasons(cfg: DataConfig) -> dict[str, str]:
    """The reasons for which a dropped row stops the run, each with the remedy."""
    remedies = {}
    if not cfg.drop_invalid_rows:
        remedies[INVALID] = "Mend the invalid rows, or set data.drop_invalid_rows=true to go on without them."
    if not cfg.drop_long_sequences:
        remedies[TOO_LONG] = (
            "For the rows that are too long, raise data.max_length, or set data.drop_long_sequences=true "
            "to go on without them, or data.truncate=true to cut them."
        )
    return remedies


def find_faults(ledger: Ledger, cfg: DataConfig) -> list[str]:
    """Why a run must refuse this data, with the remedies. Empty if it may go on."""
    total = ledger.total
    faults = [remedy for reason, remedy in refused_reasons(cfg).items() if total.dropped[reason]]
    empty = [account.source.path for account in ledger.accounts if not len(account.rows)]
    if not total.kept:
        return faults or [f"No row of {ledger.setting} is left. Mend the rows, or name other data."]
    if empty and ledger.weights:
        faults.append(f"No row of {empty[0]} is left to fill its weight. Mend that source, or remove it.")
    if cfg.eval_share and not ledger.held_out:
        faults.append("There are too few rows to hold one out. Add rows, or set data.eval_share=0.")
    return faults
