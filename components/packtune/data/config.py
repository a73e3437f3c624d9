"""Settings for tokenizing and for the data."""

import difflib
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from packtune.errors import UserError

TrainOn = Literal["assistant", "last_turn", "all"]
SplitText = Literal["file", "line", "paragraph"]


@dataclass
class TokenizerConfig:
    path: str | None = None  # hub id, folder or SentencePiece .model file; the run fills in model.path
    chat_template: str | None = None  # a Jinja file, or "chatml" for the one that ships
    date: str = "2026-01-01"  # what a template that reads the clock is told


@dataclass
class Source:
    """One entry of `data.train` or `data.eval`."""

    path: str
    weight: float | None = None
    columns: dict[str, str] = field(default_factory=dict)  # packtune's name -> the file's column
    system_prompt: str | None = None  # for rows that have none
    use_template: bool = True  # false: prompt and answer are joined as they are
    split_text: SplitText = "file"  # what one row of a .txt file is


@dataclass
class DataConfig:
    train: Any = None  # a path or glob, or a list of paths and `Source` entries
    eval: Any = None
    eval_share: float = 0.0  # share of the training rows to hold out for evaluation
    max_length: int | None = None  # the model's context if unset
    drop_long_sequences: bool = False
    drop_invalid_rows: bool = False
    truncate: bool = False
    train_on: TrainOn = "assistant"
    shuffle: bool = True
    cache_dir: str | None = None

    def __post_init__(self) -> None:
        if self.max_length is not None and self.max_length < 2:
            raise UserError(f"data.max_length must be 2 or more, not {self.max_length}.")
        if not 0 <= self.eval_share < 1:
            raise UserError(f"data.eval_share must be at least 0 and below 1, not {self.eval_share}.")
        if self.eval and self.eval_share:
            raise UserError("data.eval and data.eval_share are both set. Keep one of them.")
        unweighted = [source.path for source in self.train_sources() if source.weight is None]
        if 0 < len(unweighted) < len(self.train_sources()):
            raise UserError(
                f"data.train: {unweighted[0]} has no weight. Give every source a weight, or none."
            )
        if any(source.weight for source in self.eval_sources()):
            raise UserError("data.eval takes no weights: evaluation counts each row once. Remove them.")

    def train_sources(self) -> list[Source]:
        return _parse_sources(self.train, "data.train")

    def eval_sources(self) -> list[Source]:
        return _parse_sources(self.eval, "data.eval")


# For each key of a source: what it must be, and the test of that.
_SOURCE_KEYS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "path": ("a path or glob", lambda v: isinstance(v, str | os.PathLike) and v != ""),
    "weight": ("a number above 0", lambda v: v is None or (type(v) in (int, float) and 0 < v < math.inf)),
    "columns": (
        "a mapping such as {prompt: my_column}",
        lambda v: isinstance(v, Mapping) and all(isinstance(name, str) for name in (*v, *v.values())),
    ),
    "system_prompt": ("text", lambda v: isinstance(v, str | None)),
    "use_template": ("true or false", lambda v: isinstance(v, bool)),
    "split_text": ("file, line or paragraph", lambda v: v in get_args(SplitText)),
}


def _parse_sources(value: Any, setting: str) -> list[Source]:
    if value is None:
        return []
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_parse_source(entry, f"{setting}[{index}]") for index, entry in enumerate(value)]
    return [_parse_source(value, setting)]


def _parse_source(entry: Any, setting: str) -> Source:
    if isinstance(entry, Source):
        entry = vars(entry)
    keys = dict(entry) if isinstance(entry, Mapping) else {"path": entry}
    for key, value in keys.items():
        if key not in _SOURCE_KEYS:
            nearest = difflib.get_close_matches(str(key), _SOURCE_KEYS, n=1, cutoff=0)[0]
            known = ", ".join(_SOURCE_KEYS)
            raise UserError(f"{setting} has no key {key!r}. Did you mean {nearest}? The keys are {known}.")
        expected, fits = _SOURCE_KEYS[key]
        if not fits(value):
            raise UserError(f"{setting}: {key} must be {expected}, not {value!r}.")
    if "path" not in keys:
        raise UserError(f"{setting} needs a path, as in {{path: my.jsonl, weight: 2}}.")
    return replace(Source(**keys), path=os.fspath(keys["path"]), columns=dict(keys.get("columns", {})))
