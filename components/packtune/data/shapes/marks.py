"""Marks: the keys and columns by which a file says that a row, a message or a part is not to be trained."""

import re
import reprlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from math import prod
from numbers import Number
from typing import Any

from packtune.data.shapes.columns import ColumnMap, name_columns
from packtune.data.shapes.values import as_object, is_empty, parse_json, snake_case
from packtune.errors import LARGEST, UserError

# The first pattern that matches a key gives its meaning. `train`: false is not trained. `skip`: true is not.
# `label`, `good` and `bad` may also hold something else, such as a class or an answer, and are then no marks.
# `weight` is as `train`, but a number other than 0 scales the loss.
_MEANINGS = {
    "train": r"(is_|should_|do_)?(train|trained|training|trainable|learn|supervised?)|train_on(_turn)?"
    r"|((step|turn|message)_)?loss(_mask|_scale)?s?|(.*_)?weights?|(train|completion|assistant)_masks?"
    r"|(has|use|compute|calculate|include_in)_loss|kto(_tag|_label)?",
    "skip": r"(is_)?masked|(no|skip|ignore|exclude_from)_(loss|train|training|grad)|do_not_train",
    "label": r"(binary_)?labels?",
    "good": r"(is_)?(desirable|desired|good|chosen|preferred|liked)|thumbs_up",
    "bad": r"(is_)?(undesirable|undesired|unwanted|bad|rejected|disliked)|thumbs_down",
    "spans": r"train(ing)?_details?",
    "unread": r"(attention|special_tokens)_mask|(eval|val|test|avg|mean|token)_loss"
    r"|(train|training|weight)_(id|idx|index|step|epoch|count|size|class|kg|lb)",
    "unclear": r"(.*_)?(loss|(un)?mask(s|ed|ing)?|(un)?train(ed|ing|able)?|weights?|learn(able)?|kto)(_.*)?"
    r"|(is_|should_)?(ignored?|skip|skipped|excluded?|context_only)(_turn|_message)?|is_(context|target)",
}
_TRAINED_IF = {"weight": True, "train": True, "label": True, "good": True, "skip": False, "bad": False}
_TRUE = "1 true t yes y on good correct desirable desired chosen accept accepted like liked thumbs_up"
_FALSE = "0 false f no n off bad incorrect wrong undesirable undesired unwanted reject rejected thumbs_down"
_FLAGS: dict[Any, bool] = dict.fromkeys([1, *_TRUE.split()], True)
_FLAGS |= dict.fromkeys([0, -1, -100, *_FALSE.split(), "dislike", "disliked"], False)
_ONLY_A_MARK = re.compile(r"kto|(no|not|skip|ignore|from)_(loss|train)|loss_(mask|scale)")
# A value that says which turns to train, such as `mask: Assistant`.
_TURNS = re.compile(r"(\W*(system|user|human|assistant|gpt|model|bot|tool|none|last\w*)\b)+\W*")
# A number, or what stands for one in a spreadsheet, such as (1.5), 1.5- or #DIV/0!.
_NUMBER = re.compile(r"(?i)[-+\u2212(]?([\d.,\uff0e]+(e[-+]?\d+)?[-%)]?|inf(inity)?|nan|#[a-z/0]+!|#n/a)")
_METADATA = {"metadata", "Metadata", "meta", "extra", "extra_info", "additional_kwargs"}


class UnwantedRow(UserError):
    """The file marks the whole row as not to be trained."""


@lru_cache(maxsize=1024)
def _usual_meaning(key: str) -> str:
    if snake_case(key) == "weight":
        return "weight"
    name = snake_case(key.rpartition(".")[2])
    return next((meaning for meaning, keys in _MEANINGS.items() if re.fullmatch(keys, name)), "unread")


def as_flag(value: Any) -> bool | None:
    if isinstance(value, str):
        return _FLAGS.get(value[:20].strip().lower().replace(" ", "_").replace("-", "_"))
    return _FLAGS.get(value) if isinstance(value, Number) else None


def with_metadata(given: dict[str, Any]) -> dict[str, Any]:
    """`given`, and what its metadata holds, under keys such as `metadata.weight`."""
    for key in sorted(_METADATA.intersection(given)):
        with suppress(UserError):
            given = given | {f"{key}.{name}": value for name, value in as_object(given[key], key).items()}
    return given


@lru_cache(maxsize=256)
def _mark_columns(columns: tuple[str, ...], mapping: ColumnMap, declared: tuple[str, ...]) -> list[str]:
    """Those of a row's columns that may be marks."""
    named = dict(name_columns(columns, mapping))
    usual = dict(name_columns(columns, ())) | named
    content = {named.get(name) for name, _ in mapping if name != "completion_mask"}
    if "input_ids" in named:
        content |= {named.get("labels"), named.get("completion_mask")}
    if _usual_meaning(named.get("completion", "")) in ("good", "bad"):  # then these hold the other answer
        content |= {named.get("chosen"), named.get("rejected")}
    # A label judges an answer. Beside a document, or an answer such as `label_text`, it is a class.
    answer, is_tokens = usual.get("completion") or usual.get("messages"), "input_ids" in named
    is_judged = not snake_case(answer).startswith("label") if answer else is_tokens and "text" not in named
    no_marks = ("unread",) if is_judged else ("unread", "label")
    marks = [c for c in columns if snake_case(c) in declared or _usual_meaning(c) not in no_marks]
    return [column for column in marks if column not in content]


class Marks:
    """Reads one file's marks. `declared` is the source's `marks`. Other keys and columns go into `seen`."""

    def __init__(
        self, declared: Mapping[str, str], mapping: ColumnMap, seen: set[str], is_class: Callable[[str], bool]
    ) -> None:
        masks = {column: "train" for name, column in mapping if name == "completion_mask"}
        self.declared = {snake_case(key): meaning for key, meaning in {**masks, **declared}.items()}
        self.mapping, self.seen, self.is_class = mapping, seen, is_class

    def meaning(self, key: str) -> str:
        return self.declared.get(snake_case(key)) or _usual_meaning(key)

    def of_row(self, record: dict[str, Any]) -> dict[str, list[bool]]:
        """The columns that mark each turn or token. Raises UnwantedRow for a mark against the whole row."""
        flat, found = record if _METADATA.isdisjoint(record) else with_metadata(record), {}
        for column in _mark_columns(tuple(flat), self.mapping, tuple(self.declared)):
            trained = self._read(column, flat[column], on_row=True)
            if trained is False and not (self.meaning(column) == "label" and self.is_class(column)):
                raise UnwantedRow(
                    f"it is marked `{column}: {reprlib.repr(flat[column])}`; "
                    f"if that is no mark, set `marks: {{{column}: unread}}` in the source"
                )
            if trained or is_empty(flat[column]):
                found[column] = trained
        if not found:
            self.seen.update(record)
            return {}
        self.seen.update(record.keys() - (found.keys() - dict(self.mapping).values()))
        return {column: flags for column, flags in found.items() if isinstance(flags, list)}

    def row_weight(self, record: dict[str, Any]) -> float:
        flat = record if _METADATA.isdisjoint(record) else with_metadata(record)
        columns = _mark_columns(tuple(flat), self.mapping, tuple(self.declared))
        for column in columns:  # A NaN is read as null, and an unknown advantage must not count as 1.
            is_declared = self.declared.get(snake_case(column)) == "weight"
            if is_declared and self._read(column, flat[column], on_row=True) is None:
                raise UserError(f"the weight in {column} is missing or not a number; fill it in")
        return prod(self._scale(column, flat[column]) or 1 for column in columns) if columns else 1

    def weight(self, given: dict[str, Any], place: str) -> float | None:
        """The weight by the marks among the keys of a message or part, or None if it has no mark."""
        flat = with_metadata(given)
        found = {key: self._read(key, value, on_row=False) for key, value in flat.items()}
        self.seen.update(f"{k} (in {place})" for k in given if found[k] is None and not is_empty(given[k]))
        weights = [self._scale(key, flat[key]) or on is True for key, on in found.items() if on is not None]
        if place == "parts" and not {0, 1}.issuperset(weights):
            raise UserError("a part's weight is 0 or 1; give any other weight to its whole message")
        return prod(weights) if weights else None

    def _scale(self, key: str, value: Any) -> float | None:
        """The number in a `weight`, if it is one. -100 is the usual mark for what is not trained."""
        if self.meaning(key) != "weight" or not _NUMBER.fullmatch(text := str(value).strip()):
            return None
        with suppress(ValueError):
            if abs(number := float(text)) <= LARGEST:
                return None if number == -100 else number
        raise UserError(
            f"`{key}: {reprlib.repr(value)}` is not a weight, such as 0.5 or -2; write it so, or if it is "
            f"not to scale the loss, set `marks: {{{key}: unread}}` in the source"
        )

    def _read(self, key: str, value: Any, on_row: bool) -> bool | list[bool] | None:
        """Whether to train, or on a row a list of that for each turn. None if this is no mark."""
        if (meaning := self.meaning(key)) == "unread" or is_empty(value):
            return None
        if (scale := self._scale(key, value)) is not None:
            return scale != 0
        with suppress(UserError):  # in CSV, numbers and lists are text
            value = parse_json(value.lower(), key) if isinstance(value, str) else value
        flags = [as_flag(item) for item in (value if isinstance(value, list) else [value])]
        if None in flags:
            if meaning in ("label", "good", "bad") or (on_row and _is_data(key, value)):
                return None
        elif meaning in _TRAINED_IF and not isinstance(value, list):
            return flags[0] == _TRAINED_IF[meaning]
        elif meaning in ("weight", "train", "skip") and on_row:  # A list of labels may be the row's classes.
            return [flag == _TRAINED_IF[meaning] for flag in flags]
        raise UserError(
            f"`{key}: {reprlib.repr(value)}` may mark text as not to be trained, but is not clear; a mark "
            f"is one 0 or 1, and the source can say `marks: {{{key}: train}}` if 0 or false means not "
            "trained, `skip` if 1 or true does, or `unread` if it is no mark"
        )


def _is_data(key: str, value: Any) -> bool:
    """Whether a column that holds no flag is ordinary data, as are `loss: 0.7` and `training: 2 years`."""
    name, text = snake_case(key), str(value).lower()
    if _ONLY_A_MARK.search(name) or (isinstance(value, Number) and text.startswith("-")):
        return False
    if isinstance(value, list) and not all(isinstance(item, str) for item in value):
        return False
    # NeMo writes `mask: User`, which asks for what packtune does by default.
    return (name, text) == ("mask", "user") or not _TURNS.fullmatch(text[:100])
