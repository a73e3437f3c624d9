"""Find a folder under the hash of its description, or build it once."""

import errno
import json
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from packtune.atomic import flush_to_disk
from packtune.data.store.describe import ALWAYS_HASHED, hash_data_package, hash_file, hash_value
from packtune.data.store.token_store import Summary
from packtune.errors import UserError, printable
from packtune.shipped import ROOT, personal_cache

Entry = tuple[Path, Summary]


class Cache:
    """The cache entries of one source, whose `path` matched `files`."""

    def __init__(self, path: str, files: Sequence[Path], cache_dir: str | None) -> None:
        self.path, self.files, self.stamps = path, files, list(map(stamp, files))
        # Mock data has no files, and is cached where the shipped data is.
        home = Path(os.path.commonpath([file.absolute().parent for file in files] or [ROOT / "configs"]))
        chosen = [Path(cache_dir).expanduser().absolute()] if cache_dir else []
        self.searched = [*chosen, home / "index-cache", personal_cache()]  # best first
        # Root could write into a folder that is marked read-only, but should not.
        own = home.stat().st_mode & 0o222 and not home.resolve().is_relative_to(ROOT / "configs")
        self.writable = chosen or self.searched[0 if own and not path.startswith("hf://") else 1 :]

    def checksum(self, files: Sequence[Path]) -> str:
        """The hash of `files`, kept under their stamps so that only the first start reads them."""
        stamps = {"stamps": [[str(file.resolve()), stamp(file)] for file in files]}
        return str(self.get(stamps, lambda _: {"hash": hash_value(list(map(hash_file, files)))})[1]["hash"])

    def find(self, description: dict[str, Any]) -> Entry | None:
        name = _name(description)
        return next(filter(None, (_open(folder / name) for folder in self.searched)), None)

    def get(self, description: dict[str, Any], write: Callable[[Path], Summary]) -> Entry:
        """The entry that `write` makes in an empty folder. Of many callers, one builds it."""
        if found := self.find(description):
            return found
        lock = _lock_first(self.writable, _name(description))
        entry = Path(lock.lock_file).with_suffix("")
        draft = entry.with_suffix(".draft")
        try:
            if found := _open(entry):  # built by whoever held the lock before
                return found
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            summary = _write_summary(draft, write(draft))
            (draft / "description.json").write_text(json.dumps(description, indent=2))
            if list(map(stamp, self.files)) != self.stamps:
                raise UserError(f"{self.path} changed while it was read. Start again when it is complete.")
            shutil.rmtree(entry, ignore_errors=True)
            return draft.rename(entry), summary
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise _cannot_write(entry.parent, error) from error
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            lock.release()


def stamp(file: Path) -> list[int]:
    """The size and times of a file, which change whenever it is written to."""
    status = file.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _name(description: dict[str, Any]) -> str:
    return f"packtune-{hash_value([hash_data_package(), description])}"


def _write_summary(folder: Path, summary: Summary) -> Summary:
    """Write summary.json, with each part's hash. A large part is hashed again only if its `stamp` changes."""
    parts = sorted(folder.iterdir())
    summary["stamps"] = {part.name: stamp(part) for part in parts if part.stat().st_size > ALWAYS_HASHED}
    for name in summary["stamps"]:  # Or a power cut could leave a good stamp on lost content.
        flush_to_disk(folder / name)
    summary["hashes"] = {part.name: hash_file(part) for part in parts}
    saved = {"hash": hash_value(json.dumps(summary)), "summary": summary}
    (folder / "summary.json").write_text(json.dumps(saved))
    return summary


def _open(folder: Path) -> Entry | None:
    """The entry in `folder`, or None if it is missing or damaged."""
    try:
        saved = json.loads((folder / "summary.json").read_bytes())
        summary = saved["summary"]
        if saved["hash"] != hash_value(json.dumps(summary)):
            return None
        touched = [name for name in summary["hashes"] if stamp(folder / name) != summary["stamps"].get(name)]
        if any(hash_file(folder / name) != summary["hashes"][name] for name in touched):
            return None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return folder, summary


def _lock_first(folders: list[Path], name: str) -> FileLock:
    """Lock the entry in the first of `folders` that can be written. A killed process frees its lock."""
    folder, *others = folders
    lock = FileLock(folder / f"{name}.lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=5)
    except Timeout:
        print(printable(f"Waiting for another process to prepare the data in {folder}."), file=sys.stderr)
        lock.acquire()
    except OSError as error:
        if not others:
            raise _cannot_write(folder, error) from error
        return _lock_first(others, name)
    return lock


def _cannot_write(folder: Path, error: OSError) -> UserError:
    return UserError(f"Cannot write the cache in {folder}: {error.strerror}. Set data.cache_dir elsewhere.")
