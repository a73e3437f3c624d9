"""An answer, and pure functions on messages: typed stop tokens and call ids."""

from collections.abc import Sequence
from typing import NamedTuple

from packtune.data.rows import Message


class Answer(NamedTuple):
    prompt: str
    text: str  # up to and including the stop token
    resumes: bool = False  # `prompt` is only the new part, from the previous answer's stop token on
    trained: bool = True
    prompt_trained: bool = False
    masked: Sequence[tuple[int, int]] = ()  # character ranges of `prompt + text` that are never trained
    weight: float = 1  # of the loss of `text`


def strip_stops(text: str, stops: Sequence[str]) -> str:
    """`text` without the stop tokens that are typed at its end."""
    while (trimmed := text.rstrip()).endswith(tuple(stops)):
        text = trimmed.removesuffix(next(filter(trimmed.endswith, stops)))
    return text


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Number the tool calls, and give each reply the id of its call: by the old id, or else in order."""
    numbered, count = [], 0
    waiting: dict[str, str | None] = {}  # new id -> old id
    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = {f"call{count + n:05}": call.get("id") for n, call in enumerate(calls)}
            count += len(calls)
            message = {**message, "tool_calls": [{**c, "id": i} for c, i in zip(calls, waiting, strict=True)]}
        elif message["role"] == "tool" and waiting:
            new = min(waiting, key=lambda new: waiting[new] != message.get("tool_call_id"))
            del waiting[new]
            message = {**message, "tool_call_id": new}
        numbered.append(message)
    return numbered
