"""Recognise a prompt that has already been through a chat template, so that it is not wrapped again."""

import re
from collections.abc import Sequence

from packtune.data.chat import reasoning
from packtune.data.chat.messages import Answer, strip_stops
from packtune.data.chat.template import THINK, ChatTemplate, TemplateError
from packtune.data.chat.traits import TemplateTraits, generation_prefill
from packtune.data.rows import Chat, Pair
from packtune.data.tokens.encoder import any_of, keep_breaks

_WORD = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|\w+|\S")
# How any model's template opens a chat, a user's turn and an answer. \uff5c is DeepSeek's wide bar.
_START = r"(?si)\s*(<s>|<bos\w*>|\[gMASK\]<sop>)?\s*(?=<[|\uff5c]|<start_of_turn>|\[(INST|SYSTEM_PROMPT)\])"
_USER = r"(\[INST\]|(\|>|turn>)user\b|<[|\uff5c]user(_token)?[|\uff5c]>)"
_ASSISTANT = r"(>(assistant|model)\b|<[|\uff5c](assistant|chatbot_token)[|\uff5c]>)"
_ANY_PROMPT = re.compile(rf"{_START}(?>.*?{_USER}).*({_ASSISTANT}|\[/INST\])(\s|<[^<>]*>)*\Z")
_ANY_TURN = re.compile(rf"{_START}(?>.*?{_USER}).*({_ASSISTANT}|(\|>|_turn>|</s>|\[/INST\])\s*\Z)")
_REMEDY = "(give the plain text, or set use_template: false to keep a prompt and answer as they are)"


class RenderedPrompts:
    def __init__(self, template: ChatTemplate, traits: TemplateTraits, bos: str, stops: Sequence[str]):
        self._ending, self._stops = traits.answer_ending, stops
        self._bos = bos if traits.chat_starts[0].startswith(bos) else ""
        openers = {bos, *traits.markers.difference(() if traits.stop_opens_next_turn else stops)}
        for start in traits.chat_starts:
            openers.update(_WORD.findall(start.removeprefix(bos))[:1])
        self._opens = re.compile(r"\s*" + any_of(openers - {""}).pattern)
        opener = r"\s*".join(map(re.escape, _WORD.findall(traits.answer_opener))) or "(?!)"
        prefill = re.escape(generation_prefill(template).strip())
        self._asks = re.compile(opener)
        self._ends = re.compile(rf"{opener}\s*(?:{prefill})?(?:\s|</?think>)*\Z")

    def answer(self, pair: Pair, prompt_trained: bool) -> Answer | None:
        """The pair as it stands if its prompt is rendered, and None if that is plain text."""
        opens = self._opens.match(pair.prompt)
        if not (opens and self._ends.search(pair.prompt)):
            if (opens and self._asks.search(pair.prompt + pair.answer)) or _ANY_TURN.match(pair.prompt):
                raise TemplateError(f"the prompt is rendered, but not as this template does it {_REMEDY}")
            return None
        text = strip_stops(pair.answer, [self._ending.strip(), *self._stops])
        if pair.system or any(stop in text for stop in self._stops) or re.search(f"(?i){_USER}", text):
            extra = "a system prompt" if pair.system else "an answer of several turns"
            raise TemplateError(f"a prompt that is already rendered cannot take {extra} {_REMEDY}")
        prompt, trained = pair.prompt.lstrip(), bool(text.strip())
        while self._bos and prompt.startswith(self._bos):
            prompt = prompt.removeprefix(self._bos)
        if prompt.rstrip().endswith(THINK):
            text = reasoning.after_prompt(prompt, text, {"content": text})
        prompt, text = keep_breaks(self._bos + prompt), keep_breaks(text + self._ending)
        return Answer(prompt, text, trained=trained, prompt_trained=prompt_trained)

    def refuse_in(self, chat: Chat) -> None:
        for number, message in enumerate(chat.messages[:2], 1):
            text = message["content"]
            if (self._opens.match(text) and self._ends.search(text)) or _ANY_PROMPT.match(text):
                raise TemplateError(f"message {number} is a prompt that is already rendered {_REMEDY}")
