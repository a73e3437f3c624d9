"""Check single values of a row: text, lists and JSON. A bad one raises UserError."""

import json
import re
import reprlib
from collections import Counter
from datetime import date
from decimal import Decimal
from functools import lru_cache
from typing import Any

from packtune.errors import UserError

MAX_CHARACTERS = 32_000_000
MAX_DEPTH = 100
TOO_LARGE = f"the row has over {MAX_CHARACTERS:,} characters; split it"
TOO_DEEP = f"the row is nested over {MAX_DEPTH} levels deep; flatten it"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise UserError(f"the key {repeated!r} is given twice; remove one")
    return found


class _Float(float):
    """A number that prints as it was written: 1.50, not 1.5."""

    def __init__(self, digits: str) -> None:
        self.digits = digits

    def __str__(self) -> str:
        return self.digits


# orjson would round long numbers and keep the last of two equal keys. pandas writes NaN for "no value".
_DECODER = json.JSONDecoder(
    object_pairs_hook=_without_repeats,
    parse_float=_Float,
    parse_constant=lambda name: None if name == "NaN" else _Float(name),
    strict=False,
)
# A weight that is NaN may be an advantage of 0 / 0. It must not pass for no weight, which is 1.
_NAN_WEIGHT = re.compile(r'([{,]\s*"weight"\s*:\s*)NaN')


def parse_json(text: str, what: str) -> Any:
    """The value of a JSON `text`, within the limits on size and nesting."""
    if len(text) > MAX_CHARACTERS:
        raise UserError(TOO_LARGE)
    try:
        value = _DECODER.decode(_NAN_WEIGHT.sub(r'\1"NaN"', text) if "NaN" in text else text)
        if text.count("[") + text.count("{") > MAX_DEPTH and _depth(value) > MAX_DEPTH:
            raise RecursionError
    except json.JSONDecodeError as error:
        raise UserError(f"{what} is not valid JSON: {json_fault(error)}") from None
    except (RecursionError, ValueError) as error:
        raise UserError(TOO_DEEP if isinstance(error, RecursionError) else str(error)) from None
    return value


def _depth(value: Any) -> int:
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + max([_depth(item) for item in inside if isinstance(item, (dict, list))], default=0)


def json_fault(error: json.JSONDecodeError) -> str:
    return f"{error.msg.removesuffix(' at')} near {error.doc[max(error.pos - 20, 0) : error.pos + 20]!r}"


def as_text(value: Any, what: str) -> str:
    """A string as it is, and a number, date or truth value as its text."""
    if isinstance(value, str):
        if len(value) > MAX_CHARACTERS:
            raise UserError(TOO_LARGE)
        try:
            if not value.isascii():
                value.encode()
        except UnicodeEncodeError as error:  # undecodable bytes are read as lone surrogates
            near = value[max(error.start - 20, 0) : error.start + 20]
            raise UserError(f"{what} is not valid UTF-8 near {near!r}; save the file as UTF-8") from None
        return value
    if isinstance(value, (int, float, Decimal, date)):
        return json.dumps(value) if isinstance(value, bool) else str(value)
    if value is None:
        raise UserError(f"{what} has no value; fill it in")
    raise UserError(f"{what} should be text, not {reprlib.repr(value)}; write it as one string")


def as_object(value: Any, what: str) -> dict[str, Any]:
    """An object, given as one or as JSON text, which some exports encode twice."""
    while isinstance(value, str):
        value = parse_json(value, what)
    if not isinstance(value, dict):
        raise UserError(f"{what} should be an object, {{...}}, not {reprlib.repr(value)}")
    return value


def as_list(value: Any, what: str) -> list[Any]:
    """A list, given as one, as its only object, or as JSON text."""
    while isinstance(value, str):
        value = parse_json(value, what)
    if not isinstance(value, (list, dict)):
        raise UserError(f"{what} should be a list, [...], not {reprlib.repr(value)}")
    return value if isinstance(value, list) else [value]


def to_json(value: Any, what: str) -> str:
    return as_text(json.dumps(value, ensure_ascii=False, default=lambda item: as_text(item, what)), what)


def is_empty(value: Any) -> bool:
    """Null and the like, but not the number 0."""
    return not value and not isinstance(value, (int, float, Decimal))


@lru_cache(maxsize=1024)
def snake_case(name: str) -> str:
    """The one spelling of a name: `System Prompt`, `system-prompt` and `systemPrompt` are `system_prompt`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|-", " ", name.strip('\ufeff "'))
    return "_".join(words.lower().split())


def name_table(**synonyms: str) -> dict[str, str]:
    """From each name, and from the synonyms that are listed for it, to that name."""
    return {other: name for name, others in synonyms.items() for other in (name, *others.split())}
