"""Settings for tokenizing and for the data."""

from dataclasses import dataclass, field
from typing import Any, Literal

from packtune.errors import require_positive

TrainOn = Literal["assistant", "last_turn", "all"]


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
    split_text: Literal["file", "line", "paragraph"] = "file"  # what one row of a .txt file is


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
        require_positive("data", max_length=self.max_length)
