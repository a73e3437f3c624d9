"""Follow a message's `masked_spans` through a template, by writing sentinels into its text."""

import re
from collections.abc import Iterable

Spans = list[tuple[int, int]]

# Digits survive any escaping. One more digit tells an opening sentinel from a closing one.
_SENTINEL = "71930582647105938462"
_OPEN, _OPEN_WIDE, _CLOSE, _CLOSE_WIDE = "0123"
# Templates trim and rewrite the whitespace and think tags around a text, so no sentinel can go there.
# A span that reaches into such a gap gets a "wide" sentinel, which extends it over the whole gap.
_TEXT = re.compile(r"(?s)</?think>|(\S(?:\s*+(?!</?think>)\S)*+)")
_GAP, _REVERSED_GAP = re.compile(r"(?:\s|</?think>)*"), re.compile(r"(?:\s|>kniht/?<)*")


def add_sentinels(content: str, spans: Iterable[tuple[int, int]]) -> str:
    texts = [(0, 0), *(text.span() for text in _TEXT.finditer(content) if text[1]), (len(content),) * 2]
    sentinels = []
    for (_, gap_start), (first, last), (gap_end, _) in zip(texts, texts[1:], texts[2:], strict=False):
        for start, end in spans:
            if max(start, gap_start) < min(end, gap_end):
                sentinels.append((min(max(start, first), last), _OPEN_WIDE if start < first else _OPEN))
                sentinels.append((min(max(end, first), last), _CLOSE_WIDE if end > last else _CLOSE))
    pieces, done = [], 0
    for position, kind in sorted(sentinels):
        pieces += [content[done:position], _SENTINEL, kind]
        done = position
    return "".join(pieces) + content[done:]


def find_spans(marked: str, plain: str) -> Spans | None:
    """The spans of `plain` that are marked in `marked`, or None unless the two differ by those alone."""
    parts = re.split(f"{_SENTINEL}([0-3])", marked)
    if "".join(parts[::2]) != plain:
        return None
    starts, ends, position, backwards = [], [], 0, plain[::-1]
    for text, kind in zip(parts[::2], parts[1::2], strict=False):
        position += len(text)
        if kind in (_OPEN, _OPEN_WIDE):
            gap = kind == _OPEN_WIDE and _REVERSED_GAP.match(backwards, len(plain) - position)
            starts.append(len(plain) - gap.end() if gap else position)
        else:
            gap = kind == _CLOSE_WIDE and _GAP.match(plain, position)
            ends.append(gap.end() if gap else position)
    return list(zip(starts, ends, strict=True)) if len(starts) == len(ends) else None
