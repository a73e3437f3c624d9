"""Bring the many spellings of chat messages into the one form of `Chat`."""

import reprlib
from contextlib import suppress
from typing import Any

from packtune.data.rows import Message
from packtune.data.shapes.columns import find_fields
from packtune.data.shapes.marks import Marks
from packtune.data.shapes.parts import PART_KINDS, Part, masked_spans, read_part
from packtune.data.shapes.values import as_list, as_object, as_text, is_empty, name_table, snake_case, to_json
from packtune.errors import UserError

_ROLES = name_table(
    system="",
    developer="",
    user="human prompter",
    assistant="gpt chatgpt model bot chatbot ai",
    function_call="tool_call",  # an assistant turn whose text is the call
    tool="function observation function_response tool_response tool_result ipython",
)
_KEYS = name_table(
    role="from speaker",
    content="value text refusal",
    reasoning_content="reasoning thinking",
    tool_calls="function_call function_calls",
) | {key: key for key in ("parts", "name", "tool_call_id", "type")}
_UNREADABLE = {"image", "images", "audio", "video", "videos", "tools", "functions", "tool_responses"}
# The keys of a whole exchange that is saved as one object.
_EXCHANGE = name_table(
    system="",
    user="human prompt question query instruction input",
    assistant="bot gpt ai response answer output completion",
)
# Until `join_turns`, an assistant's turn may be in pieces, with these roles.
ANSWER_ROLES = ("assistant", "function_call", "reasoning")
# OpenAI's Responses lists such parts among the messages.
_ITEM_ROLES = {"tool_calls": "function_call", "reasoning_content": "reasoning", "results": "tool"}


def _item_role(item: dict[str, Any]) -> str | None:
    return _ITEM_ROLES.get(PART_KINDS.get(str(item.get("type")), ""))


def is_messages(value: Any) -> bool:
    """Whether a value is a message or a list of them, where it could also have been text."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and ("role" in first or "from" in first or bool(_item_role(first)))


def decode_messages(value: Any) -> Any:
    """The messages that a text spells in JSON, or else the value as it is. {"role": "admin"} stays text."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(UserError):
            first = items[0] if is_messages(items := as_list(value, "it")) else {}
            fields = _split_keys(first, _KEYS)[0]
            is_turn = snake_case(str(fields.pop("role", ""))) in _ROLES and fields.keys() - {"name"}
            return items if is_turn or first.keys() & {"call_id", "summary"} else value
    return value


def read_messages(value: Any, what: str, marks: Marks) -> list[Message]:
    """The messages in a list of any platform's, to be given to `join_turns`."""
    messages: list[Message] = []
    for number, item in enumerate(as_list(value, what), 1):
        try:
            messages += _read_item(item if type(item) is dict else as_object(item, "it"), marks)
        except UserError as error:
            raise UserError(f"message {number} of {what}: {error}") from None
    return messages


def join_turns(pieces: list[Message]) -> list[Message]:
    """ShareGPT and OpenAI's Responses save an answer's reasoning, text and calls as separate items."""
    if {piece["role"] for piece in pieces}.isdisjoint(("function_call", "reasoning")):
        return pieces
    messages: list[Message] = []
    last_role = None
    for piece in pieces:
        role, last = piece["role"], messages[-1] if messages else {}
        is_alike = last.get("weight", 1) == piece.get("weight", 1) and "reasoning_content" not in piece
        if last_role == "reasoning" and role in ANSWER_ROLES:
            thought = messages.pop().get("reasoning_content", "") + piece.get("reasoning_content", "")
            piece = piece | ({"reasoning_content": thought} if thought else {})
            piece |= {"weight": 0} if last.get("weight") == 0 else {}
        elif role == "function_call" and last_role in ANSWER_ROLES and is_alike:
            piece = last | {"tool_calls": messages.pop().get("tool_calls", []) + piece["tool_calls"]}
        messages.append(piece | {"role": "assistant"} if role in ("function_call", "reasoning") else piece)
        last_role = role
    return messages


def _read_item(item: dict[str, Any], marks: Marks) -> list[Message]:
    """One item of the list: a message, an exchange, or a call, result or reasoning on its own."""
    if len(item) == 2:  # a fast path for the usual message
        role, text = item.get("role") or item.get("from"), item.get("content") or item.get("value")
        if type(role) is type(text) is str and (role := _ROLES.get(role)) and role != "function_call":
            return [{"role": role, "content": as_text(text, "its content")}]
    if not item.get("role") and (role := _item_role(item)):
        return _assemble({"role": role, "content": ""}, [read_part(item, marks)], {}, marks)
    fields, others = _split_keys(item, _KEYS)
    if unreadable := [key for key in others if snake_case(key) in _UNREADABLE and others[key]]:
        raise UserError(f"it has {unreadable[0]!r}; a message can hold only text, reasoning and tool calls")
    # LangChain gives the role as `type`, and Gemini may leave the user's out.
    given = fields.get("role", fields.get("type", "user" if "parts" in fields else None))
    if role := _ROLES.get(snake_case(str(given))):
        named = [key for key in ("name", "tool_call_id") if not is_empty(fields.get(key))]
        message = {"role": role, "content": ""} | {key: as_text(fields[key], f"its {key}") for key in named}
        return _assemble(message, _parts(role, fields, marks), others, marks)
    if "role" in fields:
        raise UserError(f"unknown role {reprlib.repr(given)}; use one of {', '.join(_ROLES)}")
    turns, others = _split_keys(item, _EXCHANGE)
    roles = ["system"] * bool(turns.get("system")) + [role for role in ("user", "assistant") if role in turns]
    if not roles:
        raise UserError(f"it needs 'role' and 'content', or 'from' and 'value', but has {list(item)}")
    # Whatever else an exchange holds, such as a mark or reasoning, belongs to its answer.
    items = [{"role": role, "content": turns[role]} | (others if role == roles[-1] else {}) for role in roles]
    return [message for each in items for message in _read_item(each, marks)]


def _split_keys(given: dict[str, Any], names: dict[str, str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values that have one of the `names`, under packtune's name for them, and the others."""
    named = [(names.get(snake_case(key), ""), key) for key in given]
    others = {key: given[key] for name, key in named if not name}
    return find_fields(given, [pair for pair in named if pair[0]] if others else named), others


def _parts(role: str, fields: dict[str, Any], marks: Marks) -> list[Part]:
    content, calls, reasoning = map(fields.get, ("content", "tool_calls", "reasoning_content"))
    if role == "function_call":
        if bool(content) == bool(calls):
            raise UserError("a function_call turn should hold the call, as JSON, and nothing else")
        content, calls = "", calls or content
    if is_empty(content) and "parts" in fields:
        content = as_list(fields["parts"], "its parts")
    elif role == "tool" and isinstance(content, dict | list):
        has_parts = any(isinstance(part, dict) and "type" in part for part in content)
        content = content if has_parts else to_json(content, "its content")
    elif content is None and not (calls or reasoning or role == "tool"):
        raise UserError("its 'content' is null or missing; fill it in")
    parts = [] if is_empty(reasoning) else [Part("reasoning_content", as_text(reasoning, "its reasoning"))]
    if isinstance(content, list):
        parts += [read_part(part, marks) for part in content]
    elif content is not None:
        parts.append(Part("content", as_text(content, "its content")))
    for call in as_list(calls or [], "its tool call"):
        parts.append(read_part(as_object(call, "its tool call"), marks, "tool_call"))
    return parts


def _assemble(message: Message, parts: list[Part], others: dict[str, Any], marks: Marks) -> list[Message]:
    """Add `parts` to an empty message, and mask it by its `others`. Results go first, as tool messages."""
    results = [part for part in parts if part.kind == "results"]
    parts = [part for part in parts if part.kind != "results" and part.value]
    spans = []
    for kind, value, masked in parts:
        if masked and kind == "content":
            spans.append((len(message[kind]), len(message[kind]) + len(value)))
        message[kind] = message[kind] + value if kind in message else value
    non_text_masked = [part.masked for part in parts if part.kind != "content"]
    if non_text_masked and message["role"] not in ANSWER_ROLES:
        raise UserError(f"only the assistant can reason or call tools, not the {message['role']}")
    if results and message["role"] in ANSWER_ROLES:
        raise UserError("a tool's result is inside an answer; save it as a message of its own")
    for key in [key for key in others if marks.meaning(key) == "spans" and others[key]]:
        spans += masked_spans(others.pop(key), len(message["content"]))
    weight = marks.weight(others, "messages") if others else None
    if weight not in (None, 0, 1) and message["role"] not in ANSWER_ROLES:
        raise UserError(f"only an answer can have a weight other than 0 or 1, not the {message['role']}")
    whole = (0, len(message["content"])) in spans or all(part.masked for part in parts)
    if parts and whole and all(non_text_masked):
        weight = 0
    if weight != 0 and any(non_text_masked):
        raise UserError("its reasoning or a tool call is masked, but not the rest; mask text, or all of it")
    message |= {} if weight is None else {"weight": weight}
    message |= {"masked_spans": sorted(spans)} if spans and weight != 0 else {}
    replies = [part.value[0] | ({"weight": 0} if part.masked or weight == 0 else {}) for part in results]
    return [m for reply in replies for m in _read_item(reply, marks)] + [message] * bool(parts or not results)
