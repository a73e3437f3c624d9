"""Read YAML and `key=value` overrides into plain data, and write settings back as YAML.

Values are read as text, for the type that their key declares to convert. YAML's own guesses would turn the
folder `007` into 7 and the answer `no` into false, and leave `1e-5` a string.
"""

import re
from collections.abc import Iterator
from enum import Enum
from itertools import chain, islice
from pathlib import Path
from typing import Any

import yaml

from packtune.errors import UserError

NULLS = ("null", "Null", "NULL", "None")
TAG = "tag:yaml.org,2002:"
MAX_BYTES, MAX_VALUES, MAX_DEPTH = 2**20, 10_000, 20
TOO_LARGE = f"is too large. A config holds at most 1 MiB and {MAX_VALUES:,} values, with aliases written out."
TOO_DEEP = f"nests more than {MAX_DEPTH} levels deep, or has an alias inside its own anchor."


class TextLoader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012
    yaml_constructors = dict(yaml.SafeLoader.yaml_constructors)  # noqa: RUF012
    values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.values += 1
        if self.values > MAX_VALUES:  # Parsing is slow, so stop early.
            raise OverflowError
        return super().compose_node(parent, index)

    def construct_document(self, node: yaml.Node) -> Any:
        values = [each.value for each in islice(walk(node), MAX_VALUES + 1)]
        # omegaconf parses any text that holds `${`, slowly, so such text counts 16 times.
        size = sum(len(value) * (16 if "${" in value else 1) for value in values)
        if len(values) > MAX_VALUES or size > MAX_BYTES:
            raise OverflowError
        return super().construct_document(node)


def walk(node: yaml.Node, level: int = 1) -> Iterator[yaml.Node]:
    """Each node, again for each alias of it. A key that a mapping has twice is refused."""
    if level > MAX_DEPTH:
        raise RecursionError
    yield node
    is_mapping, seen = isinstance(node, yaml.MappingNode), set()
    for key, _ in node.value if is_mapping else []:
        if (name := key.value if isinstance(key.value, str) else key) in seen:
            raise yaml.MarkedYAMLError(problem=f"{name} is given twice", problem_mark=key.start_mark)
        seen.add(name)
    if not isinstance(node, yaml.ScalarNode):
        for child in chain(*node.value) if is_mapping else node.value:
            yield from walk(child, level + 1)


class TextDumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        quote = '"' if text in NULLS or not text.isprintable() else None
        return self.represent_scalar(f"{TAG}str", text, style=quote)


TextLoader.add_implicit_resolver(f"{TAG}null", re.compile(f"({'|'.join(NULLS)}|~|)$"), None)
TextLoader.add_implicit_resolver(f"{TAG}merge", re.compile("<<$"), None)
for name in ("bool", "int", "float", "timestamp", "binary", "set", "omap", "pairs"):  # as in `!!float 1e-5`
    TextLoader.yaml_constructors[TAG + name] = TextLoader.construct_yaml_str
TextDumper.add_representer(str, TextDumper.represent_text)
for kind in (str, Path):
    TextDumper.add_multi_representer(kind, lambda dumper, text: dumper.represent_text(str(text)))
TextDumper.add_multi_representer(Enum, lambda dumper, member: dumper.represent_text(member.name))


def parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, TextLoader)
    except (OverflowError, RecursionError) as error:
        raise UserError(f"{origin} {TOO_LARGE if isinstance(error, OverflowError) else TOO_DEEP}") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line = f", line {mark.line + 1}" if mark and isinstance(text, bytes) else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        advice = "Give each key once, use no tabs or non-breaking spaces, and 'quote' text with punctuation."
        raise UserError(f"{origin}{line}: {cause}. {advice}") from error
    except (yaml.YAMLError, ValueError) as error:  # ValueError: an escape past the end of Unicode
        raise UserError(f"{origin} is not UTF-8 text. Save it as UTF-8.") from error


def read_yaml(file: Path) -> list[tuple[str, Any]]:
    if file.stat().st_size > MAX_BYTES:
        raise UserError(f"{file} {TOO_LARGE}")
    settings = parse_yaml(file.read_bytes(), str(file)) or {}
    if not isinstance(settings, dict):
        raise UserError(f"{file} must hold `key: value` lines. `packtune cp quickstart .` gives an example.")
    return list(settings.items())


def parse_override(override: str) -> tuple[str, Any]:
    """Split `key=value`. The value is text as typed, unless it is null or in brackets, braces or quotes."""
    key, _, value = override.partition("=")
    if not key or not value:
        advice = "Write key=value with no spaces, key=null to unset, or --config FILE for a file."
        raise UserError(f"{override!r} is not a setting. {advice}")
    is_yaml = value in NULLS or value[0] + value[1:][-1:] in ("[]", "{}", "''", '""')
    return key, parse_yaml(value, override) if is_yaml else value


def dump_yaml(settings: dict[str, Any]) -> str:
    return yaml.dump(settings, Dumper=TextDumper, sort_keys=False, allow_unicode=True)
