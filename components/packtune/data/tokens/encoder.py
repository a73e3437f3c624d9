"""Text to token ids, with each repeated turn and word tokenized once. The ids are the tokenizer's own."""

import json
import re
from array import array
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import Regex, models, normalizers, pre_tokenizers

ID_BYTES = 4  # ids travel as the bytes of an int32 array, which join, compare and cache fastest

# Put inside a quoted marker, it hides the marker from the template and from the tokenizer's search for
# special tokens; the normalizer then takes it out. Digits survive any escaping that a template applies.
BREAK = "80417296350918274653"

# A word runs up to the next space that follows a visible ASCII character.
_REST_OF_WORD = "[^ ]*+(?:(?<![!-~]) [^ ]*+)*+"
_WORD = re.compile(f"(?s).{_REST_OF_WORD}")
_PASSAGE = re.compile(f"(?s).{{1,100000}}{_REST_OF_WORD}")
_PROBE_TEXT = "It's  a\ttest, \n 12345 + 6.7 \n\n(été) 'll 中文 x\u0301 \u0301y;\r\n  A_b ... \u00a0z  "
_CACHED_CHARACTERS = 2_000_000
# The library takes up to 500 bytes for each character that it is given, so it gets this many at a time.
_WINDOW, _OVERLAP = 100_000, 2_000


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern whose one group is any of `texts`, the longest first."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(texts, key=len, reverse=True))) or '(?!)'})")


def keep_breaks(text: str) -> str:
    """Break each BREAK that `text` really holds, so that the normalizer does not remove it."""
    return text.replace(BREAK, BREAK[0] + BREAK + BREAK[1:])


class Encoder:
    """Safe to call from several threads. `quote` escapes `markers`. The template writes `written`."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, markers: Collection[str], written: Collection[str]):
        self._added = [token for _, token in sorted(tokenizer.get_added_tokens_decoder().items())]
        self._tokenizer = self._with_model(_quoting_rules(tokenizer, markers), tokenizer.model)
        self.markers = any_of(marker for marker in markers if len(marker) > 1)
        # Text before such a token cannot change how the token, or anything after it, is tokenized.
        self.cuts = {
            token.content
            for token in self._added
            if token.content in written
            and not (token.lstrip or token.single_word)
            and not any(token.content in other.content[1:] for other in self._added)
        }
        self._cut = any_of(self.cuts)
        self._words: dict[str, bytes] = {}
        self._characters = 0

    def quote(self, value: Any) -> Any:
        """A copy of a JSON value in which every marker will be tokenized as ordinary text."""
        if isinstance(value, str):
            value = keep_breaks(value) if BREAK in value else value
            while self.markers.search(value):  # again, in case markers overlap
                value = self.markers.sub(lambda found: found[0][0] + BREAK + found[0][1:], value)
        elif isinstance(value, dict):
            return {self.quote(key): self.quote(item) for key, item in value.items()}
        elif isinstance(value, list):
            return [self.quote(item) for item in value]
        return value

    def encode(self, texts: Iterable[str]) -> list[bytes]:
        """The ids of each text, with no BOS or EOS added."""
        distinct: dict[str, str] = {}  # so that a turn which many prompts repeat is held once
        split = [[distinct.setdefault(piece, piece) for piece in self._pieces(text)] for text in texts]
        if not self._can_encode_by_word:
            encoded = [_encode(self._tokenizer, piece) for piece in distinct]
        elif max(map(len, distinct), default=0) < _CACHED_CHARACTERS:
            encoded = self._by_word(distinct)
        else:  # As one list of words, a long document would take ten times its size.
            encoded = [b"".join(self._by_word([p])[0] for p in _PASSAGE.findall(piece)) for piece in distinct]
        ids = dict(zip(distinct, encoded, strict=True))
        return [b"".join(map(ids.__getitem__, pieces)) for pieces in split]

    def encode_continuation(self, text: str) -> bytes:
        """The ids of text that follows other tokens: no space is put before it, as some tokenizers would."""
        first = self._pieces(text)[0]
        return _encode(self._unprefixed, first) + self.encode([text[len(first) :]])[0]

    def offsets(self, text: str, continuation: bool = False) -> NDArray[np.int64]:
        """The start and end in `text` of each token that `encode` or `encode_continuation` gives for it."""
        first = self._pieces(text)[0] if continuation else ""
        head = self._unprefixed.encode(first).offsets if first else []
        rest = self._tokenizer.encode(text[len(first) :]).offsets
        return np.array(head + [(len(first) + a, len(first) + b) for a, b in rest], np.int64).reshape(-1, 2)

    def _pieces(self, text: str) -> list[str]:
        parts = self._cut.split(text)
        return [parts[0], *map(str.__add__, parts[1::2], parts[2::2])]

    def _by_word(self, pieces: Iterable[str]) -> list[bytes]:
        if self._characters > _CACHED_CHARACTERS:
            self._words, self._characters = {}, 0  # not cleared: another thread may be reading it
        known, split = self._words, [_WORD.findall(piece) for piece in pieces]
        new = set(chain.from_iterable(split)).difference(known)
        self._characters += sum(map(len, new))
        known.update((word, _encode(self._tokenizer, word)) for word in new if word[0] != " ")
        # Each call has an overhead of several words, so the others go in runs, separated by a token.
        later, cut = [word for word in new if word[0] == " "], min(self.cuts, key=len)
        runs = (cut.join(later[n : n + 64]) + cut for n in range(0, len(later), 64))
        ids = b"".join(_encode(self._tokenizer, run) for run in runs)
        ends = np.flatnonzero(np.frombuffer(ids, np.int32) == self._tokenizer.token_to_id(cut)) * ID_BYTES
        encoded = (ids[a + ID_BYTES : b] for a, b in pairwise([-ID_BYTES, *ends.tolist()]))
        known.update(zip(later, encoded, strict=True))
        return [b"".join(map(known.__getitem__, words)) for words in split]

    @cached_property
    def _can_encode_by_word(self) -> bool:
        """Whether no token spans two words, and a word gets the same tokens alone as in a text."""
        model = self._tokenizer.model
        # An unknown character must not pass for the token that separates words.
        if not (isinstance(model, models.BPE) and self.cuts) or model.unk_token in self.cuts:
            return False
        vocabulary = "\n".join(self._tokenizer.get_vocab())
        if re.search("[!-~][ ▁Ġ]", vocabulary) or any(t.rstrip or t.single_word for t in self._added):
            return False
        text = _PROBE_TEXT + "".join(f"a {cut} b{cut}c" for cut in self.cuts)
        return b"".join(self._by_word(self._pieces(text))) == _encode(self._tokenizer, text)

    @cached_property
    def _unprefixed(self) -> tokenizers.Tokenizer:
        def without_prefix(rule: dict[str, Any]) -> dict[str, Any]:
            off = {"prepend": "", "prepend_scheme": "never", "add_prefix_space": False}
            return {key: off.get(key, value) for key, value in rule.items()}

        rules = tokenizers.Tokenizer(models.BPE())
        rules.normalizer, rules.pre_tokenizer = self._tokenizer.normalizer, self._tokenizer.pre_tokenizer
        edited = json.dumps(json.loads(rules.to_str(), object_hook=without_prefix))
        return self._with_model(tokenizers.Tokenizer.from_str(edited), self._tokenizer.model)

    def _with_model(self, rules: tokenizers.Tokenizer, model: models.Model) -> tokenizers.Tokenizer:
        rules.model = model
        rules.add_tokens(self._added)
        return rules


def _quoting_rules(tokenizer: tokenizers.Tokenizer, markers: Collection[str]) -> tokenizers.Tokenizer:
    """The tokenizer's normalizer and pre-tokenizer, extended to turn a broken marker into plain text."""
    rules = tokenizers.Tokenizer(models.BPE())
    normalize = [normalizers.Replace(BREAK, ""), tokenizer.normalizer]
    split = [tokenizer.pre_tokenizer]
    # Some models, unigram ones above all, would find the marker again in their own vocabulary.
    model = tokenizer.model
    found = [m for m in markers if len(m) > 1 and [token.value for token in model.tokenize(m)] == [m]]
    if found:
        first_character = "|".join(f"{re.escape(m[0])}(?={re.escape(m[1:])})" for m in found)
        split.append(pre_tokenizers.Split(Regex(first_character), "merged_with_previous"))
    rules.normalizer = normalizers.Sequence([step for step in normalize if step is not None])
    rules.pre_tokenizer = pre_tokenizers.Sequence([step for step in split if step is not None])
    return rules


def _encode(tokenizer: tokenizers.Tokenizer, text: str) -> bytes:
    if len(text) <= _WINDOW:  # only the batch call can leave out the offsets, which take time
        return array("i", tokenizer.encode_batch_fast([text])[0].ids).tobytes()
    return b"".join(array("i", ids).tobytes() for ids in _in_windows(tokenizer, text))


def _in_windows(tokenizer: tokenizers.Tokenizer, text: str) -> Iterator[list[int]]:
    """The ids of a long text, from overlapping windows. It works for any tokenizer, and without spaces.

    A cut changes only the tokens near it. So two windows are joined at a seam in their overlap where they
    give the same tokens at the same place. Where they do not, the first window is made longer.
    """
    start, end, done = 0, _WINDOW, 0  # `done` counts the window's tokens before its first seam
    window = tokenizer.encode(text[:end])
    while end < len(text):
        # Starting where a token starts keeps the two in step through a run such as "aaaa" or a long number.
        next_start = max(_token_at(window, start, end - _OVERLAP)[1], end - _OVERLAP * 3 // 2)
        following = tokenizer.encode(text[next_start : next_start + _WINDOW])
        seam = end - len(text[end - _OVERLAP // 2 : end].lstrip())  # whitespace is split by what follows it
        (i, here), (j, there) = _token_at(window, start, seam), _token_at(following, next_start, seam)
        ids = window.ids
        if i and j and here == there and ids[i - 2 : i + 3] == following.ids[j - 2 : j + 3]:
            yield ids[done:i]
            window, start, end, done = following, next_start, next_start + _WINDOW, j
        else:
            end += end - start
            window = tokenizer.encode(text[start:end])
    yield window.ids[done:]


def _token_at(window: Any, start: int, position: int) -> tuple[int, int]:
    """The index and start of the token at `position`, in the encoding of the text from `start`; or zeros."""
    index = window.char_to_token(position - start)
    return (index, start + window.token_to_chars(index)[0]) if index else (0, 0)
