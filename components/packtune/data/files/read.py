"""Stream a file's rows."""

import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path

from packtune.config.data import Source
from packtune.data.files.find import READABLE, file_kind
from packtune.data.files.records import Records, json_records, text_records
from packtune.data.files.tables import arrow_records, csv_records
from packtune.data.rows import INVALID, UNWANTED, Location, Row
from packtune.data.shapes.columns import ColumnMap, column_map, name_columns
from packtune.data.shapes.formats import to_content, to_preference
from packtune.data.shapes.marks import Marks, UnwantedRow, as_flag, with_metadata
from packtune.data.shapes.values import as_object
from packtune.errors import UserError

_CLASSES_WITHIN = 100_000  # rows


def read_rows(file: Path, source: Source, unread: set[str] | None = None) -> Iterator[Row]:
    """Stream a file's rows. A bad row comes out dropped; a fault of the whole file raises UserError.

    At the end, the columns that are neither known nor mapped are added to `unread`.
    """
    seen: set[str] = set()
    yield from parse_records(read_records(file, source), file, source, seen)
    left = unread_columns(file, source, seen)
    if unread is not None:
        unread.update(left)


def read_records(file: Path, source: Source) -> Records:
    """Cut a file into records. One process does this for all the workers, so it parses little."""
    try:
        match kind := file_kind(file):
            case "json":
                yield from json_records(file)
            case "csv":
                yield from csv_records(file, column_map(source))
            case "parquet" | "arrow":
                yield from arrow_records(file, kind)
            case "text":
                yield from text_records(file, source.split_text)
            case _:
                raise UserError(f"{file}: {READABLE}. Save it as one of those, or leave it out with a glob.")
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{file} cannot be read: {error}. Is it whole, and what its name says?") from None


def parse_records(
    records: Records, file: Path, source: Source, seen: set[str], pairs: bool = False
) -> Iterator[Row]:
    """A row for each record. Workers each parse a part of a file, and only their `seen` names are merged."""
    name, mapping = str(file), column_map(source)
    is_class = partial(_holds_classes, file, file.stat().st_mtime_ns, mapping)
    marks = Marks(source.marks, mapping, seen, is_class)
    for line, record in records:
        location = Location(name, line)
        try:
            if isinstance(record, UserError):
                raise record
            record = as_object(record, "the row")
            content = to_preference(record, source, marks) if pairs else to_content(record, source, marks)
            row = Row(location, content, columns=record, weight=marks.row_weight(record))
        except UserError as error:
            row = Row(location).drop(UNWANTED if type(error) is UnwantedRow else INVALID, str(error))
        yield row


@lru_cache(maxsize=16)
def _holds_classes(file: Path, modified: int, mapping: ColumnMap, column: str) -> bool:
    """Whether a label's 0 or "no" is a class, as in 0, 1, 2 or yes, no, maybe. `modified` keys the cache."""
    labels: Counter[str] = Counter()
    with suppress(UserError):  # reported when the rows are read
        records = read_records(file, Source(str(file), columns=dict(mapping)))
        for _, record in islice(records, _CLASSES_WITHIN):
            with suppress(UserError):
                label = with_metadata(as_object(record, "the row")).get(column)
                labels[str(label).strip().lower().removesuffix(".0")] += 1
    for missing in ("none", "", "-1", "null", "nan", "n/a", "na"):
        del labels[missing]
    if all(map(str.isdigit, labels)):
        return bool(labels.keys() - {"0", "1"})
    # A rare third word is more likely a slip than a class.
    has_third = any(as_flag(label) is None and 20 * n >= labels.total() for label, n in labels.items())
    return has_third and {label for label in labels if as_flag(label) is False} == {"no"}


def unread_columns(file: Path, source: Source, seen: set[str], pairs: bool = False) -> set[str]:
    """Of the names `seen` in the whole of a file, those that are neither known nor mapped."""
    mapping = column_map(source)
    named = name_columns(tuple(seen), mapping)
    # A mapped column may be absent from some rows. Absent from all, it is mistyped.
    missing = [column for name, column in mapping if column and name not in dict(named)]
    if missing and seen:
        raise UserError(f"{file} has no column {missing[0]!r}, only {sorted(seen)}. Mend `columns`.")
    return seen - {"", *(column for name, column in named if pairs or name not in ("chosen", "rejected"))}
