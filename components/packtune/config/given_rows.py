"""Rows that a program gives as a list of dicts or a `datasets.Dataset`, saved as a file like any other."""

import filecmp
import json
import tempfile
from collections.abc import Iterable
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

from packtune.errors import UserError
from packtune.shipped import personal_cache


def save_rows(rows: Iterable[Any], cache_dir: str | None, setting: str) -> str:
    """The path of a JSON Lines file that is named for its content. Line n is row n, from 1."""
    columns = getattr(rows, "column_names", None)
    if isinstance(columns, dict):
        raise UserError(f"{setting} holds the splits {list(columns)}. Give it one, as in dataset['train'].")
    folder = Path(cache_dir or personal_cache()).expanduser().absolute() / "packtune-rows"
    digest, number = xxhash.xxh3_64(), 0
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            with (draft := Path(scratch) / "draft").open("wb") as out:
                for number, row in enumerate(rows, 1):  # noqa: B007
                    plain = row if columns is None else {key: _without_nulls(row[key]) for key in row}
                    digest.update(line := json.dumps(plain, default=_as_json).encode() + b"\n")
                    out.write(line)
            file = folder / f"rows-{digest.hexdigest()}.jsonl"
            with FileLock(folder / "lock"):  # Another rank may be reading it, so a whole copy stays.
                if not (file.is_file() and filecmp.cmp(draft, file, shallow=False)):
                    draft.replace(file)
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"Row {number} of {setting} is not plain data: {error}. Mend it.") from None
    except OSError as error:
        raise UserError(f"Cannot save the rows of {setting}: {error}. Set another data.cache_dir.") from None
    return str(file)


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the others' keys, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _as_json(value: Any) -> Any:
    """Arrays become lists. Anything else, such as an image, is refused only where it is read as text."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "keys"):
        return dict(value)
    return str(value) if isinstance(value, date | Decimal) else {"python_type": type(value).__name__}
