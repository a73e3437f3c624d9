"""Render a chat template as transformers does."""

import json
import textwrap
from copy import copy
from datetime import datetime
from typing import Any, NoReturn, Self

import jinja2
from jinja2.ext import Extension

from packtune.data.chat.sandbox import RunawayTemplateError, Sandbox, render_with_limits
from packtune.data.rows import Message
from packtune.errors import UserError

Tools = list[dict[str, Any]] | None
Options = dict[str, Any]  # transformers' chat_template_kwargs

THINK, END_THINK = "<think>", "</think>"
NO_THINK = "/no_think"  # Nemotron Nano v2 takes this option from a message's text, and removes it there
MAX_SOURCE = 1_000_000  # characters


class TemplateError(UserError):
    """The template cannot express this chat."""


class ChatTemplate:
    """`sources` holds Jinja text by name: "default", and perhaps "tool_use" for chats with tools."""

    def __init__(self, sources: dict[str, str], special_tokens: dict[str, str], now: datetime) -> None:
        self.source, self.options = "".join(sources.values()), Options()
        if "default" not in sources:
            raise TemplateError(f"none of the chat templates ({', '.join(sources)}) is named default")
        if len(self.source) > MAX_SOURCE:
            raise TemplateError(f"the chat template has over {MAX_SOURCE:,} characters")
        tags: list[Any] = [_GenerationTag, "jinja2.ext.loopcontrols"]
        jinja = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=tags)
        jinja.filters["tojson"] = _to_json
        jinja.globals.update(special_tokens, documents=None, raise_exception=_raise)
        jinja.globals["strftime_now"] = now.strftime
        try:
            self._plain = self._with_tools = jinja.compile_with_limits(sources["default"])
            if "tool_use" in sources:
                self._with_tools = jinja.compile_with_limits(sources["tool_use"])
        except jinja2.TemplateSyntaxError as error:
            fault = f"line {error.lineno}: {error}"
            raise TemplateError(f"the chat template is not valid Jinja ({fault})") from error
        except (RecursionError, SyntaxError, MemoryError) as error:  # the limits of Python's own compiler
            raise TemplateError("the chat template nests too deeply") from error

    def with_options(self, options: Options) -> Self:
        """This template, with `options` overriding its own."""
        if taken := options.keys() & {"messages", "tools", "add_generation_prompt", "continue_final_message"}:
            raise TemplateError(f"chat_template_kwargs cannot set {min(taken)}")
        template = copy(self)
        template.options = self.options | options
        return template

    def render(self, messages: list[Message], tools: Tools = None, *, prompt: bool = False) -> str:
        if self.options.get(NO_THINK):
            messages = _with_no_think(messages)
        variables = {**self.options, "messages": messages, "tools": tools, "add_generation_prompt": prompt}
        try:
            return render_with_limits(self._plain if tools is None else self._with_tools, variables)
        except RunawayTemplateError:
            raise
        except MemoryError:
            raise RunawayTemplateError("the chat template builds a value that fills the memory") from None
        except RecursionError:
            raise TemplateError("the chat template nests too deeply") from None
        except Exception as error:  # a template is a program, and can fail in any way
            fault = textwrap.shorten(str(error), 300) or type(error).__name__
            raise TemplateError(f"the chat template refuses the chat ({fault})") from error


def _with_no_think(messages: list[Message]) -> list[Message]:
    if any("/think" in message["content"] for message in messages if message["role"] in ("system", "user")):
        return messages  # a /think in the chat overrides the option
    return [{**m, "content": NO_THINK + m["content"]} if m["role"] == "user" else m for m in messages]


class _GenerationTag(Extension):
    """Accepts transformers' `{% generation %}` blocks. Masks do not depend on them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
