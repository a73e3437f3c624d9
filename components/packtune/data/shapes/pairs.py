"""Read a prompt and its answer as messages. Preference rows are such a prompt with two answers."""

import re
from collections.abc import Collection
from itertools import takewhile
from operator import eq
from os.path import commonprefix
from typing import Any

from packtune.data.rows import Message
from packtune.data.shapes.marks import Marks
from packtune.data.shapes.messages import ANSWER_ROLES, decode_messages, is_messages, read_messages
from packtune.data.shapes.values import as_list, as_text, is_empty
from packtune.errors import UserError

_PROMPT = ("prompt", "input", "context")
TRANSCRIPT = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")  # as in Anthropic's hh-rlhf
# Messages as pandas and datasets write them into a CSV file.
_PRINTED = re.compile(r"(?s)\[?\{'(?:messages|content|value|role|from)': (?=.*'(user|assistant|human|gpt)')")

Exchange = tuple[list[Message], list[Message]]


def read_pair(fields: dict[str, Any], marks: Marks, compared: bool = False) -> Exchange:
    """The messages before the answer, and those of the answer. Answers within a prompt get weight 0.

    An answer that is `compared` with another may be empty, and starts where the two differ.
    """
    other = decode_messages(fields.get("rejected", fields.get("chosen")))
    if is_messages(other):  # then the row's other chats may be JSON text too
        fields = {name: decode_messages(value) for name, value in fields.items()}
    turns = as_list(fields.get("history") or [], "the history")
    turns = [{"user": t[0], "assistant": t[1]} if _is_exchange(t) else t for t in turns]
    history, prompt = read_messages(turns, "the history", marks), _prompt(fields, marks)
    answer = _answer(fields.get("completion"), marks, prompt)
    shared = _common(answer, _answer(other, marks, prompt)) if other and len(answer) > 1 else 0
    if _is_whole_chat(answer, prompt, shared):
        last_question = max((n for n, m in enumerate(answer, 1) if m["role"] == "user"), default=0)
        start = min(max(_common(answer, prompt), shared), len(answer) - 1)
        if compared and shared:
            start += len(list(takewhile(lambda message: message["role"] not in ANSWER_ROLES, answer[start:])))
        else:
            start = max(start, last_question)
        seen = set(map(_key, answer[:start]))
        history, lost = ([m for m in chat if _key(m) not in seen] for chat in (history, prompt))
        if any(message["role"] not in ("system", "developer") for message in lost):
            raise UserError(
                "the completion is a whole chat, and the prompt is no part of it; "
                "to do without the prompt, set `columns: {prompt: ''}` in the source"
            )
        prompt, answer = lost + answer[:start], answer[start:]
    if not (prompt and answer) and not (compared and (prompt or is_empty(fields["completion"]))):
        raise UserError(f"the {'completion' if prompt else 'prompt'} has no value; fill it in")
    if fields.get("reasoning"):
        reasoning = as_text(fields["reasoning"], "the reasoning")
        if answer[0].setdefault("reasoning_content", reasoning) != reasoning:
            raise UserError("the reasoning column differs from the answer's own reasoning; remove one")
    if other is not None:  # Only the answer was judged, whatever the marks on the turns before it say.
        return [m | {"weight": 0} if m["role"] in ANSWER_ROLES else m for m in history + prompt], answer
    return history + [{"weight": 0} | m if m["role"] in ANSWER_ROLES else m for m in prompt], answer


def read_preference(fields: dict[str, Any], chosen: Any, rejected: Any, marks: Marks) -> list[list[Message]]:
    """A preference row's chat with its chosen answer, and with its rejected one."""
    if fields.get("reasoning"):
        raise UserError(
            "the reasoning column could be either answer's, or a judge's; put any reasoning into its answer, "
            "and set `columns: {reasoning: ''}` in the source"
        )
    if any(isinstance(x, str) and _PRINTED.match(x) for x in (chosen, rejected, *map(fields.get, _PROMPT))):
        raise UserError("its messages are as Python prints them; write them as JSON, or save it as JSONL")
    fields = {name: decode_messages(value) for name, value in fields.items()}
    chosen, rejected = decode_messages(chosen), decode_messages(rejected)
    if type(chosen) is type(rejected) is list and fields.get("messages") == chosen:
        # The chat column repeats the chosen chat, so it is a prompt only up to where the two differ.
        fields["messages"] = chosen[: sum(takewhile(bool, map(eq, chosen, rejected)))] or chosen
    orders = (chosen, rejected), (rejected, chosen)
    (first, better), (second, worse) = (
        read_pair(fields | {"completion": answer, "rejected": other}, marks, True) for answer, other in orders
    )
    if not (first or second):
        raise UserError("the prompt has no value; fill it in")
    if first and second and better and worse and list(map(_key, first)) != list(map(_key, second)):
        raise UserError("the chosen and the rejected answer follow different prompts; give them the same")
    return [(first or second) + better, (second or first) + worse]


def implied_prompt(names: Collection[str], chosen: Any, rejected: Any) -> str:
    """The whole words with which two plain texts start, if no column of these `names` may be a prompt."""
    texts = [text for text in map(decode_messages, (chosen, rejected)) if isinstance(text, str)]
    is_chat = any(TRANSCRIPT.match(text) or _PRINTED.match(text) for text in texts)
    if len(texts) < 2 or is_chat or {*_PROMPT, "messages", "text"}.intersection(names):
        return ""
    common = commonprefix(texts)  # noqa: RUF071
    return common[: max(common.rfind(" "), common.rfind("\n") + 1)] or common


def _is_whole_chat(answer: list[Message], prompt: list[Message], shared: int) -> bool:
    """Whether a completion holds its prompt too. Its first `shared` messages are in both answers."""
    if not answer or (prompt and prompt[-1]["role"] in ANSWER_ROLES):
        return False
    if prompt and prompt[-1]["role"] != "user":  # It ends in a tool's result, or is a system prompt.
        return _common(answer, prompt) > 0
    questions = [_key(message) for message in answer[:shared] if message["role"] == "user"]
    after_greeting = _key(prompt[-1]) in questions if prompt else bool(questions)
    return answer[0]["role"] not in ANSWER_ROLES or after_greeting or _common(answer, prompt) > 0


def _is_exchange(turn: Any) -> bool:
    return isinstance(turn, list) and len(turn) == 2 and None not in turn


def _key(message: Message) -> tuple[str, str, str]:
    """What two messages are compared by."""
    return message["role"], message["content"].strip(), str(message.get("tool_calls"))


def _common(one: list[Message], other: list[Message]) -> int:
    """The number of messages with which both chats start."""
    return sum(takewhile(bool, (_key(a) == _key(b) for a, b in zip(one, other, strict=False))))


def prompt_text(fields: dict[str, Any]) -> str:
    filled = [name for name in _PROMPT if name in fields and not is_empty(fields[name])]
    return "\n\n".join([as_text(fields[name], f"the {name}") for name in filled])


def _prompt(fields: dict[str, Any], marks: Marks) -> list[Message]:
    filled = [fields[name] for name in _PROMPT if not is_empty(fields.get(name))]
    if len(filled) == 1 and is_messages(filled[0]):
        return read_messages(filled[0], "the prompt", marks)
    text = prompt_text(fields)
    asked = [{"role": "user", "content": text}] if fields.keys() & _PROMPT else []
    if not fields.get("messages"):
        return asked
    # The chat column holds the earlier turns. It may go on to the question, and to one of the answers.
    chat = read_messages(fields["messages"], "the chat", marks)
    if filled and not any(text.strip() in m["content"] for m in chat if m["role"] == "user"):
        return chat + asked
    while chat and chat[-1]["role"] in ANSWER_ROLES:
        chat.pop()
    return chat


def _answer(value: Any, marks: Marks, prompt: list[Message]) -> list[Message]:
    if is_messages(value):
        return read_messages(value, "the completion", marks)
    if TRANSCRIPT.match(text := as_text(value, "the answer")):
        pieces = TRANSCRIPT.split(text)
        turns = [{"role": who, "content": turn} for who, turn in zip(pieces[1::2], pieces[2::2], strict=True)]
        chat = read_messages(turns, "the completion", marks)
        if not prompt or _key(prompt[-1]) in map(_key, chat):  # or else a dialogue is the answer
            return chat
    return [{"role": "assistant", "content": text}]
