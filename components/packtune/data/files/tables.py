"""Read the rows of CSV, TSV, Parquet and Arrow files."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import Any

from packtune.data.files.limits import check_expansion, parquet_sizes, repeated_bytes
from packtune.data.files.records import Records, read_head, read_lines
from packtune.data.shapes.columns import ColumnMap, name_columns, shape_of, shape_of_columns, unknown_shape
from packtune.data.shapes.messages import decode_messages
from packtune.data.shapes.values import MAX_CHARACTERS, TOO_LARGE, parse_json
from packtune.errors import UserError

_BATCH = 256  # rows
# Fields that may be text or messages. Where every cell is text, JSON that spells messages is taken for them.
_TEXT_OR_MESSAGES = ("prompt", "input", "completion", "chosen", "rejected")
_HEADER_WITHIN = 20  # rows
_ONE_COLUMN = "\x1f"  # a delimiter that text does not hold, so that a lone column keeps its commas
_QUOTING = (
    'put quotes around a cell that holds a delimiter, a line break or a quote, and write that quote as ""'
)


def csv_records(file: Path, mapping: ColumnMap) -> Records:
    """Rows of text cells, under the header that `_find_header` finds."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    if not (head := read_head(file)).strip():
        return
    above, header, delimiter = _find_header(head, mapping, file)
    named = name_columns(tuple(header), mapping)
    used = [column for _, column in named]
    nested = [column for name, column in named if name in _TEXT_OR_MESSAGES]
    if repeated := [column for column in used if header.count(column) > 1]:
        raise UserError(f"{file}:{above}: two columns are named {repeated[0]!r}. Rename one.")
    width = max(place for place, column in enumerate(header, 1) if column.strip())
    needed = set(used if above else header)  # without a header, a short row shows a wrong delimiter
    spaced = len(header) > 1 and all(column.startswith(" ") for column in header[1:])
    lines = (line.lstrip("\ufeff") for line in islice(read_lines(file), above, None))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        line = above + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            fault = TOO_LARGE if "limit" in str(error) else f"a quote is out of place; {_QUOTING}"
            if above + reader.line_num > line:  # it has swallowed rows that could not be counted
                raise UserError(f"{file}:{line}: {fault}.") from None
            yield line, UserError(fault)
            continue
        if (above and cells == header) or not any(map(str.strip, cells)):
            continue
        if sum(map(len, cells)) + len(cells) > MAX_CHARACTERS:
            yield line, UserError(TOO_LARGE)
        elif len(cells) > len(header) or any(cells[width:]) or not needed.isdisjoint(header[len(cells) :]):
            yield line, UserError(f"the row has {len(cells)} cells under {width} columns; {_QUOTING}")
        else:
            record = dict(zip(header, cells, strict=False))
            yield line, record | {column: decode_messages(record[column]) for column in nested}


def _find_header(head: str, mapping: ColumnMap, file: Path) -> tuple[int, list[str], str]:
    """The lines above the data, the columns' names and the delimiter.

    The header is the row near the top that names the most known columns. Without one, columns are numbered.
    """
    headers, firsts = [], []
    for delimiter in "\t,;|":
        reader = csv.reader(io.StringIO(head), delimiter=delimiter)
        rows, width_above = [], 0
        for cells in islice(reader, _HEADER_WITHIN):
            row = reader.line_num, cells, delimiter if cells[1:] else _ONE_COLUMN
            names = dict(name_columns(tuple(cells), mapping))
            width = sum(bool(cell.strip()) for cell in cells)
            known = shape_of(names) or ("rejected" in names and len(names) > 1)
            if known and width > width_above:  # a row as wide may be data, which a title is not
                headers.append((-len(names), *row))
            rows += [row] if width else []
            width_above = width
        # The table starts at the first row of the commonest width.
        usual = mode([len(cells) for _, cells, _ in rows[::-1]] or [0])
        firsts += [row for row in rows if len(row[1]) == usual][:1]
    numbers = [column for _, column in mapping if column]
    numbered = bool(numbers) and all(map(str.isdecimal, numbers))
    if headers and not numbered:
        return min(headers)[1:]
    (line, first, delimiter), *rivals = [row for row in firsts if row[1][1:]] or firsts[:1] or [(1, [], "")]
    if not numbered:
        raise UserError(
            f"{file}: {unknown_shape(first)}. If that row is data, the table has no header: add a header row "
            "above its data, with an empty row after any title, or map the columns by number, as in "
            "`columns: {prompt: 1, completion: 2}`."
        )
    if rivals and delimiter != "\t":
        raise UserError(f"{file} could be cut at {delimiter!r} or at {rivals[0][2]!r}. Add a header row.")
    if list(filter(None, first)) == [str(number) for number in range(sum(map(bool, first)))]:
        return line, first, delimiter  # pandas names its columns 0, 1, 2
    if not all(1 <= int(number[:9]) <= len(first) for number in numbers):
        raise UserError(f"{file} has the columns 1 to {len(first)}, not {numbers}. Mend `columns`.")
    return line if shape_of_columns(first) else 0, [str(n) for n in range(1, len(first) + 1)], delimiter


def _batches(file: Path, kind: str) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if kind == "parquet":
        with pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table:
            yield from table.iter_batches(batch_size=_BATCH, use_threads=False)
        return
    with pa.memory_map(str(file)) as stream:
        stream.seek(8 if stream.read(6) == b"ARROW1" else 0)  # The file format is a stream within a frame.
        for batch in pa.ipc.open_stream(stream):
            yield from (batch.slice(start, _BATCH) for start in range(0, len(batch), _BATCH))


def arrow_records(file: Path, kind: str) -> Records:
    """The rows of a "parquet" or "arrow" file."""
    import pyarrow as pa

    def as_shown(field: Any) -> Any:
        """Python would add digits to a float32, and has no type for some times."""
        as_text = pa.types.is_float32(field.type) or pa.types.is_temporal(field.type)
        return field.with_type(pa.string()) if as_text else field

    number = 0
    try:
        sizes = (batch.nbytes + sum(map(repeated_bytes, batch.columns)) for batch in _batches(file, kind))
        check_expansion(file, parquet_sizes(file) if kind == "parquet" else sizes)
        for batch in _batches(file, kind):
            schema = pa.schema(map(as_shown, batch.schema))
            if len(set(schema.names)) < len(schema):
                raise UserError(f"{file}: two of the columns {schema.names} have one name. Rename one.")
            nested = [(f.name, f.type) for f in schema if re.search("struct<|arrow.json", str(f.type))]
            for row in batch.cast(schema).to_pylist(maps_as_pydicts="lossy"):
                yield (number := number + 1), row | {name: as_saved(row[name], of) for name, of in nested}
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise OSError(str(error)) from None


def as_saved(value: Any, kind: Any = None) -> Any:
    """Arrow gives each object the others' keys, as nulls, and datasets stores mixed types as JSON text."""
    if isinstance(value, dict):
        types = {field.name: field.type for field in getattr(kind, "fields", ())}
        return {key: as_saved(item, types.get(key)) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [as_saved(item, getattr(kind, "value_type", None)) for item in value]
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        with suppress(UserError):
            return parse_json(value, "a value")
    return value
