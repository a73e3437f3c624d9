"""The stage that turns each row's content into samples: token ids, and which of them are trained."""

from array import array
from collections.abc import Iterator
from os.path import commonprefix

import numpy as np

from packtune.data.chat import Answer
from packtune.data.config import TrainOn
from packtune.data.encoder import ID_BYTES, Encoder
from packtune.data.rows import INVALID, Chat, Pair, Row, Sample, Text
from packtune.data.template import Unfit
from packtune.data.tokenizer import Tokenizer

Spans = list[tuple[int, int]]  # trained ranges of a sample, in bytes of its ids


def tokenize(rows: list[Row], tokenizer: Tokenizer, train_on: TrainOn = "assistant") -> list[Row]:
    """One row out for each row in: with its samples, or dropped as invalid. Safe to call from threads.

    A row with no answer to train gets no samples, and `filter_empty_labels` drops it.
    """
    out = list(rows)
    chats: dict[int, list[Answer]] = {}
    plain: dict[int, Answer] = {}
    for n, row in enumerate(rows):
        content = row.content
        if row.dropped or content is None:
            continue
        if isinstance(content, Sample):
            negative = content.input_ids.min(initial=0) < 0
            out[n] = row.drop(INVALID, "input_ids holds a negative id") if negative else _with(row, content)
            continue
        if isinstance(content, Pair) and content.use_template and tokenizer.templates:
            content = _as_chat(content)
        try:
            if isinstance(content, Chat):
                answers = tokenizer.splitter.split(content, train_on)
                chats[n] = _check_unicode(answers)
            else:
                [plain[n]] = _check_unicode([_as_is(content, tokenizer, train_on)])
        except Unfit as error:
            out[n] = row.drop(INVALID, f"{error}: change the row, or set tokenizer.chat_template")
        except UnicodeEncodeError:
            out[n] = row.drop(INVALID, "the text holds half of a surrogate pair, which is not Unicode")

    answers = [*(answer for answers in chats.values() for answer in answers), *plain.values()]
    ids = iter(tokenizer.encoder.encode(text for a in answers for text in (a.prompt, a.prompt + a.text)))
    for n, answers in chats.items():
        out[n] = _with(rows[n], *_chat_samples(answers, ids, tokenizer.encoder))
    for n, answer in plain.items():
        out[n] = _with(rows[n], _plain_sample(answer, next(ids), next(ids), tokenizer))
    return out


def _with(row: Row, *samples: Sample) -> Row:
    return Row(row.location, row.content, samples, row.truncated)


def _check_unicode(answers: list[Answer]) -> list[Answer]:
    for answer in answers:
        (answer.prompt + answer.text).encode()
    return answers


def _as_chat(pair: Pair) -> Chat:
    turns = [("system", pair.system)] * bool(pair.system) + [
        ("user", pair.prompt),
        ("assistant", pair.answer),
    ]
    return Chat([{"role": role, "content": content} for role, content in turns])


def _chat_samples(answers: list[Answer], ids: Iterator[bytes], encoder: Encoder) -> Iterator[Sample]:
    """Answers share a sample for as long as each prompt starts with the very tokens said so far."""
    said = whole = b""
    spans: Spans = []
    for answer in answers:
        history = whole[:-ID_BYTES] if answer.resumes else b""
        prompt, whole = history + next(ids), history + next(ids)
        seen = len(said)
        if not prompt.startswith(said):
            yield _sample(said, spans)
            spans, seen = [], len(commonprefix([said, prompt])) if answer.prompt_trained else 0  # noqa: RUF071
        # Where a token would straddle the two, the prompt keeps the tokens that it has at inference.
        said = whole if whole.startswith(prompt) else prompt + encoder.encode_continuation(answer.text)
        spans += [(seen, len(prompt))] * answer.prompt_trained + [(len(prompt), len(said))] * answer.trained
    if answers:
        yield _sample(said, spans)


def _as_is(content: Pair | Text, tokenizer: Tokenizer, train_on: TrainOn) -> Answer:
    """A row that goes through no template, less any BOS and EOS typed at its ends."""
    if isinstance(content, Text):
        prompt, text = "", content.text
    else:
        prompt, text = (f"{content.system}\n\n" if content.system else "") + content.prompt, content.answer
    eos, markers = tokenizer.special["eos_token"], tokenizer.encoder.markers
    # Text that opens with a marker was rendered beforehand, and means its markers. Other text quotes them.
    rendered = markers.match(prompt or text)
    if text.rstrip().endswith(eos):
        text = text.rstrip().removesuffix(eos)
    start = tokenizer.decode(tokenizer.start_ids) if rendered else ""
    prompt, text = (prompt.removeprefix(start), text) if prompt else ("", text.removeprefix(start))
    if not rendered:
        prompt, text = tokenizer.encoder.quote([prompt, text])
    return Answer(prompt, text, trained=bool(text.strip()), prompt_trained=train_on == "all")


def _plain_sample(answer: Answer, prompt: bytes, whole: bytes, tokenizer: Tokenizer) -> Sample:
    context = len(prompt)
    if not whole.startswith(prompt):  # a token that holds any of the answer is trained
        context = ID_BYTES * tokenizer.encoder.tokens_before(answer.prompt + answer.text, len(answer.prompt))
    start, end = array("i", tokenizer.start_ids).tobytes(), array("i", [tokenizer.eos_id]).tobytes()
    ids, context = start + whole + end, len(start) + context
    return _sample(ids, [(0, context)] * answer.prompt_trained + [(context, len(ids))] * answer.trained)


def _sample(ids: bytes, spans: Spans) -> Sample:
    trained = np.zeros(len(ids) // ID_BYTES, dtype=np.bool_)
    for start, end in spans:
        trained[max(start // ID_BYTES, 1) : end // ID_BYTES] = True
    return Sample(np.frombuffer(bytearray(ids), dtype=np.int32), trained)
