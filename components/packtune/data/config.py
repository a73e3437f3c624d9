"""Settings for tokenizing and for the data."""

import difflib
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any, Literal, get_args

from packtune.errors import UserError

TrainOn = Literal["assistant", "last_turn", "all"]
SplitText = Literal["file", "line", "paragraph"]


@dataclass
class TokenizerConfig:
    path: str | None = None  # hub id, folder or SentencePiece .model file; the run fills in model.path
    chat_template: str | None = None  # a Jinja file, or "chatml" for the one that ships
    date: str = "2026-01-01"  # what a template that reads the clock is told

    def __post_init__(self) -> None:
        try:
            datetime.fromisoformat(self.date)
        except ValueError:
            raise UserError(f"tokenizer.date must be a date such as 2026-01-01, not {self.date!r}.") from None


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


def _parse_sources(value: Any, setting: str) -> list[Source]:
    if value is None:
        return []
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_parse_source(entry, f"{setting}[{index}]") for index, entry in enumerate(value)]
    return [_parse_source(value, setting)]


def _parse_source(entry: Any, setting: str) -> Source:
    """Check an entry's keys and ranges. `load_config` has checked the types."""
    if isinstance(entry, Source):
        entry = vars(entry)
    given = dict(entry) if isinstance(entry, Mapping) else {"path": entry}
    known = [key.name for key in fields(Source)]
    if unknown := [str(key) for key in given if key not in known]:
        [nearest] = difflib.get_close_matches(unknown[0], known, n=1, cutoff=0)
        raise UserError(f"{setting} has no key {unknown[0]!r}. Did you mean {nearest}? The keys are {known}.")
    if not isinstance(path := given.pop("path", None), str | os.PathLike) or not path:
        raise UserError(f"{setting} needs a path or glob, as in {{path: my.jsonl, weight: 2}}.")
    source = Source(os.fspath(path), **given)
    if source.weight is not None and not 0 < source.weight < math.inf:
        raise UserError(f"{setting}: weight must be a number above 0, not {source.weight}.")
    if source.split_text not in get_args(SplitText):
        raise UserError(f"{setting}: split_text must be file, line or paragraph, not {source.split_text!r}.")
    return source
