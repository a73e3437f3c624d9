"""Split a chat into its answers, each with the prompt that the template gives for it at inference."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache

from packtune.config.data import TrainOn
from packtune.data.chat import reasoning
from packtune.data.chat.messages import Answer, strip_stops, with_call_ids
from packtune.data.chat.rendered import RenderedPrompts
from packtune.data.chat.spans import add_sentinels, find_spans
from packtune.data.chat.template import END_THINK, THINK, ChatTemplate, Options, TemplateError, Tools
from packtune.data.chat.traits import REPLY, TemplateTraits, dummy_call, dummy_tool, generation_prefill
from packtune.data.rows import Chat, Message, Pair, Preference
from packtune.data.tokens.encoder import BREAK, Encoder, any_of

_SENTINEL = "HERE" + BREAK[::-1]  # put into a message, to find where it ends in the render
_OWN_KEYS = ("weight", "masked_spans")  # of a message; no template sees them
_THINK_PREFILL = re.compile(rf"{THINK}\s*({END_THINK}\s*)?\Z")
WINDOW = 4  # answers of a long chat that are rendered together
MAX_REWRITTEN = 2_000  # answers of a chat whose history must be rendered anew for each

# All that decides what a template leaves out of a message: role, text or none, reasoning or none, calls.
Outline = tuple[str, bool, bool, int]
# An answer's index among the messages, and the template with the options for that answer.
Turn = tuple[int, ChatTemplate]


class ChatSplitter:
    """`stops` are all the model's stop tokens, those of the template among them."""

    def __init__(
        self, template: ChatTemplate, traits: TemplateTraits, encoder: Encoder, bos: str, stops: Sequence[str]
    ):
        self._template, self._traits, self._encoder, self._stops = template, traits, encoder, stops
        self._rendered = RenderedPrompts(template, traits, bos, stops)
        # Stop tokens such as Llama 3.1's <|eom_id|>. An answer that ends in one keeps it as its stop token.
        framing = traits.markers | traits.calls.reply_markers
        self._rare_stops = [stop for stop in stops if stop in template.source and stop not in framing]
        self._stop = any_of({traits.answer_stop, traits.calls.stop, *self._rare_stops})
        self._left_out = lru_cache(4096)(self._find_left_out)
        self._templates = lru_cache(256)(self._bind_options)

    def split(self, content: Chat | Pair, train_on: TrainOn) -> list[Answer]:
        """The answers to train. Raises `TemplateError` if the template cannot express them."""
        if isinstance(content, Chat):
            self._rendered.refuse_in(content)
            return self._split(content, train_on)
        if answer := self._rendered.answer(content, prompt_trained=train_on == "all"):
            return [answer]
        turns = [("system", content.system), ("user", content.prompt), ("assistant", content.answer)]
        messages = [{"role": role, "content": text} for role, text in turns[0 if content.system else 1 :]]
        return self._split(Chat(messages, None, content.options), train_on)

    def with_same_thinking(self, pair: Preference) -> Preference:
        """Two answers are compared after one prompt, so if either reasons, thinking is on for both."""
        if not any(map(has_reasoning, pair)):
            return pair
        return Preference(*(side._replace(options=self.thinking_on(pair.chosen.options)) for side in pair))

    def thinking_on(self, options: Options | None) -> Options | None:
        """`options`, with the template's thinking switch on, unless it has none or that is set already."""
        _, on, off = self._templates(json.dumps(options or {}, default=str))
        if on is off:
            return options
        name, (value, _) = next(iter(self._traits.switches.items()))
        return (options or {}) | {name: value}

    def _split(self, chat: Chat, train_on: TrainOn) -> list[Answer]:
        default, on, off = self._templates(json.dumps(chat.options, default=str) if chat.options else "{}")
        given, messages = chat.messages, [self._prepare(m, on is not off) for m in chat.messages]
        # An assistant message that opens the chat has no prompt, so it is not trained.
        places = [i for i, message in enumerate(messages) if i and message["role"] == "assistant"]
        places = places[-1:] if train_on == "last_turn" else places
        places = places if train_on == "all" else [i for i in places if _is_trainable(messages[i], given[i])]
        if not places:
            return []
        turns = []
        for i in places:
            if not reasoning.in_text(messages[i]["content"]):
                turns.append((i, on if messages[i].get("reasoning_content") else off))
            elif END_THINK in default.source:
                reasoning.check(messages[i], i + 1)
                turns.append((i, on))
            else:  # plain text to a template with other think tags
                turns.append((i, default))
        tools = self._encoder.quote(chat.tools) or None
        shape = tuple(map(_outline, messages[: places[-1] + 1]))
        if lost := self._left_out(shape, tuple(turns), len(tools or ())):
            raise TemplateError(f"the chat template leaves out {lost}")

        answers = self._answers(messages, tools, turns)
        in_loss = range(places[-1] + 1) if train_on == "all" else places
        if masked := [i for i in in_loss if given[i].get("masked_spans")]:
            for i in masked:  # a second render, with sentinels in the text, shows where the spans land
                text = strip_stops(given[i]["content"], self._stops)
                content = add_sentinels(text, given[i]["masked_spans"]) + given[i]["content"][len(text) :]
                messages[i] = self._prepare({**given[i], "content": content}, on is not off)
            pairs = zip(answers, self._answers(messages, tools, turns), places, strict=True)
            answers = [self._with_masks(answer, marked, given[i]) for answer, marked, i in pairs]
        if train_on == "all":
            for n, i in enumerate(places):
                context = given[places[n - 1] + 1 if answers[n].resumes else 0 : i]
                wanted = all(message.get("weight", 1) > 0 for message in context)
                trainable = _is_trainable(messages[i], given[i])
                answers[n] = answers[n]._replace(trained=trainable, prompt_trained=wanted)
        for n, i in enumerate(places):
            if (weight := given[i].get("weight", 1)) not in (0, 1):
                answers[n] = answers[n]._replace(weight=weight)
        return answers

    def _bind_options(self, options: str) -> tuple[ChatTemplate, ChatTemplate, ChatTemplate]:
        """The template with a row's options (as JSON): as it is, with thinking on, and with thinking off."""
        template = self._template.with_options(self._encoder.quote(json.loads(options)))
        name, *others = self._traits.switches or [""]
        # If the template has another switch, `reasoning_effort` does not turn thinking on or off.
        if not name or template.options.keys() & {name, *(other for other in others if "think" in other)}:
            return template, template, template
        on, off = (template.with_options({name: value}) for value in self._traits.switches[name])
        return template, on, off

    def _prepare(self, message: Message, switching: bool = False) -> Message:
        """The message with its markers quoted, in the form that this template takes."""
        quote = self._encoder.quote
        prepared: Message = {"role": message["role"], "content": quote(message["content"])}
        if len(message) > 2:
            prepared = quote({key: value for key, value in message.items() if key not in _OWN_KEYS})
        if message["role"] != "assistant":
            return prepared
        content = message["content"]
        if (text := strip_stops(content, self._stops)) != content:
            typed = "" if message.get("tool_calls") else content[len(text) :].lstrip()
            prepared["content"] = quote(text) + next(filter(typed.startswith, self._rare_stops), "")
        if switching:  # With thinking off, the generation prompt writes the empty think block.
            prepared["content"] = reasoning.EMPTY.sub("", prepared["content"])
        prepared = reasoning.moved_to_field(prepared, always=self._traits.reasoning_in_field)
        if "reasoning_content" in prepared:
            prepared["thinking"] = prepared["reasoning_content"]
        if self._traits.calls.string_arguments:
            for call in prepared.get("tool_calls", ()):
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return prepared

    def _with_masks(self, answer: Answer, marked: Answer, given: Message) -> Answer:
        whole = answer.prompt + answer.text
        spans = find_spans(marked.prompt + marked.text, whole)
        if spans is None:
            raise TemplateError("the chat template rewrites a message, so its masked parts cannot be found")
        content = given["content"]
        text_end, stop_end = len(strip_stops(content, self._stops)), len(content.rstrip())
        if any(max(start, text_end) < min(end, stop_end) for start, end in given.get("masked_spans") or ()):
            spans.append((len(whole) - 1, len(whole)))  # a span covers the typed stop token
        return answer._replace(masked=spans)

    def _answers(self, messages: list[Message], tools: Tools, turns: Sequence[Turn]) -> list[Answer]:
        with suppress(TemplateError):
            return self._render(messages, tools, turns)
        # Some templates demand call ids, or ids of nine letters and digits.
        return self._render(with_call_ids(messages), tools, turns)

    def _render(self, messages: list[Message], tools: Tools, turns: Sequence[Turn]) -> list[Answer]:
        if len(turns) > 3 * WINDOW:
            with suppress(TemplateError):
                return self._in_windows(messages, tools, turns)
        if len(turns) > MAX_REWRITTEN:
            raise TemplateError(
                f"the chat template rewrites the history for each of over {MAX_REWRITTEN:,} answers "
                "(data.train_on=last_turn trains only one)"
            )
        return list(self._render_each(messages, tools, turns))

    def _in_windows(self, messages: list[Message], tools: Tools, turns: Sequence[Turn]) -> list[Answer]:
        """The same answers in linear time, if the template only ever appends. Else raises `TemplateError`.

        Each window is rendered straight after the chat's opening, and together they must give the whole.
        """
        answers, opening = list(self._render_each(messages, tools, turns[:1])), messages[: turns[0][0]]
        so_far = [answers[0].prompt, answers[0].text]
        for n in range(0, len(turns) - 1, WINDOW):
            window = turns[n : n + WINDOW + 1]  # from the last answer of the one before
            start, end = window[0][0], window[-1][0] + 1
            moved = [(i - start + len(opening), template) for i, template in window]
            lead, *rest = self._render_each(opening + messages[start:end], tools, moved)
            if lead.text != so_far[-1] or not all(answer.resumes for answer in rest):
                raise TemplateError
            answers += rest
            so_far += [text for a in rest for text in (self._stop.sub("", a.prompt, count=1), a.text)]
        last, template = turns[-1]
        if "".join(so_far[:-1]) != template.render(messages[:last], tools, prompt=True):
            raise TemplateError
        return answers

    def _render_each(self, messages: list[Message], tools: Tools, turns: Sequence[Turn]) -> Iterator[Answer]:
        so_far = stop = ""
        for i, template in turns:
            prompt = template.render(messages[:i], tools, prompt=True)
            answer = reasoning.with_mentions_hidden(messages[i])
            written = self._answer_text(template, prompt, [*messages[:i], answer], tools)
            text, next_stop = self._until_stop(reasoning.show_mentions(written), messages[i])
            resumes = stop in self._encoder.cuts and prompt.startswith(so_far)
            yield Answer(prompt[len(so_far) - len(stop) if resumes else 0 :], text, resumes)
            so_far, stop = prompt + text, next_stop

    def _answer_text(self, template: ChatTemplate, prompt: str, messages: list[Message], tools: Tools) -> str:
        """What the template writes for the last message, following on from its prompt."""
        (*history, before, answer), number = messages, len(messages)
        ending = [answer, REPLY] if self._traits.calls.needs_reply and answer.get("tool_calls") else [answer]
        text = _after(template, prompt, template.render([*history, before, *ending], tools))
        if text is None:  # the answer changes how the history is written, so compare only what follows that
            history.append({**before, "content": before["content"] + _SENTINEL})
            _, found, end = template.render(history, tools, prompt=True).rpartition(_SENTINEL)
            whole = template.render([*history, *ending], tools).rpartition(_SENTINEL)[2]
            text = _after(template, end, whole) if found else None
            if text is None and found:  # even the last message's closing differs (Hermes), so skip that too
                opener = end.removeprefix(template.render(history, tools).rpartition(_SENTINEL)[2])
                start = whole.find("".join(opener.partition(">")[:2])) if opener.strip() else -1
                text = _after(template, opener, whole[start:]) if start >= 0 else None
        elif "think>" not in prompt[-50:] and "think>" not in answer["content"]:
            return text
        thinks = answer.get("reasoning_content") or reasoning.in_text(answer["content"])
        if text is None or (thinks and prompt.rstrip().endswith(END_THINK)):
            part = f"{'the reasoning of ' if thinks else ''}message {number}"
            raise TemplateError(f"the chat template writes {part} in a way that cannot follow its own prompt")
        text = reasoning.after_prompt(prompt, text, answer)
        parts = re.split(f"{THINK}|{END_THINK}", answer["content"]) if END_THINK in answer["content"] else []
        if any(part.strip() not in text for part in parts):
            raise TemplateError(f"the chat template leaves out text before {END_THINK} in message {number}")
        return text

    def _until_stop(self, text: str, answer: Message) -> tuple[str, str]:
        if found := self._stop.search(text):
            return text[: found.end()], found[0]
        if not self._traits.stop_opens_next_turn:
            raise TemplateError("the chat template ends one of the answers with no stop token")
        stop = self._traits.calls.stop if answer.get("tool_calls") else self._traits.answer_stop
        return text + stop, stop

    def _find_left_out(self, shape: tuple[Outline, ...], turns: tuple[Turn, ...], tool_count: int) -> str:
        """Name the first parts that the template drops from chats of this shape.

        Every part is replaced by a label, since real text may be escaped, or be found elsewhere by chance.
        """
        tools = [dummy_tool(f"TOOL_{n}_") for n in range(tool_count)]
        parts = [(0, f"TOOL_{n}_", "the list of tools") for n in range(tool_count)]
        messages, trained = [], dict(turns)
        for i, (role, has_text, has_reasoning, call_count) in enumerate(shape):
            message: Message = {"role": role, "content": f"TEXT_{i}_" * has_text}
            if has_text and (i in trained or not call_count):  # Templates may drop text beside old calls.
                parts.append((i, f"TEXT_{i}_", f"the text of message {i + 1} ({role})"))
            if role == "tool":
                message["name"] = "tool"
            if has_reasoning:
                message["reasoning_content"] = f"THOUGHT_{i}_"
                if i in trained:
                    parts.append((i, f"THOUGHT_{i}_", f"the reasoning of message {i + 1}"))
            for n in range(call_count):
                message.setdefault("tool_calls", []).append(dummy_call("tool", {"key": f"CALL_{i}_{n}_"}))
                parts.append((i, f"CALL_{i}_{n}_", f"tool call {n + 1} of message {i + 1}"))
            messages.append(self._prepare(message))
        answers, places = self._render(with_call_ids(messages), tools or None, turns), list(trained)
        labels = [set(re.findall(r"(?:TOOL|TEXT|CALL)(?:_\d+)+_", answer.prompt)) for answer in answers]
        lost = []
        for i, label, name in parts:
            n = bisect_left(places, i)
            if label not in (answers[n].text if i == places[n] else labels[n]):
                lost.append(name)
        return " and ".join(list(dict.fromkeys(lost))[:3])


def _after(template: ChatTemplate, prompt: str, whole: str) -> str | None:
    """What follows `prompt` in `whole`, which may lack the text that only a generation prompt has."""
    for start in (prompt, prompt.rstrip()):
        if whole.startswith(start):
            return whole[len(start) :]
    opened = _THINK_PREFILL.search(prompt[-50:])
    prefill = generation_prefill(template) or (opened[0] if opened else "")
    start, opener = prompt.removesuffix(prefill), "".join(prefill.partition(">")[:2])
    if whole.startswith(start) and not whole[len(start) :].lstrip().startswith(opener):
        return whole[len(start) :]
    return None


def _outline(message: Message) -> Outline:
    has_text, has_reasoning = bool(message["content"].strip()), bool(message.get("reasoning_content"))
    return message["role"], has_text, has_reasoning, len(message.get("tool_calls", ()))


def has_reasoning(content: Chat | Pair) -> bool:
    if isinstance(content, Pair):
        return reasoning.in_text(content.answer)
    answers = (m for m in content.messages if m["role"] == "assistant" and m.get("weight", 1))
    return any(m.get("reasoning_content") or reasoning.in_text(m["content"]) for m in answers)


def _is_trainable(prepared: Message, given: Message) -> bool:
    text = prepared["content"].strip()
    if text and (spans := given.get("masked_spans")):
        unmasked = list(given["content"])
        for start, end in spans:
            unmasked[start:end] = " " * len(unmasked[start:end])
        text = "".join(unmasked).strip()
    has_content = text or prepared.get("tool_calls") or prepared.get("reasoning_content")
    return bool(has_content and given.get("weight", 1))
