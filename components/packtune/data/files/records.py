"""Cut a JSON or plain-text file into records, each with its line."""

import gzip
import io
import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from packtune.data.files.limits import check_expansion
from packtune.data.shapes.values import MAX_CHARACTERS, TOO_DEEP, TOO_LARGE, json_fault
from packtune.errors import UserError

# A line number, and what starts there: JSON text, columns, or the fault of that one row.
Records = Iterator[tuple[int, str | dict[str, Any] | UserError]]

_BLOCK = 1 << 16
# An array, or an object whose first line ends in an opening bracket, or in a comma before an indent or a key.
_SPANS_LINES = re.compile(r'\s*(\[|\{(.*[\[{])?\s*\n|\{.*,\s*\n[ \t"])')
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")


def open_text(file: Path) -> TextIO:
    """The text of a file, compressed or not. Bytes that are not UTF-8 spoil only the row that holds them."""
    if file.suffix.lower() in (".zst", ".zstd"):
        import pyarrow

        stream = pyarrow.input_stream(file, compression="zstd")
    else:
        stream = gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb")  # noqa: SIM115
    return io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")


def read_head(file: Path) -> str:
    """The start of a file, to tell its layout by. Every reader begins here, so the size is checked here."""
    with open_text(file) as stream:
        head = stream.read(_BLOCK)
        if file.suffix.lower() in (".gz", ".zst", ".zstd"):
            check_expansion(file, map(len, iter(partial(stream.buffer.read, 1 << 20), b"")))
    if "\0" in head[:16] or head.startswith(("\udcff\udcfe", "\udcfe\udcff")):
        raise UserError(f"{file} is not UTF-8 text: it is UTF-16, or binary. Save it as UTF-8.")
    return head


def read_lines(file: Path) -> Iterator[str]:
    """A file's lines. One that is over the limit comes cut short, and still over it."""
    with open_text(file) as stream:
        for line in iter(partial(stream.readline, MAX_CHARACTERS + 1), ""):
            yield line
            while line and line[-1] != "\n":
                line = stream.readline(_BLOCK)


def json_records(file: Path) -> Records:
    """JSON Lines, arrays, or indented objects one after another, whatever the file's name says."""
    if _SPANS_LINES.match(read_head(file)):
        with open_text(file) as stream:
            yield from _json_values(stream, file)
        return
    for number, line in enumerate(read_lines(file), 1):
        if len(line) > MAX_CHARACTERS:
            yield number, UserError(TOO_LARGE)
        elif text := line.strip().lstrip("\ufeff").removesuffix(","):
            yield number, text


def _json_values(stream: TextIO, file: Path) -> Records:
    """Values that may span lines. After a broken one the next cannot be found, so that ends the file."""
    find_end = json.JSONDecoder(parse_int=len, strict=False).raw_decode
    buffer, start, line, in_array = "", 0, 1, False
    while True:
        end = _BETWEEN_ROWS.match(buffer, start).end()  # type: ignore[union-attr]
        line, start = line + buffer.count("\n", start, end), end
        if buffer.startswith("]" if in_array else "[", start):
            in_array, start = not in_array, start + 1
            continue
        try:
            end = find_end(buffer, start)[1]
        except RecursionError:
            raise UserError(f"{file}:{line}: {TOO_DEEP}.") from None
        except json.JSONDecodeError as error:
            cut_short = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16
            if cut_short and len(buffer) - start > MAX_CHARACTERS:
                raise UserError(f"{file}:{line}: {TOO_LARGE}.") from None
            if cut_short and (more := stream.read(max(_BLOCK, len(buffer) - start))):
                buffer, start = buffer[start:] + more, 0
                continue
            if start == len(buffer) and not in_array:
                return
            line += buffer.count("\n", start, error.pos)
            fault = "it ends too soon" if error.pos == len(buffer) else json_fault(error)
            raise UserError(f"{file}:{line}: the file is not valid JSON: {fault}. Mend it there.") from None
        yield line, buffer[start:end]
        line, start = line + buffer.count("\n", start, end), end


def text_records(file: Path, split: str) -> Records:
    """Lines, paragraphs or the whole file. One over the size limit goes on as another document."""
    read_head(file)
    number, start, document = 1, 1, io.StringIO()
    with open_text(file) as stream:
        for line in chain(iter(partial(stream.readline, MAX_CHARACTERS), ""), [""]):
            gap = split != "file" and line.isspace()
            if not line or gap or split == "line" or document.tell() + len(line) > MAX_CHARACTERS:
                if (text := document.getvalue()).strip():
                    yield start, {"text": text if split == "file" else text.removesuffix("\n")}
                start, document = number + gap, io.StringIO()
            document.write("" if gap else line)
            number += line.endswith("\n")
