"""The token store: one source's rows, written once and then memory-mapped.

A store is a folder of flat little-endian arrays and JSON:

    tokens.bin     int32, the kept samples back to back
    trained.bin    bool, one for each token
    samples.bin    int64, each sample's length
    rows.bin       int64, each kept row's number of samples
    weights.bin    float32, one for each token of the weighted samples
    weighted.bin   bool, one for each sample
    hashes.bin     uint64, the hash of each kept row's tokens
    places.bin     int64 [rows, 5]: file number, line, number among the rows read, truncated, chosen
    dropped.jsonl  [file number, line, reason, cause] for each dropped row
    summary.json   the tally, the columns and message keys not read, and the hash of each file above
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import DTypeLike, NDArray

from packtune.data.rows import TOO_LONG, Location, Row, Sample
from packtune.data.store.describe import hash_value
from packtune.errors import UserError

CONTENT = ("tokens.bin", "trained.bin", "samples.bin", "rows.bin")  # all that training depends on
WEIGHTS = ("weights.bin", "weighted.bin")  # and these, if any row has a weight
PARTS = (*CONTENT, *WEIGHTS, "hashes.bin", "places.bin", "dropped.jsonl")

Summary = dict[str, Any]


@dataclass
class Tally:
    """Counts of rows. All from `truncated` to `loss_tokens` are those of the kept rows."""

    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    truncated: int = 0
    quoted: int = 0
    reasoning: int = 0
    weighted: int = 0
    samples: int = 0
    tokens: int = 0
    loss_tokens: int = 0
    # Histograms of the kept and the over-long rows. A row's length is that of its longest sample.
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
        self.quoted += row.quoted
        self.reasoning += row.reasons
        self.weighted += any(map(_is_weighted, row.samples))
        self.samples += len(lengths)
        self.tokens += sum(lengths)
        self.loss_tokens += sum(int(np.count_nonzero(sample.trained[1:])) for sample in row.samples)

    def add(self, other: "Tally") -> None:
        for name, value in vars(other).items():
            vars(self)[name] += value

    def lengths(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Each length that occurs, in rising order, and how many rows have it."""
        table = np.array(sorted(self.rows_by_length.items()), dtype=np.int64).reshape(-1, 2)
        return table[:, 0], table[:, 1]

    def percentiles(self) -> dict[str, int]:
        lengths, rows = self.lengths()
        points = {"min": 0, "p50": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100} if len(rows) else {}
        reached = rows.cumsum() * 100
        return {name: int(lengths[reached.searchsorted(p * rows.sum())]) for name, p in points.items()}


class Block(NamedTuple):
    """A chunk of rows in the store's form. Its files and rows are numbered within the block."""

    files: list[str]
    tally: Tally
    arrays: dict[str, NDArray[Any]]
    dropped: list[tuple[int, int, str, str]]


def make_block(rows: list[Row]) -> Block:
    files: dict[str, int] = {}
    tally, kept, places, dropped = Tally(), [], [], []
    for number, row in enumerate(rows, 1):
        tally.count(row)
        place = files.setdefault(row.location.file, len(files)), row.location.line
        if row.dropped:
            dropped.append((*place, row.dropped, row.cause))
        else:
            kept.append(row)
            places.append((*place, number, row.truncated, row.chosen))
    arrays = _flatten(kept) | {"places.bin": np.array(places, dtype="<i8")} if kept else {}
    return Block(list(files), tally, arrays, dropped)


def write_store(folder: Path, blocks: Iterable[Block], files: Sequence[str], unread: set[str]) -> Summary:
    """Write rows from `files`, and give the summary. Files are stored by number, so the data may move."""
    tally, max_token_id = Tally(), 0
    file_numbers = {file: number for number, file in enumerate(files)}
    with ExitStack() as stack:
        out = {name: stack.enter_context((folder / name).open("wb")) for name in PARTS}
        for block in blocks:
            numbers = [file_numbers.setdefault(file, len(file_numbers)) for file in block.files]
            for file, *rest in block.dropped:
                out["dropped.jsonl"].write(json.dumps([numbers[file], *rest]).encode() + b"\n")
            if block.arrays:
                places = block.arrays["places.bin"]
                places[:, 0] = np.take(numbers, places[:, 0])
                places[:, 2] += tally.rows
                max_token_id = max(max_token_id, int(block.arrays["tokens.bin"].max()))
            for name, array in block.arrays.items():
                out[name].write(array.data)
            tally.add(block.tally)
    return {
        "tally": {k: list(v.items()) if isinstance(v, Counter) else v for k, v in vars(tally).items()},
        "max_token_id": max_token_id,
        "other_files": list(file_numbers)[len(files) :],  # named by a stage that makes rows of its own
        "unread": sorted(unread),
    }


def _flatten(rows: list[Row]) -> dict[str, NDArray[Any]]:
    for row in rows:
        if not row.samples or not all(0 < len(ids) == len(trained) for ids, trained in row.samples):
            raise UserError(
                f"{row.location}: the stages left this row without tokens, or with a mask of another length. "
                "List tokenize among the stages, and filter_empty_labels last."
            )
    samples = [sample for row in rows for sample in row.samples]
    lengths = np.array([len(sample.input_ids) for sample in samples], dtype="<i8")
    trained = np.concatenate([sample.trained for sample in samples]).astype(bool, copy=False)
    trained[lengths.cumsum() - lengths] = False
    weighted = np.array(list(map(_is_weighted, samples)))
    weights = [np.append(0, sample.trained[1:]) for sample in compress(samples, weighted)]
    return {
        "weights.bin": np.concatenate([np.zeros(0), *weights], dtype="<f4"),
        "weighted.bin": weighted,
        "tokens.bin": np.concatenate([sample.input_ids for sample in samples], dtype="<i4"),
        "trained.bin": trained,
        "samples.bin": lengths,
        "rows.bin": np.array([len(row.samples) for row in rows], dtype="<i8"),
        "hashes.bin": np.array([hash_row(ids for ids, _ in row.samples) for row in rows], dtype="<u8"),
    }


def _is_weighted(sample: Sample) -> bool:
    return sample.trained.dtype.kind == "f" and not np.isin(sample.trained, (0, 1)).all()


def hash_row(samples: Iterable[NDArray[Any]]) -> int:
    """The same for rows of the same token ids, in whichever kind of source."""
    digest = 0
    for ids in samples:
        digest = xxhash.xxh3_64_intdigest(np.asarray(ids, "<i4").tobytes(), digest)
    return digest


def map_array(file: Path, dtype: DTypeLike) -> NDArray[Any]:
    if file.stat().st_size < 1 << 20:  # each map holds a file open, and a blend may have many sources
        return np.frombuffer(file.read_bytes(), dtype)
    return np.asarray(np.memmap(file, dtype, mode="r"))  # a plain array is much quicker to slice


class TokenStore:
    """The kept rows of one source. Their samples are read-only views of the files."""

    checksum = ""  # The fingerprint covers every token.

    def __init__(self, files: Sequence[str], folder: Path, summary: Summary) -> None:
        self.folder, self.files = folder, [*files, *summary["other_files"]]
        counts = summary["tally"].items()  # JSON's keys cannot be numbers, so a Counter is a list of pairs.
        self.tally = Tally(**{k: Counter(dict(v)) if isinstance(v, list) else v for k, v in counts})  # type: ignore[arg-type]
        self.unread: Sequence[str] = summary["unread"]
        self.max_token_id: int = summary["max_token_id"]
        self._hashes, self._weights = summary["hashes"], map_array(folder / "weights.bin", "<f4")
        self._tokens = map_array(folder / "tokens.bin", "<i4")
        self._trained = map_array(folder / "trained.bin", "?")
        self._places = map_array(folder / "places.bin", "<i8").reshape(-1, 5)
        lengths = map_array(folder / "samples.bin", "<i8")
        self._first_token = np.cumulative_sum(lengths, include_initial=True)
        self._first_weight: NDArray[np.int64] | None = None
        if self.tally.weighted:
            weighted = map_array(folder / "weighted.bin", "?")
            self._first_weight = np.cumulative_sum(lengths * weighted, include_initial=True)
        self._first_sample = np.cumulative_sum(map_array(folder / "rows.bin", "<i8"), include_initial=True)
        self.row_tokens = np.diff(self._first_token[self._first_sample])
        self.longest_sample = int(lengths.max(initial=0))

    @property
    def fingerprint(self) -> str:
        return hash_value([self._hashes[name] for name in CONTENT + WEIGHTS * bool(self.tally.weighted)])

    def forget_weights(self) -> None:
        """Count every row once, as packtune 0.1 did, unless that would train what is not wanted."""
        if self._weights.min(initial=0) >= 0:
            self._first_weight, self.tally.weighted = None, 0

    def __len__(self) -> int:
        return self.tally.kept

    def __getitem__(self, row: int) -> Row:
        file, line, _, truncated, chosen = self._places[row].tolist()
        samples = []
        for sample in range(self._first_sample.item(row), self._first_sample.item(row + 1)):
            tokens = slice(self._first_token.item(sample), self._first_token.item(sample + 1))
            trained, at = self._trained[tokens], self._first_weight
            if at is not None and at[sample] < at[sample + 1]:
                trained = self._weights[at[sample] : at[sample + 1]]
            samples.append(Sample(self._tokens[tokens], trained))
        return Row(Location(self.files[file], line), None, tuple(samples), bool(truncated), chosen=chosen)

    @cached_property
    def row_hashes(self) -> NDArray[np.uint64]:
        return map_array(self.folder / "hashes.bin", "<u8")

    def number(self, row: int) -> int:
        """Which of the rows read this kept row is, from 1."""
        return int(self._places[row, 2])

    def dropped_rows(self) -> Iterator[Row]:
        with (self.folder / "dropped.jsonl").open() as records:
            for file, line, reason, cause in map(json.loads, records):
                yield Row(Location(self.files[file], line), dropped=reason, cause=cause)
