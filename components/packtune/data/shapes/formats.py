"""Turn a record into a row's content: a chat, a pair, a text or ready tokens."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packtune.config.data import Source, template_options
from packtune.data.rows import Chat, Message, Pair, Preference, Sample, Text
from packtune.data.shapes.columns import find_fields, name_columns, shape_of, shape_of_columns, unknown_shape
from packtune.data.shapes.marks import Marks, as_flag
from packtune.data.shapes.messages import ANSWER_ROLES, is_messages, join_turns, read_messages
from packtune.data.shapes.pairs import TRANSCRIPT, implied_prompt, prompt_text, read_pair, read_preference
from packtune.data.shapes.parts import plain_text, read_tools
from packtune.data.shapes.values import as_list, as_object, as_text, is_empty, parse_json
from packtune.errors import UserError

Fields = dict[str, Any]  # a record's values, by packtune's names
ListMarks = dict[str, list[bool]]  # by column: whether to train each turn, or each ready token

_PAIR_FIELDS = ("prompt", "input", "context", "completion", "reasoning", "history")
_UNUSED_FIELDS = {
    "messages": (*_PAIR_FIELDS, "text"),
    "pair": ("text",),
    "text": (*_PAIR_FIELDS, "system", "tools"),
}
_PLAIN_FIELDS = {"prompt", "input", "context", "completion", "system"}
_PLAIN_PAIR = [("user", 2), ("assistant", 2)]  # each message's role, and its number of keys
# In OpenAI's Responses, `text` and `reasoning` are the request's settings.
_SETTING = re.compile(r"\{\W*(effort|summary|format|verbosity|\}$)")
# A system prompt that is JSON text of parts, as it has to be in CSV.
_PARTS_AS_JSON = re.compile(r'(\[\s*\{\s*"(type": ?")?text"|\{\s*("role": ?"\w+",\s*)?"parts").*[]}]$', re.S)
_CANDIDATE = re.compile(r"(?i)(response|answer|completion|output)[_ ]?[ab012jk]")
_PREFERENCE = (
    "it is a preference row, with a chosen and a rejected answer, and fine-tuning takes one answer; "
    "use the recipe dpo or, to train on the chosen one, set `columns: {completion: %s}` in the source"
)
_PER_TOKEN = ("labels", "attention_mask", "completion_mask", "position_ids")
_UNTRAINED_LABEL = -100


def to_content(record: dict[str, Any], source: Source, marks: Marks) -> Chat | Pair | Text | Sample:
    """A record's content. Raises UserError if it is bad, or if part of it would be lost."""
    mapped = {name: column for name, column in marks.mapping if column} if marks.mapping else {}
    record = _to_known_columns(record, mapped.values())
    named = name_columns(tuple(record), marks.mapping)
    fields = find_fields(record, named)
    filled = [name for name, value in fields.items() if value or name == "completion" or not is_empty(value)]
    forced = mapped and (shape_of(mapped) or ("pair" if mapped.keys() & {"prompt", "completion"} else None))
    if "chosen" in fields or "rejected" in fields:
        _check_preference(fields, dict(named), mapped, marks)
    list_marks = marks.of_row(record)
    # Files that mix shapes leave the other shapes' columns empty, so what is filled in decides first.
    shape = forced or shape_of(filled) or shape_of(fields) or shape_of(dict(named))
    if not shape:
        for key, value in record.items():
            first = value[0] if isinstance(value, list) and value else None
            if isinstance(first, dict) and shape_of_columns(first) and not is_messages(first):
                raise UserError(f"the rows are wrapped in an object, under {key!r}; save that list alone")
        raise UserError(unknown_shape(record))
    if shape == "input_ids":
        return _sample(fields, list_marks)
    if shape == "pair" and "messages" in fields:  # as context, where no other column is the whole prompt
        asked = {"prompt", "input", "context"} & {*filled}
        if asked & mapped.keys() or (asked and not fields.keys() & {"chosen", "rejected"}):
            del fields["messages"]
    if shape == "text":
        _mask_turns([], list_marks)
        content: Chat | Pair | Text = Text(as_text(fields.get("text"), "the text"))
    else:
        content = _chat_or_pair(fields, shape, source, marks, list_marks)
    if forced:
        return content
    ends_with_user = isinstance(content, Chat) and content.messages[-1]["role"] == "user"
    if ends_with_user and (answers := [key for key in record if _CANDIDATE.fullmatch(key) and record[key]]):
        raise UserError(_PREFERENCE % " or ".join(answers))
    for name in filled:
        if name in _UNUSED_FIELDS[shape] and not _is_redundant(name, fields[name], content):
            raise UserError(
                f"the columns {list(record)} fit more than one shape, and the {name} would be left out; "
                "name those to use in the source, as in `columns: {messages: COLUMN}`, `{text: COLUMN}` or "
                "`{prompt: COLUMN, context: COLUMN, completion: COLUMN}`"
            )
    return content


def to_preference(record: dict[str, Any], source: Source, marks: Marks) -> Preference:
    """The two answers of a record, each after the prompt. Raises UserError as `to_content` does."""
    record = _to_known_columns(record, {column for _, column in marks.mapping})
    named = name_columns(tuple(record), marks.mapping)
    fields, names = find_fields(record, named), dict(named)
    better = next(filter(names.__contains__, ("chosen", "completion", "messages")), None)
    answers: list[Any] = [fields.get(better or ""), fields.get("rejected")]
    if better == "completion" and "rejected" not in names and _is_two_texts(answers[0]):  # LLaMA-Factory's
        answers = fields[better]
    elif not better or "rejected" not in names:
        raise UserError(
            f"the columns {[column[:40] for column in record][:30]} hold no chosen and rejected answer. Map "
            "yours in the source, as in `columns: {prompt: COLUMN, chosen: COLUMN, rejected: COLUMN}`"
        )
    # The answers are hidden from the marks, since an answer such as "No" would pass for a flag.
    marks.seen.update(columns := {column for name, column in named if name in ("chosen", "rejected")})
    masks = marks.of_row({key: record[key] for key in record if key not in columns})
    chosen, rejected = ("" if is_empty(answer) else answer for answer in answers)
    if start := implied_prompt(names, chosen, rejected):  # It ends in mid-text, so it takes no template.
        fields, source = fields | {"prompt": start}, replace(source, use_template=False)
        chosen, rejected = chosen[len(start) :], rejected[len(start) :]
    chats = read_preference(fields, chosen, rejected, marks)
    return Preference(*(_chat_or_pair(fields, "pair", source, marks, masks, chat) for chat in chats))


def _is_two_texts(value: Any) -> bool:
    return isinstance(value, list) and list(map(type, value)) == [str, str]


def _to_known_columns(record: dict[str, Any], mapped: Collection[str]) -> dict[str, Any]:
    """Rewrite a nested or provider-specific row with the known columns. A new row shape is a case here.

    `mapped` are the columns that the source's `columns` names. `record` itself must not be changed.
    """
    given, contents = record.get("input"), record.get("contents")
    if "preferred_output" in record and isinstance(given, str) and re.match(r'\{\s*"messages"', given):
        given = parse_json(given, "the input")  # as it is in CSV
    if isinstance(given, dict) and "messages" in given:  # OpenAI's preference format
        return record | {"input": None} | given
    if isinstance(contents, str) and not contents.startswith("[") and "contents" not in mapped:
        return {"contents (text)" if key == "contents" else key: value for key, value in record.items()}
    if given and (is_messages(given) or is_messages(record.get("output"))):  # OpenAI's Responses
        settings = [key for key in ("text", "reasoning") if _SETTING.match(str(record.get(key)))]
        record = {key: value for key, value in record.items() if key in mapped or key not in settings}
        if not record.get("system") and "instructions" not in mapped:
            record["system"] = record.pop("instructions", None)
        if not mapped and not shape_of_columns([key for key, value in record.items() if value]):
            record["messages"] = record.pop("input")
    return record


def _check_preference(fields: Fields, named: dict[str, str], mapped: dict[str, str], marks: Marks) -> None:
    """Refuse a row with a chosen and a rejected answer, unless the source says which column to train."""
    for name in ("chosen", "rejected"):
        is_mark = "completion" in fields.keys() - mapped and as_flag(fields.get(name)) is not None
        if is_mark or is_empty(fields.get(name)):
            fields.pop(name, None)
    is_pair = "rejected" in fields or ("chosen" in fields and "completion" not in fields)
    if is_pair and not mapped.keys() & {"completion", "text"}:
        chat = read_messages(fields.get("messages"), "the chat", marks) if "messages" in mapped else []
        if not (chat and chat[-1]["role"] in ANSWER_ROLES):
            column = named.get("chosen") or named.get("completion") or named.get("messages", "COLUMN")
            raise UserError(_PREFERENCE % column)


def _is_redundant(name: str, value: Any, content: Chat | Pair | Text) -> bool:
    """Whether a field only repeats a piece of the conversation or, as `text`, renders all of it."""
    if isinstance(content, Chat):
        texts = [m["content"] for m in content.messages if name != "completion" or m["role"] == "assistant"]
    else:
        texts = [content.prompt, content.answer] if isinstance(content, Pair) else []
    piece = str(value).strip()
    renders = name == "text" and all(line.strip() in piece for text in texts for line in text.splitlines())
    return renders or is_empty(value) or any(piece in text for text in texts)


def _chat_or_pair(
    fields: Fields, shape: str, source: Source, marks: Marks, masks: ListMarks, read: Sequence[Message] = ()
) -> Chat | Pair:
    """`read` is the row's messages, if they have been read already."""
    if fields.get("images"):
        raise UserError(
            "the row has an image, audio or video, and only text can be trained; "
            "to do without it, set `columns: {images: ''}` in the source"
        )
    if own_system := fields.get("system"):
        if isinstance(own_system, str) and _PARTS_AS_JSON.match(own_system):
            own_system = parse_json(own_system, "the system prompt")
        own_system = plain_text(own_system, "the system prompt", marks)
    system = own_system or (source.system_prompt and as_text(source.system_prompt, "`system_prompt`"))
    options = source.chat_template_kwargs or None
    if own_options := fields.get("chat_template_kwargs"):
        options = template_options((options or {}) | as_object(own_options, "chat_template_kwargs"))
    if read:
        pieces = list(read)
    elif shape == "messages":
        pieces = read_messages(fields.get("messages"), "the chat", marks)
    elif not masks and _is_plain_pair(fields):
        answer = as_text(fields.get("completion"), "the answer")  # a fast path for the usual pair
        return Pair(prompt_text(fields), answer, system, source.use_template, options)
    else:
        pieces = [message for side in read_pair(fields, marks) for message in side]
    if masks:
        _mask_turns(pieces, masks)
    messages, tools = join_turns(pieces), fields.get("tools")
    if not tools and fields.get("tool_config"):
        tools = as_object(fields["tool_config"], "toolConfig").get("tools")
    tools = (tools and read_tools(tools)) or None
    if shape == "pair" and not tools and [(m["role"], len(m)) for m in messages] == _PLAIN_PAIR:
        return Pair(messages[0]["content"], messages[1]["content"], system, source.use_template, options)
    if not messages:
        raise UserError("the chat has no messages")
    if not source.use_template:
        raise UserError("only a prompt and an answer can be joined without a template; unset `use_template`")
    if messages[0]["role"] in ("system", "developer"):
        if own_system and own_system != messages[0]["content"]:
            raise UserError("the system column differs from the chat's own system message; remove one")
    elif system:
        messages.insert(0, {"role": "system", "content": system})
    return Chat(messages, tools, options)


def _is_plain_pair(fields: Fields) -> bool:
    all_text = {"prompt"} <= fields.keys() <= _PLAIN_FIELDS and {*map(type, fields.values())} == {str}
    return all_text and not TRANSCRIPT.match(fields.get("completion", ""))


def _mask_turns(messages: list[Message], list_marks: ListMarks) -> None:
    """Set weight 0 where a flag is false. There is one for each message, non-system message or answer."""
    for column, flags in list_marks.items():
        non_system = [message for message in messages if message["role"] not in ("system", "developer")]
        answers = [message for message in messages if message["role"] in ANSWER_ROLES]
        marked = next((turns for turns in (messages, non_system, answers) if len(turns) == len(flags)), None)
        if marked is None:
            raise UserError(
                f"{column} has {len(flags)} values for {len(messages)} messages; give one for each message "
                f"or each answer, or set `marks: {{{column}: unread}}` in the source"
            )
        for message, trained in zip(marked, flags, strict=True):
            message.update({} if trained else {"weight": 0})


def _sample(fields: Fields, list_marks: ListMarks) -> Sample:
    ids = _integers(fields.get("input_ids"), "input_ids")
    lists = {name: _integers(fields[name], name) for name in _PER_TOKEN if name in fields}
    lists |= {f"the mark {column}": np.array(flags) for column, flags in list_marks.items()}
    for name, values in lists.items():
        if len(values) != len(ids):
            raise UserError(f"{name} has {len(values)} values for {len(ids)} input_ids; give one for each")
    labels, positions = lists.pop("labels", ids), lists.pop("position_ids", np.arange(len(ids)))
    real, trained = lists.get("attention_mask", np.ones_like(ids)) == 1, labels != _UNTRAINED_LABEL
    for name, mask in lists.items():
        if (mask >> 1).any():
            raise UserError(f"{name} should hold only 0 and 1")
        trained &= mask == 1
    if (labels != ids)[trained].any():
        raise UserError("each label should be its own token or -100; packtune shifts them, so do not")
    several = len(as_list(fields.get("seq_lengths", []), "seq_lengths")) > 1
    if several or (np.diff(positions[real]) < 1).any() or (np.diff(np.flatnonzero(real)) > 1).any():
        raise UserError("the row is already packed, or has padding inside; give each sample a row of its own")
    ids, trained = ids[real], trained[real]
    if ((ids < 0) | (ids >= 2**31)).any():
        raise UserError(f"input_ids should be token ids, but run from {ids.min()} to {ids.max()}")
    trained[:1] = False
    return Sample(ids.astype(np.int32), trained)


def _integers(value: Any, name: str) -> NDArray[np.int64]:
    values = as_list(value, name)
    if not set(map(type, values)) <= {int, bool} or (array := np.array(values)).dtype.kind == "O":
        raise UserError(f"{name} should be a flat list of whole numbers")
    return array.astype(np.int64)
