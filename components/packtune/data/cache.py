"""Find a source's token store under the hash of its description, or build it once."""

import errno
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm import tqdm

from packtune.data.config import Source
from packtune.data.describe import hash_data_package, hash_file, hash_value
from packtune.data.read import find_files, read_rows
from packtune.data.rows import Row, Stage
from packtune.data.stages import chunk_rows, run_stages
from packtune.data.store import FORMAT, TokenStore, open_store, stamp, write_store
from packtune.errors import UserError
from packtune.shipped import ROOT

ENTRY = re.compile(r"packtune-[0-9a-f]{32}")


def data_files(source: Source) -> list[Path]:
    """The files of a source. A `data.cache_dir` may lie among them, and is not data."""
    return [file for file in find_files(source.path) if not ENTRY.search(str(file))]


def cached_store(
    source: Source, stages: Sequence[Stage], described: list[dict[str, Any]], cache_dir: str | None
) -> TokenStore:
    """The rows of `source` after `stages`, which `described` describes. Of many callers, one builds them."""
    files = data_files(source)
    names = [str(file) for file in files]
    stamps = list(map(stamp, files))
    description = {
        "format": FORMAT,
        "code": hash_data_package(),
        "files": [[file.name, _hash_data(file)] for file in files],
        "options": {key: value for key, value in vars(source).items() if key not in ("path", "weight")},
        "stages": described,
    }
    name = f"packtune-{hash_value(description)}"
    searched, writable = _cache_folders(source, files, cache_dir)
    for folder in searched:
        if (store := open_store(folder / name, names)) is not None:
            return store

    lock = _lock_first(writable, name)
    entry = Path(lock.lock_file).with_name(name)
    draft = entry.with_suffix(".draft")
    try:
        if (store := open_store(entry, names)) is not None:  # built by whoever held the lock before
            return store
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        (draft / "description.json").write_text(json.dumps(description, indent=2))
        unread: set[str] = set()
        chunks = chunk_rows(row for file in files for row in read_rows(file, source, unread))
        summary = write_store(draft, run_stages(_with_progress(chunks, files), stages), names, unread)
        if list(map(stamp, files)) != stamps:
            raise UserError(f"{source.path} changed while it was read. Start again when it is complete.")
        shutil.rmtree(entry, ignore_errors=True)
        return TokenStore(draft.rename(entry), names, summary)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise _cannot_write(entry.parent, error) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        lock.release()


def _hash_data(file: Path) -> str:
    try:
        return hash_file(file)
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}. Check its permissions.") from error


def _cache_folders(source: Source, files: list[Path], cache_dir: str | None) -> tuple[list[Path], list[Path]]:
    """The folders to search, and those to try for writing, best first."""
    home = Path(os.path.commonpath([file.absolute().parent for file in files]))
    beside = home / "index-cache"
    personal = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "packtune" / "index-cache"
    if cache_dir:
        chosen = Path(cache_dir).expanduser().absolute()
        return [chosen, beside, personal], [chosen]
    # Root could write into a folder that is marked read-only, but should not.
    read_only = not home.stat().st_mode & 0o222
    if read_only or source.path.startswith("hf://") or home.resolve().is_relative_to(ROOT / "configs"):
        return [beside, personal], [personal]
    return [beside, personal], [beside, personal]


def _lock_first(folders: list[Path], name: str) -> FileLock:
    """Lock the entry in the first of `folders` that can be written. A killed process frees its lock."""
    lock = FileLock(folders[0] / f"{name}.lock")
    try:
        folders[0].mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=5)
        except Timeout:
            print(f"Waiting for another process to prepare the data in {folders[0]}.", file=sys.stderr)
            lock.acquire()
    except OSError as error:
        if len(folders) == 1:
            raise _cannot_write(folders[0], error) from error
        return _lock_first(folders[1:], name)
    return lock


def _cannot_write(folder: Path, error: OSError) -> UserError:
    return UserError(
        f"Cannot write the cache in {folder}: {error.strerror}. Set data.cache_dir to another folder."
    )


def _with_progress(chunks: Iterator[list[Row]], files: list[Path]) -> Iterator[list[Row]]:
    # Only JSONL tells its number of rows without being parsed.
    total = sum(map(_count_lines, files)) if all(file.suffix == ".jsonl" for file in files) else None
    with tqdm(desc="Tokenizing", total=total, unit=" rows", delay=0.5, mininterval=0.5) as bar:
        for chunk in chunks:
            bar.update(len(chunk))
            yield chunk


def _count_lines(file: Path) -> int:
    with file.open("rb") as stream:
        return sum(block.count(b"\n") for block in iter(partial(stream.read, 1 << 20), b""))
