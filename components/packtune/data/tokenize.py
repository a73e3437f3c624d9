"""The stage that turns each row's content into samples: token ids, and which of them are trained."""

import re
import reprlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from os.path import commonprefix
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from packtune.config.data import TrainOn
from packtune.data.chat.answers import has_reasoning
from packtune.data.chat.messages import Answer, strip_stops
from packtune.data.chat.sandbox import RunawayTemplateError
from packtune.data.chat.template import TemplateError
from packtune.data.rows import INVALID, Chat, Pair, Preference, Row, Sample, Text
from packtune.data.tokenizer import NoTokenizer, Tokenizer
from packtune.data.tokens.encoder import BREAK, ID_BYTES, Encoder, keep_breaks
from packtune.errors import UserError


def tokenize(rows: list[Row], tokenizer: Tokenizer, train_on: TrainOn = "assistant") -> list[Row]:
    """One row out for each row in: with its samples, or dropped as invalid. Safe to call from threads.

    A row with no answer to train gets no samples, and `filter_empty_labels` drops it.
    """
    out, rendered = list(rows), {}
    for n, row in enumerate(rows):
        if row.dropped or (content := row.content) is None:
            continue
        if isinstance(content, Preference):
            raise UserError(f"{row.location} is a preference row, which only tokenize_pairs takes.")
        if isinstance(content, Sample):
            out[n] = _pretokenized(row, content, tokenizer.id_limit)
        elif isinstance(tokenizer, NoTokenizer):
            fault = f"{row.location} is text, but {tokenizer.path} has no tokenizer"
            raise UserError(f"{fault}. Set tokenizer.path.")
        elif isinstance(content, Chat) or (
            isinstance(content, Pair) and content.use_template and tokenizer.templates
        ):
            try:
                rendered[n] = _chat_samples, tokenizer.splitter.split(content, train_on)
            except TemplateError as error:
                options = tokenizer.options | (content.options or {})
                also = f" or its chat_template_kwargs, {reprlib.repr(options)}" if options else ""
                remedy = f"change the row{also}, or set tokenizer.chat_template, such as to chatml"
                out[n] = row.drop(INVALID, f"{error}: {remedy}")
            except RunawayTemplateError as error:
                raise UserError(f"{row.location}: {error}. Mend it or set tokenizer.chat_template.") from None
        else:
            rendered[n] = _plain_samples, [_without_template(content, tokenizer, train_on)]

    texts = (t for _, answers in rendered.values() for a in answers for t in (a.prompt, a.prompt + a.text))
    ids = iter(tokenizer.encoder.encode(texts) if rendered else ())
    for n, (make_samples, answers) in rendered.items():
        quoted = any(BREAK in answer.prompt or BREAK in answer.text for answer in answers)
        samples = tuple(make_samples(answers, ids, tokenizer))
        reasons = isinstance(content := rows[n].content, Chat | Pair) and has_reasoning(content)
        out[n] = replace(rows[n], samples=samples, quoted=quoted, reasons=reasons)
    return [row if row.weight == 1 else _weighted(row) for row in out]


def tokenize_pairs(rows: list[Row], tokenizer: Tokenizer, train_on: TrainOn = "assistant") -> list[Row]:
    """`tokenize` for preference rows. With this among the stages, the files are read as such rows."""
    if other := next((row for row in rows if not isinstance(row.content, Preference)), None):
        raise UserError(f"{other.location} is not a preference row, and tokenize_pairs takes no others.")
    sides = [replace(row, content=side) for row in rows for side in _sides(row, tokenizer)]
    sides, out = tokenize(sides, tokenizer, train_on), []
    for row, chosen, rejected in zip(rows, sides[::2], sides[1::2], strict=True):
        samples, quoted = chosen.samples + rejected.samples, chosen.quoted or rejected.quoted
        reasons = chosen.reasons or rejected.reasons
        whole = replace(row, samples=samples, quoted=quoted, reasons=reasons, chosen=len(chosen.samples))
        out.append(chosen if chosen.dropped else rejected if rejected.dropped else whole)
    return out


def _sides(row: Row, tokenizer: Tokenizer) -> Preference:
    pair = cast(Preference, row.content)
    templated = tokenizer.templates and getattr(pair.chosen, "use_template", True)
    return tokenizer.splitter.with_same_thinking(pair) if templated else pair


def _weighted(row: Row) -> Row:
    scale = np.float32(row.weight)
    return replace(row, samples=tuple(Sample(ids, trained * scale) for ids, trained in row.samples))


def _pretokenized(row: Row, sample: Sample, id_limit: int | None) -> Row:
    if id_limit and (largest := sample.input_ids.max(initial=0)) >= id_limit:
        return row.drop(INVALID, f"token id {largest} is beyond the model's {id_limit}: use its tokenizer")
    return replace(row, samples=(sample,))


def _chat_samples(answers: list[Answer], ids: Iterator[bytes], tokenizer: Tokenizer) -> Iterator[Sample]:
    """Answers share a sample for as long as each prompt starts with exactly the tokens so far."""
    # `sequence` is the sample so far. `history` is its text tokenized in one piece, usually the same object.
    sequence = history = bytearray()
    trained = bytearray()  # one byte for each token
    weights: list[tuple[slice, float]] = []  # of its answers that have one
    for answer in answers:
        prompt, whole = next(ids), next(ids)
        if answer.resumes and sequence is history:  # in place, so that a long chat takes linear time
            sequence += prompt[ID_BYTES:]
        else:
            full = (history[:-ID_BYTES] if answer.resumes else bytearray()) + prompt
            if not full.startswith(sequence):
                yield _sample(sequence, trained, weights)
                weights = []
                shared = commonprefix([bytes(sequence), bytes(full)]) if answer.prompt_trained else b""  # noqa: RUF071
                trained = bytearray(len(shared) // ID_BYTES)  # the last sample has trained these
            sequence = full
        start = len(sequence) - len(prompt)
        _extend(trained, len(sequence), answer.prompt_trained)
        if whole.startswith(prompt):
            sequence += whole[len(prompt) :]
            history = sequence
        else:  # a token would straddle the two, so the prompt keeps the tokens that it has at inference
            history = sequence[:start] + whole
            sequence += tokenizer.encoder.encode_continuation(answer.text)
        if answer.weight != 1:
            weights.append((slice(len(trained), len(sequence) // ID_BYTES), answer.weight))
        _extend(trained, len(sequence), answer.trained)
        for token in _masked_tokens(answer, tokenizer.encoder, sequence is history) if answer.masked else ():
            trained[start // ID_BYTES + token] = False
    if answers:
        yield _sample(sequence, trained, weights)


def _masked_tokens(answer: Answer, encoder: Encoder, in_one_piece: bool) -> NDArray[np.intp]:
    """The indices of the prompt's and the answer's tokens that overlap a masked span."""
    if in_one_piece:
        offsets = encoder.offsets(answer.prompt + answer.text)
    else:
        continuation = len(answer.prompt) + encoder.offsets(answer.text, continuation=True)
        offsets = np.concatenate([encoder.offsets(answer.prompt), continuation])
    covered = np.zeros(len(answer.prompt) + len(answer.text) + 1, dtype=np.bool_)
    for start, end in answer.masked:
        covered[start + 1 : end + 1] = True
    before = covered.cumsum()  # how many masked characters come before each position
    return np.flatnonzero(before[offsets[:, 1]] > before[offsets[:, 0]])


def _without_template(content: Pair | Text, tokenizer: Tokenizer, train_on: TrainOn) -> Answer:
    """A row that goes through no template, less any BOS and EOS typed at its ends."""
    if isinstance(content, Text):
        prompt, text = "", content.text
    else:
        prompt, text = (f"{content.system}\n\n" if content.system else "") + content.prompt, content.answer
    encoder, eos = tokenizer.encoder, tokenizer.special["eos_token"]
    if tokenizer.openers.match(prompt or text):  # already rendered, so its markers stay special tokens
        start = re.compile(f"^(?:{re.escape(tokenizer.decode(tokenizer.start_ids))})+")
        prompt, text = (start.sub("", prompt), text) if prompt else ("", start.sub("", text))
        prompt, text = keep_breaks(prompt), keep_breaks(strip_stops(text, [eos]))
        if isinstance(content, Pair):  # an EOS inside the answer must not stop it early
            text = text.replace(eos, encoder.quote(eos))
    else:
        prompt, text = encoder.quote([prompt, strip_stops(text, tokenizer.stops)])
    return Answer(prompt, text, trained=bool(text.strip()), prompt_trained=train_on == "all")


def _plain_samples(answers: list[Answer], ids: Iterator[bytes], tokenizer: Tokenizer) -> Iterator[Sample]:
    [answer], prompt, whole = answers, next(ids), next(ids)
    context = len(prompt)
    if not whole.startswith(prompt):  # a token that holds any of the answer is trained
        ends = tokenizer.encoder.offsets(answer.prompt + answer.text)[:, 1]
        context = ID_BYTES * int(np.count_nonzero(ends <= len(answer.prompt)))
    start, end = array("i", tokenizer.start_ids).tobytes(), array("i", [tokenizer.eos_id]).tobytes()
    sequence, trained = bytearray().join([start, whole, end]), bytearray()
    _extend(trained, len(start) + context, answer.prompt_trained)
    _extend(trained, len(sequence), answer.trained)
    yield _sample(sequence, trained)


def _extend(trained: bytearray, id_bytes: int, value: bool) -> None:
    """Give `value` to the tokens in the first `id_bytes` of a sample that have none yet."""
    trained.extend(bytes([value]) * (id_bytes // ID_BYTES - len(trained)))


def _sample(ids: bytearray, trained: bytearray, weights: Sequence[tuple[slice, float]] = ()) -> Sample:
    trained[0] = False
    mask: NDArray[Any] = np.frombuffer(trained, np.bool_)
    mask = mask.astype(np.float32) if weights else mask
    for tokens, weight in weights:
        mask[tokens] *= weight
    return Sample(np.frombuffer(ids, np.int32), mask)
