"""Learn how a template writes chats, by rendering dummy ones."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from os.path import commonprefix
from typing import Any, NamedTuple

from packtune.data.chat.template import END_THINK, NO_THINK, THINK, ChatTemplate, TemplateError
from packtune.data.rows import Message
from packtune.data.tokens.encoder import any_of

# The options by which templates switch thinking, each with its values for on and off.
THINKING_SWITCHES: dict[str, tuple[Any, Any]] = {
    "enable_thinking": (True, False),
    "thinking": (True, False),
    "thinking_mode": ("enabled", "disabled"),
    "thinking_budget": (-1, 0),
    "reasoning_effort": ("high", "none"),
    NO_THINK: (False, True),
}
ASK = {"role": "user", "content": "QUESTION"}
ANSWER = {"role": "assistant", "content": "ANSWER"}
REPLY = {"role": "tool", "content": "REPLY", "tool_call_id": "call00000", "name": "tool"}


class CallTraits(NamedTuple):
    stop: str  # the token that ends an answer with tool calls
    string_arguments: bool = False  # a call's arguments must be JSON text
    needs_reply: bool = False  # a call is written whole only once its reply follows
    reply_markers: frozenset[str] = frozenset()  # the added tokens that frame a tool's reply


class TemplateTraits(NamedTuple):
    answer_stop: str  # the token that ends an answer
    stop_opens_next_turn: bool  # the template writes nothing after the last answer
    calls: CallTraits
    switches: dict[str, tuple[Any, Any]]  # the entries of THINKING_SWITCHES that the template follows
    reasoning_in_field: bool  # a think block left in the text would follow the template's own, empty one
    markers: frozenset[str]  # the added tokens that frame turns
    chat_starts: list[str]  # what comes before the first message, without and with a system prompt
    answer_opener: str  # what always comes between a question and its answer
    answer_ending: str  # what follows an answer, up to and including the stop token


def dummy_tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}


def dummy_call(name: str, arguments: Any) -> dict[str, Any]:
    return {"type": "function", "id": "call00000", "function": {"name": name, "arguments": arguments}}


def learn_traits(template: ChatTemplate, added_tokens: Collection[str], eos: str) -> TemplateTraits:
    """Raises `TemplateError` for a template under which no chat can be trained."""
    token = any_of(name for name in added_tokens if name.strip())
    prompt, whole = _probe(template, ASK), _probe(template, ASK, ANSWER)
    later = _probe(template, ASK, ANSWER, ASK)
    if "QUESTION" not in prompt or "ANSWER" not in whole:
        raise TemplateError("the chat template leaves out the text of messages")

    ending, following = whole.rpartition("ANSWER")[2], later.rpartition("ANSWER")[2]
    closers = token.findall(ending)
    if not following.startswith(ending.rstrip()):  # the rest closes the whole chat, as Phi's EOS does
        closers = closers[:1]
    if closers:
        stop = eos if eos in closers else closers[-1]
    elif not ending.strip() and (opener := token.match(following.lstrip())):
        stop = opener[0]
    else:
        raise TemplateError(
            f"the chat template ends an answer with {ending!r}, which holds none of the tokenizer's special "
            "tokens, so the model could not learn to stop (is the template another model's?)"
        )
    generation_prefill(template)  # raises if an answer cannot follow its prompt

    calls = _learn_calls(template, token, stop, closes_turns=bool(closers))
    switches = {name: values for name, values in THINKING_SWITCHES.items() if _follows_switch(template, name)}
    doubled, with_system = False, ""
    with suppress(TemplateError):
        thinker = template.with_options({name: switches[name][0] for name in list(switches)[:1]})
        thought = _probe(thinker, ASK, {**ANSWER, "content": f"{THINK}THOUGHT{END_THINK}ANSWER"})
        doubled = thought.rpartition("QUESTION")[2].count(END_THINK) > 1
    with suppress(TemplateError):
        with_system = _probe(template, {"role": "system", "content": "RULES"}, ASK)
    asked, answered = prompt.rpartition("QUESTION")[2], later.partition("QUESTION")[2]
    markers = {*token.findall(whole + later + with_system), stop, calls.stop} - {THINK, END_THINK}
    return TemplateTraits(
        answer_stop=stop,
        stop_opens_next_turn=not closers,
        calls=calls,
        switches=switches,
        reasoning_in_field=doubled,
        markers=frozenset(markers),
        chat_starts=[prompt.partition("QUESTION")[0], with_system.partition("RULES")[0]],
        answer_opener=_shared_start(asked, answered).partition(THINK)[0],
        answer_ending=ending.partition(stop)[0] + stop,
    )


@lru_cache(256)
def generation_prefill(template: ChatTemplate) -> str:
    """The end of the generation prompt that a finished turn lacks, such as an opening think tag."""
    prompt, whole = (_probe(template, *chat).rpartition("QUESTION")[2] for chat in ([ASK], [ASK, ANSWER]))
    if whole.startswith(prompt.rstrip()):
        return ""
    shared = len(_shared_start(prompt, whole))
    if whole[shared:].partition("ANSWER")[0].strip() not in ("", END_THINK):
        raise TemplateError(f"the chat template asks for an answer with {prompt!r}, but writes {whole!r}")
    return prompt[shared:]


def _probe(template: ChatTemplate, *messages: Message) -> str:
    """The render of `messages`, as a prompt unless they end in an answer."""
    prompt = messages[-1]["role"] != "assistant"
    with suppress(TemplateError):
        return template.render(list(messages), prompt=prompt)
    return template.render(list(messages), [], prompt=prompt)  # a template for tool use may need a list


def _shared_start(*texts: str) -> str:
    """Their common prefix, which never ends inside a <tag>."""
    return "".join(commonprefix([re.findall(r"(?s)<[^<>]*>|.", text) for text in texts]))  # noqa: RUF071


def _follows_switch(template: ChatTemplate, name: str) -> bool:
    # A template may print any word that it is given, as gpt-oss's does with the effort.
    words = [value for value in THINKING_SWITCHES[name] if isinstance(value, str)]
    if name in template.source and all(re.search(f"['\"]{word}['\"]", template.source) for word in words):
        with suppress(TemplateError):
            on, off = (_probe(template.with_options({name: v}), ASK) for v in THINKING_SWITCHES[name])
            return on != off and (name != NO_THINK or NO_THINK not in off)
    return False


def _learn_calls(template: ChatTemplate, token: re.Pattern[str], stop: str, closes_turns: bool) -> CallTraits:
    def holds_call(text: str) -> bool:
        before, found, _ = text.rpartition("VALUE")
        return bool(found) and stop not in before.partition("ANSWER")[2]

    tools, arguments = [dummy_tool("tool")], {"key": "VALUE"}
    for form in (arguments, json.dumps(arguments)):
        call: Message = {"role": "assistant", "content": "", "tool_calls": [dummy_call("tool", form)]}
        needs_reply, replied = False, ""
        with suppress(TemplateError):
            replied = template.render([ASK, call, REPLY], tools, prompt=True)
            last, past = (template.render([ASK, call | ANSWER, *rest], tools) for rest in ([], [REPLY]))
            needs_reply = holds_call(past) and not holds_call(last)
        with suppress(TemplateError):
            whole = replied if needs_reply else template.render([ASK, call], tools)
            if "VALUE" not in whole or repr(arguments) in whole:
                continue
            ending, following = whole.rpartition("VALUE")[2], replied.rpartition("VALUE")[2]
            closers = token.findall(ending) if closes_turns else token.findall(following[len(ending) :])[:1]
            own = token.findall(whole.rpartition("QUESTION")[2].partition(stop)[0])
            framing = frozenset(token.findall(following)).difference(own, (THINK, END_THINK))
            call_stop = stop if stop in closers or not closers else closers[-1]
            return CallTraits(call_stop, isinstance(form, str), needs_reply, framing)
    return CallTraits(stop)
