"""The plain data that flows from files to packs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Why a row is dropped. A stage of your own may give any other reason.
INVALID = "invalid"
TOO_LONG = "too_long"
NOTHING_TO_LEARN = "nothing_to_learn"
UNWANTED = "unwanted"  # the file marks it as bad, or as not to be trained
EQUAL_ANSWERS = "equal_answers"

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
    with the arguments as an object, and perhaps `id`), `tool_call_id`, `name`, `weight` (0: context) and
    `masked_spans`: the (start, end) character ranges of its `content` that must not be trained.
    """

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    options: dict[str, Any] | None = None  # `chat_template_kwargs`: the source's, overlaid by the row's


class Pair(NamedTuple):
    """A prompt and its answer: a chat of two turns or, without a template, joined as they are."""

    prompt: str
    answer: str
    system: str | None = None
    use_template: bool = True
    options: dict[str, Any] | None = None  # as in `Chat`


class Text(NamedTuple):
    """A document, all of which is trained."""

    text: str


class Preference(NamedTuple):
    """One prompt, once with the better answer and once with the worse."""

    chosen: Chat | Pair
    rejected: Chat | Pair


class Sample(NamedTuple):
    """One token sequence. `trained[i]` is true where token i is a target, so never at 0.

    In a weighted sample `trained` holds floats: what each target's loss is multiplied by, and elsewhere 0.
    """

    input_ids: NDArray[np.int32]
    trained: NDArray[Any]


@dataclass(frozen=True, slots=True)
class Row:
    """One record of a file. Reading sets `content`, and `tokenize` turns that into `samples`.

    A row that cannot be trained is marked with `drop` instead of removed, so that the ledger counts it.
    """

    location: Location
    content: Chat | Pair | Text | Preference | Sample | None = None
    samples: tuple[Sample, ...] = ()
    truncated: bool = False
    dropped: str | None = None
    cause: str = ""
    columns: Mapping[str, Any] = field(default_factory=dict)  # the whole record, as it was read
    quoted: bool = False  # it quotes a turn marker or stop token, which stayed text
    reasons: bool = False  # one of its answers has reasoning
    weight: float = 1.0  # `tokenize` multiplies the samples' `trained` by it
    chosen: int = 0  # in a preference row, how many of the samples are the chosen answer's. They come first.

    @property
    def answers(self) -> tuple[tuple[Sample, ...], tuple[Sample, ...]]:
        """The samples of a preference row's chosen answer, and those of its rejected one."""
        return self.samples[: self.chosen], self.samples[self.chosen :]

    def drop(self, reason: str, cause: str = "") -> "Row":
        return replace(self, dropped=reason, cause=cause)


# A stage maps a chunk of rows to rows. Chunks let the tokenizer work on many texts at once.
Stage = Callable[[list[Row]], list[Row]]
