"""The ledger: what became of every row of every source, and whether a run may go on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from packtune.config.data import DataConfig, Source
from packtune.data.rows import INVALID, TOO_LONG, Row
from packtune.data.store.blend import count_draws
from packtune.data.store.documents import DocumentRows
from packtune.data.store.held_out import Hashes, Parts
from packtune.data.store.token_store import Tally, TokenStore
from packtune.errors import printable

BAR_WIDTH = 40
NAMES_LISTED = 12


@dataclass
class Account:
    """One source's part of the ledger."""

    source: Source
    rows: TokenStore | DocumentRows
    parts: Parts

    @property
    def trained(self) -> int:
        return len(self.parts.train)


@dataclass
class Ledger:
    setting: str  # "data.train" or "data.eval"
    accounts: list[Account]
    also_trained: int = 0  # of the rows to evaluate on, how many equal a training row

    @cached_property
    def total(self) -> Tally:
        total = Tally()
        for account in self.accounts:
            total.add(account.rows.tally)
        return total

    @property
    def held_out(self) -> int:
        return sum(len(account.parts.held) for account in self.accounts)

    @property
    def test(self) -> int:
        """The third part of `data.split`, which a run never reads."""
        return self.total.kept - self.held_out - sum(account.trained for account in self.accounts)

    @property
    def weights(self) -> list[float]:
        """One for each source, or none."""
        return [account.source.weight for account in self.accounts if account.source.weight]

    def hashes(self, part: str) -> Iterator[Hashes]:
        """The hashes of the "train" or "held" rows of each source that has hashes."""
        for account in self.accounts:
            rows = getattr(account.parts, part)
            if len(rows) and (hashes := account.rows.row_hashes) is not None:
                yield hashes[rows.start : rows.stop] if isinstance(rows, range) else hashes[rows]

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


def find_faults(ledger: Ledger, cfg: DataConfig, vocab_size: int | None) -> list[str]:
    """Why a run must refuse this data, with the remedies. Empty if it may go on."""
    total = ledger.total
    faults = [remedy for reason, remedy in refused_reasons(cfg).items() if total.dropped[reason]]
    empty = [account.source.path for account in ledger.accounts if not account.trained]
    if not total.kept:
        return faults or [f"No row of {ledger.setting} is left. Mend the rows, or name other data."]
    if vocab_size and (largest := max(a.rows.max_token_id for a in ledger.accounts)) >= vocab_size:
        faults.append(
            f"The model knows {vocab_size} tokens, but the data holds token id {largest}. "
            "Set tokenizer.path to the model's own tokenizer, and make any ready input_ids with it."
        )
    if empty and ledger.weights:
        faults.append(f"No row of {empty[0]} is left to fill its weight. Mend that source, or remove it.")
    if cfg.split and (len(empty) == len(ledger.accounts) or (cfg.split[1] and not ledger.held_out)):
        faults.append("There are too few rows that differ to divide by data.split. Add rows, or change it.")
    if cfg.eval_share and not ledger.held_out:
        faults.append("There are too few rows that differ for data.eval_share. Add rows, or set it to 0.")
    return faults


def format_ledger(ledger: Ledger, listed: int | None = 3, bins: int = 6) -> str:
    """The counts, the first `listed` dropped rows for each reason (None: all) and the histogram."""
    total = ledger.total
    notes = {"truncated": total.truncated, "with a weight on their loss": total.weighted}
    notes |= {"held out for evaluation": ledger.held_out, "left out for testing": ledger.test}
    rows = f"{total.rows:,} rows read, {total.kept:,} kept, {total.dropped.total():,} dropped"
    lines = [f"{ledger.setting}: {rows}"]
    if total.kept:
        kept = f"  kept: {total.samples:,} samples, {total.tokens:,} tokens, {total.loss_tokens:,} trained"
        lines.append(kept + "".join(f"; {count:,} {note}" for note, count in notes.items() if count))
    if leaked := ledger.also_trained:
        lines.append(f"  rows that are evaluated and also trained on, token for token: {leaked:,}")
    if total.quoted:
        lines.append(f"  rows that quote a turn marker or stop token, which stays text: {total.quoted:,}")
    for account in ledger.accounts:
        path, files = account.source.path, [Path(file).name for file in account.rows.files]
        if files != [Path(path).name]:  # a folder or glob may take in more than was meant
            lines.append(f"  files of {path}: {_some(files)}")
        if unread := account.rows.unread:
            lines.append(f"  columns and message keys of {path} that are not read: {_some(unread)}")
    for reason, count in total.dropped.items():
        lines.append(f"  dropped as {reason}: {count:,}")
        lines += [f"    {format_dropped(row)}" for row in islice(ledger.dropped_rows(reason), listed)]
        if listed is not None and count > listed:
            lines.append(f"    and {count - listed:,} more, which `packtune inspect` lists")
    if len(ledger.accounts) > 1 and total.kept:
        lines += _format_sources(ledger)
    if total.rows_by_length:
        lines += _format_lengths(total, bins)
    return printable("\n".join(lines))


def format_dropped(row: Row) -> str:
    return printable(f"{row.location}: {row.cause or row.dropped}")


def _some(names: Sequence[str]) -> str:
    more = len(names) - NAMES_LISTED
    return ", ".join(names[:NAMES_LISTED]) + (f" and {more:,} more" if more > 0 else "")


def _format_sources(ledger: Ledger) -> list[str]:
    sizes = [account.trained for account in ledger.accounts]
    draws = count_draws(ledger.weights, sum(sizes)) if ledger.weights else sizes
    tallies = [account.rows.tally for account in ledger.accounts]
    tokens = [drawn * tally.tokens / max(tally.kept, 1) for drawn, tally in zip(draws, tallies, strict=True)]
    lines = ["  in an epoch:"]
    for account, size, drawn, drawn_tokens in zip(ledger.accounts, sizes, draws, tokens, strict=True):
        line = f"    {account.source.path}: {drawn / (sum(draws) or 1):.1%} of rows, "
        line += f"{drawn_tokens / (sum(tokens) or 1):.1%} of tokens, {drawn:,} draws from {size:,} rows"
        if drawn > size > 0:
            line += f", each repeated {drawn / size:.2f} times"
        elif drawn < size:
            line += f", {size - drawn:,} left over for later epochs"
        lines.append(line)
    return lines


def _format_lengths(tally: Tally, bins: int) -> list[str]:
    lengths, rows = tally.lengths()
    # Lengths have long tails, so each bin is wider than the last by the same factor.
    edges = np.unique(np.geomspace(max(lengths[0], 1), lengths[-1] + 1, bins + 1).round().astype(int))
    counts, _ = np.histogram(lengths, edges, weights=rows)
    lines = ["  tokens in a row: " + ", ".join(f"{name} {n:,}" for name, n in tally.percentiles().items())]
    for low, high, count in zip(edges, edges[1:] - 1, counts, strict=False):
        bar = "#" * int(np.ceil(BAR_WIDTH * count / counts.max()))
        lines.append(f"  {low:>9,} to {high:<9,} {bar:<{BAR_WIDTH}} {count:,}")
    return lines
