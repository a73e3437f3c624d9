"""Stages that hold samples to a length and drop those with nothing to learn."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from packtune.data.rows import EQUAL_ANSWERS, INVALID, NOTHING_TO_LEARN, TOO_LONG, Row, Sample, Text


def limit_length(rows: list[Row], max_length: int | None, truncate: bool = False) -> list[Row]:
    """Split plain text at `max_length` tokens. Drop any other longer row, or cut it if `truncate`."""
    limited = []
    for row in rows:
        longest = max((len(sample.input_ids) for sample in row.samples), default=0)
        if max_length is None or longest <= max_length:
            limited.append(row)
        elif isinstance(row.content, Text):
            limited += _pieces(row, max_length)
        elif truncate:
            cut = tuple(Sample(ids[:max_length], trained[:max_length]) for ids, trained in row.samples)
            limited.append(replace(row, samples=cut, truncated=True))
        else:
            limited.append(row.drop(TOO_LONG, f"{longest:,} tokens, over the limit of {max_length:,}"))
    return limited


def split_ready_ids(rows: list[Row], max_length: int | None) -> list[Row]:
    """Take ready `input_ids` for documents, and split them as plain text is split."""
    split: list[Row] = []
    for row in rows:
        length = len(row.content.input_ids) if isinstance(row.content, Sample) else 0
        split += _pieces(row, max_length) if max_length and length > max_length else [row]
    return split


def _pieces(row: Row, max_length: int) -> Iterator[Row]:
    """Pieces that overlap by one token, so that every target is still trained exactly once."""
    for ids, trained in row.samples:
        for start in range(0, len(ids) - 1, max_length - 1):
            piece = Sample(ids[start : start + max_length], trained[start : start + max_length].copy())
            piece.trained[0] = False
            yield replace(row, samples=(piece,))


def filter_empty_labels(rows: list[Row]) -> list[Row]:
    """Remove the samples that have no target, and drop the rows that are left without a sample."""
    filtered = []
    for row in rows:
        # Nothing predicts a sample's first token, so that one never counts.
        useful = tuple(sample for sample in row.samples if np.count_nonzero(sample.trained[1:]))
        if row.dropped or 0 < len(useful) == len(row.samples):
            filtered.append(row)
        elif useful:
            filtered.append(replace(row, samples=useful))
        else:
            cause = "truncation left no token to train" if row.truncated else "no token to train"
            filtered.append(row.drop(NOTHING_TO_LEARN, cause))
    return filtered


def filter_pairs(rows: list[Row]) -> list[Row]:
    """Drop a preference row whole if one of its answers has no target, or if the two are the same."""
    return [row if row.dropped else _filter_pair(row) for row in rows]


def _filter_pair(row: Row) -> Row:
    chosen, rejected = (tuple(sample for sample in side if sample.trained.any()) for side in row.answers)
    after = " after truncation" * row.truncated
    if not (chosen and rejected):
        return row.drop(NOTHING_TO_LEARN, f"the {'rejected' if chosen else 'chosen'} answer is empty{after}")
    if [ids.tobytes() for ids, _ in chosen] == [ids.tobytes() for ids, _ in rejected]:
        return row.drop(EQUAL_ANSWERS, f"the two answers are the same{after}")
    weights = np.concatenate([trained[trained != 0] for _, trained in chosen + rejected])
    if (weights != weights[0]).any():
        return row.drop(INVALID, "its answers differ in weight, but a pair has one loss; weight the row")
    return replace(row, samples=chosen + rejected, chosen=len(chosen))
