"""An answer's reasoning: in its own field, or as a think block in its text."""

import re

from packtune.data.chat.template import END_THINK, THINK, TemplateError
from packtune.data.rows import Message
from packtune.data.tokens.encoder import BREAK

EMPTY = re.compile(rf"\A\s*{THINK}\s*{END_THINK}\s*")
_BLOCK = re.compile(rf"(?s)\s*+(?:{THINK})?(.*?){END_THINK}\s*")  # The prompt may have opened it.
# The tag as a word in a sentence, or between quotes.
_MENTION = re.compile(rf"(?<=[\w,:] ){END_THINK}(?!\n)|(?<=[`'\"(]){END_THINK}[`'\")]")
_HIDDEN = "MENTION" + BREAK[::-1]


def with_mentions_hidden(answer: Message) -> Message:
    """Templates cut an answer at any `</think>`, so they may see only the one that ends its reasoning."""
    return answer | {"content": _hide_mentions(answer["content"], bool(answer.get("reasoning_content")))}


def _hide_mentions(content: str, in_field: bool = False) -> str:
    """Replace every `</think>` but the one that ends the reasoning with a placeholder.

    If the reasoning is in its own field, all are replaced, unless the text starts with `<think>`.
    """
    if END_THINK not in content:
        return content
    opened, parts = content.lstrip().startswith(THINK), content.split(END_THINK)

    def ends_reasoning(n: int) -> bool:
        closes_an_example = parts[n - 1].count(THINK) > (opened and n == 1)
        return not closes_an_example and not _MENTION.search(parts[n - 1][-2:] + END_THINK + parts[n][:1])

    end = next(filter(ends_reasoning, range(1, len(parts))), int(opened)) if opened or not in_field else 0
    return _HIDDEN.join(parts[:end]) + END_THINK * bool(end) + _HIDDEN.join(parts[end:])


def show_mentions(text: str) -> str:
    return text.replace(_HIDDEN, END_THINK)


def in_text(content: str) -> bool:
    has_block = END_THINK in _hide_mentions(content) or content.lstrip().startswith(THINK)
    return has_block and not EMPTY.match(content)


def moved_to_field(answer: Message, always: bool) -> Message:
    """Take the think block out of the text, if the field repeats it or, with `always`, is empty."""
    field, content = answer.get("reasoning_content"), answer["content"]
    if END_THINK in content and (block := _BLOCK.match(_hide_mentions(content))):
        thought = show_mentions(block[1]).strip()
        if field.strip() == thought if field else always:
            rest = show_mentions(block.string[block.end() :])
            return answer | {"reasoning_content": thought, "content": rest}
    return answer


def check(answer: Message, number: int) -> None:
    """Refuse an answer around which a template that thinks would write a second think block."""
    if answer["content"].lstrip().startswith(THINK) and in_text(answer["content"]):
        if END_THINK not in answer["content"]:
            raise TemplateError(f"message {number} opens a think block and never closes it")
        if answer.get("reasoning_content"):
            raise TemplateError(f"message {number} has a think block and, beside it, other reasoning")


def after_prompt(prompt: str, text: str, answer: Message) -> str:
    """The template's `text` for `answer`, with the one think block that the model must write after `prompt`.

    Some templates never show that block (DeepSeek-R1), and others open it a second time (Nemotron Nano v2).
    """
    prompt = prompt.rstrip()
    thought, closed, _ = answer["content"].rpartition(END_THINK)
    if prompt.endswith(END_THINK):
        return EMPTY.sub("", text).removeprefix(END_THINK)
    if not prompt.endswith(THINK):
        return text if END_THINK in text else f"{thought}{closed}{text}"
    if text.lstrip().startswith(THINK):
        return text.lstrip().removeprefix(THINK).lstrip()
    thought = thought.lstrip().removeprefix(THINK).lstrip() if closed else answer.get("reasoning_content", "")
    if text.lstrip().startswith(END_THINK):
        return f"{thought}{text}"
    if END_THINK in text:
        return text
    return f"{thought}{closed}{text}" if closed else f"{thought}\n{END_THINK}\n\n{text}"
