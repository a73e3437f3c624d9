"""The plain data that flows from files to packs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Why a row is dropped. A stage of your own may give any other reason.
INVALID = "invalid"
TOO_LONG = "too_long"
NOTHING_TO_LEARN = "nothing_to_learn"

Message = dict[str, Any]


class Location(NamedTuple):
    file: str
    line: int  # from 1; in Parquet, the row's number

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Chat(NamedTuple):
    """A conversation in the form that chat templates take.

    A message has `role` (system, developer, user, assistant or tool) and `content` (always a string), and
    may have `reasoning_content`, `tool_calls` (`{"type": "function", "function": {"name", "arguments"}}`
    with the arguments as an object, and perhaps `id`), `tool_call_id`, `name` and `weight` (0 or 1).
    """

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None


class Pair(NamedTuple):
    """A prompt and its answer: a chat of two turns or, without a template, joined as they are."""

    prompt: str
    answer: str
    system: str | None = None
    use_template: bool = True


class Text(NamedTuple):
    """A document, all of which is trained."""

    text: str


class Sample(NamedTuple):
    """One token sequence. `trained[i]` is true where token i is a target, so never at 0."""

    input_ids: NDArray[np.int32]
    trained: NDArray[np.bool_]


@dataclass(frozen=True, slots=True)
class Row:
    """One record of a file. Reading sets `content`, and `tokenize` turns that into `samples`.

    A row that cannot be trained is marked with `drop` instead of removed, so that the ledger counts it.
    """

    location: Location
    content: Chat | Pair | Text | Sample | None = None
    samples: tuple[Sample, ...] = ()
    truncated: bool = False
    dropped: str | None = None
    cause: str = ""

    def drop(self, reason: str, cause: str = "") -> "Row":
        return replace(self, dropped=reason, cause=cause)


# A stage maps a chunk of rows to rows. Chunks let the tokenizer work on many texts at once.
Stage = Callable[[list[Row]], list[Row]]
