"""Find the files that a source's path stands for."""

import glob
import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from packtune.errors import UserError
from packtune.hub import download

_KINDS = {"jsonl": "json", "json": "json", "ndjson": "json", "parquet": "parquet", "arrow": "arrow"}
_KINDS |= {"csv": "csv", "tsv": "csv", "txt": "text", "md": "text"}
READABLE = f"packtune reads .{', .'.join(_KINDS)}, the text formats also as .gz or .zst"
READABLE += ", and Megatron's .bin with its .idx"
# Data that cannot be read is an error in a folder too, so that it is not skipped silently.
_OTHER_DATA = re.compile(r".*\.(feather|xlsx?|ods|zip|tar|tgz|gz|zstd?|bz2|xz|lz4|7z)", re.I)
MEGATRON = (".bin", ".idx")
_NOT_DATA = re.compile(
    r"(\.|~\$).*|index-cache|__macosx|licen[cs]es|(dataset_infos?|dataset_dict)\.json"
    r"|packtune-([0-9a-f]{32}.*|rows)|[0-9a-f]{32}-.*description\.txt"  # our cache, and Megatron's
    r"|(readme([-_.].*)?|licen[cs]e([-.].*)?|copying|notice|changelog)\.(txt|md)",
    re.I,
)


def find_files(path: str) -> list[Path]:
    """The sorted data files that a path, glob, folder or `hf://datasets/OWNER/NAME/...` stands for."""
    local = _download(path) if path.startswith("hf://") else Path(path).expanduser()
    if local.is_file():
        return [local]
    # A whole pair comes before a folder, since Megatron keeps its cache in one that is named as the prefix.
    pair = [file for suffix in MEGATRON if (file := Path(f"{local}{suffix}")).is_file()]
    if len(pair) > (1 if local.is_dir() else 0) and not path.endswith("/"):
        return pair
    # What exists is taken as it is, brackets and all. The rest is a pattern, of names or of prefixes.
    root = next(folder for folder in (local, *local.parents) if folder.exists())
    pattern, find = str(local.relative_to(root)), partial(glob.glob, root_dir=root, recursive=True)
    if "**" in pattern:  # glob would follow looping links for ever, so look for them first
        for top in find(pattern.partition("**")[0] or "."):
            list(_walk(root / top, set()))
    matches = find(pattern) or find(f"{pattern}.idx")
    if not matches or not path:
        hint = "" if path.startswith("hf://") else " (A dataset on the hub is hf://datasets/OWNER/NAME.)"
        raise UserError(f"No such file or folder: {path}. Check the path.{hint}")
    wanted = [root / match for match in matches if not any(map(_NOT_DATA.fullmatch, Path(match).parts))]
    files = _data_files(path, sorted(wanted))
    if root == local:
        _refuse_mixed_splits(path, root, files)
    return files


def _data_files(path: str, matches: list[Path]) -> list[Path]:
    walked: set[Path] = set()
    found = [file for match in matches for file in _walk(match, walked) if _is_data(file)]
    # Patterns and linked folders can reach one file twice.
    files = sorted({(file.parent.resolve(), file.name): file for file in found[::-1]}.values())
    others = [file for file in files if file.suffix not in MEGATRON]
    if others and (pairs := [f for f in files if f.suffix == ".idx" and f.with_suffix(".bin").exists()]):
        raise UserError(
            f"{path} holds both Megatron data ({pairs[0].name}) and other data ({others[0].name}), which may "
            "be the same text. Choose with a glob such as *.idx, or list each kind as a source of its own."
        )
    files = others or files  # Beside other data, a .bin or .idx that has no partner is not data.
    if not files:
        raise UserError(f"{path} holds no data files: {READABLE}.")
    for file in (*files, *(shard for parent in {f.parent for f in files} for shard in _shards(parent))):
        if not file.is_file():
            raise UserError(f"{file} is missing, or is a link to nothing. Restore it, or choose other files.")
    return files


def file_kind(file: Path) -> str | None:
    """The format, by the file's name. Notepad saves data.jsonl as data.jsonl.txt."""
    name = re.sub(r"(?<!parquet)(?<!arrow)\.(gz|zstd?)$", "", file.name.lower())
    name = re.sub(r"(\.(jsonl?|[ct]sv))\.txt$", r"\1", name)
    return _KINDS.get(Path(name).suffix[1:])


def _walk(path: Path, walked: set[Path], within: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The files at and below `path`, but for the folders already `walked`. Links are followed."""
    if not path.is_dir():
        yield path
        return
    real = path.resolve()
    if any(folder.is_relative_to(real) for folder in within):
        raise UserError(f"{path} links back to a folder that holds it. Remove the link, or list the files.")
    if real not in walked:
        walked.add(real)
        for child in sorted(path.iterdir()):
            if not _NOT_DATA.fullmatch(child.name):
                yield from _walk(child, walked, (*within, real))


def _is_data(file: Path) -> bool:
    if (file.suffix == ".arrow" or file.name == "state.json") and (shards := _shards(file.parent)):
        return file in shards
    return bool(file_kind(file) or file.suffix in MEGATRON or _OTHER_DATA.fullmatch(file.name))


def _shards(folder: Path) -> list[Path]:
    """The data files of a folder from `save_to_disk`. It may also hold older shards, and `map`'s caches."""
    if not all((folder / name).is_file() for name in ("state.json", "dataset_info.json")):
        return []
    try:
        state = json.loads((folder / "state.json").read_bytes())
        return [folder / Path(shard["filename"]).name for shard in state["_data_files"]]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        raise UserError(f"{folder / 'state.json'} is damaged. Save the dataset again.") from None


def _refuse_mixed_splits(path: str, root: Path, files: list[Path]) -> None:
    """A dataset's folder usually holds its test set too, which must not be trained on by accident."""
    saved = sorted({file.parent for file in files if (file.parent.parent / "dataset_dict.json").is_file()})
    if len(saved) > 1:
        splits = ", ".join(split.name for split in saved)
        raise UserError(f"{path} holds more than one split: {splits}. Name one, as in {saved[-1]}.")
    names = [str(file.relative_to(root)) for file in files]
    words = {name: set(re.findall("[a-z]+", name.lower())) for name in names}
    train = [name for name in names if words[name] & {"train", "training"}]
    test = [name for name in names if words[name] & {"test", "val", "valid", "validation", "eval", "dev"}]
    if train and test and train != test:
        folder = path.rstrip("/")
        raise UserError(
            f"{path} holds more than one split, such as {train[0]} and {test[0]}. "
            f"Choose with a glob, as in '{folder}/**/*train*', or take them all with '{folder}/**'."
        )


def _download(path: str) -> Path:
    """Fetch what an hf:// path stands for, and return that path within the hub's local cache."""
    parsed = re.fullmatch(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/\w+/\w+|[^/]+))?/*(.*?)/*", path)
    if not parsed:
        raise UserError(f"{path}: write hf://datasets/OWNER/NAME, then any @REVISION and /FILE or /GLOB.")
    repo, revision, inside = parsed.groups(default="")
    stems = {glob.escape(inside), inside.replace("**/", "*")}  # to the hub, * also matches slashes
    patterns = sorted(stem + rest for stem in stems for rest in ("", "/*")) if inside else None
    return download(repo, patterns, "dataset", unquote(revision) or None) / inside
