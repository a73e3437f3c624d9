"""Settings for tokenizing and for the data."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, get_args

from packtune.errors import LARGEST, UserError, require_positive
from packtune.shipped import did_you_mean

TrainOn = Literal["assistant", "last_turn", "all"]
SplitText = Literal["file", "line", "paragraph"]
MARK_MEANINGS = ("weight", "train", "skip", "unread")
_BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}


def template_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Options with their booleans converted: to a template, the text "False" would be true."""
    return {name: _BOOLEANS.get(str(value).lower(), value) for name, value in options.items()}


@dataclass
class TokenizerConfig:
    path: str | None = None  # hub id, folder or SentencePiece .model file; the run fills in model.path
    chat_template: str | None = None  # a Jinja file, or "chatml" for the one that ships
    date: str = "2026-01-01"  # what a template that reads the clock is told
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)  # such as {enable_thinking: false}
    special_tokens: list[str] = field(default_factory=list)  # to add, and to train

    def __post_init__(self) -> None:
        if not all(isinstance(token, str) and token.strip() for token in self.special_tokens):
            raise UserError("tokenizer.special_tokens must be texts in quotes, as in ['<plan>', '[DONE]'].")
        self.chat_template_kwargs = template_options(self.chat_template_kwargs)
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
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)  # these override the tokenizer's
    marks: dict[str, str] = field(default_factory=dict)  # a key or column -> one of MARK_MEANINGS


@dataclass
class MockSource(Source):
    """Documents of random tokens. The keys are Megatron's, but for the last two."""

    path: str = "mock"  # or, in file mode, a CSV file of lengths
    mode: Literal["distribution", "file"] = "distribution"
    type: Literal["lognormal"] = "lognormal"
    min_seq_len: int = 16
    max_seq_len: int = 4096
    mean_seq_len: float = 600.0  # before the lengths are clipped
    lognormal_sigma: float = 1.0
    documents: int = 10_000
    seed: int = 0

    def __post_init__(self) -> None:
        require_positive("mock", 10**7, documents=self.documents)
        require_positive("mock", 10**9, mean_seq_len=self.mean_seq_len, max_seq_len=self.max_seq_len)
        if self.documents * max(self.min_seq_len, min(self.mean_seq_len, self.max_seq_len)) > 10**10:
            raise UserError(
                "A mock holds at most 10^10 tokens. Lower documents, min_seq_len or mean_seq_len."
            )
        if not 0 < self.min_seq_len <= self.max_seq_len:
            raise UserError(f"A mock's min_seq_len must be from 1 to its max_seq_len, {self.max_seq_len}.")
        if not 0 <= self.lognormal_sigma <= 100 or not 0 <= self.seed < 2**32:
            raise UserError(
                "A mock's lognormal_sigma must be from 0 to 100, and its seed from 0 to 2^32 - 1."
            )
        if (self.mode == "file") == (self.path == "mock"):
            raise UserError("A mock takes `mode: file` with the path of a file of lengths, or neither.")
        drawing = ("min_seq_len", "max_seq_len", "mean_seq_len", "lognormal_sigma", "documents")
        unused = [key for key in drawing if getattr(self, key) != getattr(MockSource, key)]
        if self.mode == "file" and unused:
            raise UserError(f"{self.path} gives this mock's lengths as they are. Remove {unused[0]}.")


def source_class(entry: Mapping[str, Any]) -> type[Source]:
    """A file or folder that is called mock is data like any other."""
    is_mock = "mode" in entry or (entry.get("path") == "mock" and not Path("mock").exists())
    return MockSource if is_mock else Source


@dataclass
class DataConfig:
    train: Any = None  # a path or glob, or a list of paths and `Source` entries, or rows in memory
    eval: Any = None
    eval_share: float = 0.0  # share of the training rows to hold out for evaluation
    split: Any = None  # or the shares of each source to train on, evaluate on and leave out, as in 99,1,0
    eval_tokens: int | None = None  # about the most to evaluate on; of more, evenly spaced rows are taken
    max_length: int | None = None  # the recipe's default if unset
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
        require_positive("data", eval_tokens=self.eval_tokens, max_length=self.max_length)
        if self.split is not None:
            self.split = _parse_split(self.split)
        self.train = with_rows_saved(self.train, self.cache_dir, "data.train")
        self.eval = with_rows_saved(self.eval, self.cache_dir, "data.eval")
        if len(ways := [key for key in ("eval", "eval_share", "split") if getattr(self, key)]) > 1:
            raise UserError(f"data.{ways[0]} and data.{ways[1]} are both set. Keep one of them.")
        unweighted = [source.path for source in self.train_sources() if source.weight is None]
        if 0 < len(unweighted) < len(self.train_sources()):
            raise UserError(
                f"data.train: {unweighted[0]} has no weight. Give every source a weight, or none."
            )
        if any(source.weight for source in self.eval_sources()):
            raise UserError("data.eval takes no weights: evaluation counts each row once. Remove them.")

    def train_sources(self) -> list[Source]:
        return _parse_sources(self.train, self.cache_dir, "data.train")

    def eval_sources(self) -> list[Source]:
        return _parse_sources(self.eval, self.cache_dir, "data.eval")


def _parse_split(value: Any) -> list[float]:
    """Three shares, from text or a list. 1,000 and 0,5 could each be one number, and are refused."""
    given = value if isinstance(value, list | tuple) else str(value).split(",")
    parts = [str(part).strip() for part in given]
    numbers = all(re.fullmatch(r"(?!0\d)(\d{1,99}(\.\d*)?|\.\d+)([eE][-+]?\d\d?)?", part) for part in parts)
    if not numbers or len(parts) not in (2, 3) or not float(parts[0]):
        raise UserError(
            "data.split must be two or three numbers with commas between them, the first above 0, as in "
            f"99,1,0 (train, evaluate, leave out), not {value!r}."
        )
    return [*map(float, parts), 0.0][:3]


def _is_rows(value: Any) -> bool:
    """Whether this is a `datasets.Dataset` or a list of rows. A list of dicts may also be one of sources."""
    first = value[0] if isinstance(value, list | tuple) and value else None
    if not isinstance(first, Mapping) or "path" in first:
        return hasattr(value, "column_names")
    # One unknown key with a plain value is more likely a source's typing error than a whole row.
    others = first.keys() - {key.name for key in fields(MockSource)}
    return len(others) > 1 or any(
        key == "text" or not isinstance(first[key], str | int | float) for key in others
    )


def _save_rows(rows: Any, cache_dir: str | None, setting: str) -> str:
    from packtune.config.given_rows import save_rows  # Here, so that reading a config stays quick.

    return save_rows(rows, cache_dir, setting)


def with_rows_saved(value: Any, cache_dir: str | None, setting: str) -> Any:
    """`data.train` or `data.eval`, with the path of a file in place of any rows in memory."""
    if _is_rows(value):
        return _save_rows(value, cache_dir, setting)
    if isinstance(value, list | tuple):
        return [with_rows_saved(entry, cache_dir, setting) for entry in value]
    given = vars(value) if isinstance(value, Source) else value
    rows: Any = given.get("path") if isinstance(given, dict) else None
    if _is_rows(rows) or (isinstance(rows, list) and rows and isinstance(rows[0], Mapping)):
        return given | {"path": _save_rows(rows, cache_dir, setting)}
    return value


def _parse_sources(value: Any, cache_dir: str | None, setting: str) -> list[Source]:
    value = with_rows_saved(value, cache_dir, setting)  # for rows that were assigned to a config later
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
    kind = source_class(given)
    known = [key.name for key in fields(kind)]
    if unknown := [str(key) for key in given if key not in known]:
        raise UserError(
            f"{setting} has no key {unknown[0]!r}.{did_you_mean(unknown[0], known)} The keys are {known}. "
            "If these are rows in a Python program, give them as Source(rows)."
        )
    if not isinstance(path := given.pop("path", getattr(kind, "path", None)), str | os.PathLike) or not path:
        raise UserError(f"{setting} needs a path or glob, as in {{path: my.jsonl, weight: 2}}.")
    source = kind(os.fspath(path), **given)
    source.chat_template_kwargs = template_options(source.chat_template_kwargs)
    if source.weight is not None and not 0 < source.weight <= LARGEST:
        raise UserError(f"{setting}: weight must be a number above 0 and at most 1e15, not {source.weight}.")
    for key, meaning in source.marks.items():
        if meaning not in MARK_MEANINGS:
            raise UserError(f"{setting}: marks.{key} must be weight, train, skip or unread, not {meaning!r}.")
    if source.split_text not in get_args(SplitText):
        raise UserError(f"{setting}: split_text must be file, line or paragraph, not {source.split_text!r}.")
    return source
