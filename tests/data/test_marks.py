"""What a file marks as unwanted is never trained: marks, labelled rows and preference rows."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from packtune.config.data import DataConfig, Source
from packtune.data.files.read import read_rows
from packtune.data.rows import INVALID, UNWANTED, Chat, Pair, Text
from packtune.errors import UserError


@pytest.fixture
def read(tmp_path):
    def read(*records, suffix="jsonl", unread=None, **options):
        file = tmp_path / f"{len(list(tmp_path.iterdir()))}.{suffix}"
        if suffix == "parquet":
            pq.write_table(pa.Table.from_pylist(records), file)
        elif suffix == "csv":
            with file.open("w", newline="") as out:
                csv.writer(out).writerows([records[0], *(record.values() for record in records)])
        else:
            file.write_text("\n".join(map(json.dumps, records)))
        return list(read_rows(file, Source(str(file), **options), unread))

    return read


@pytest.fixture
def one(read):
    def one(record, **options):
        [row] = read(record, **options)
        return row.content or (row.dropped, row.cause)

    return one


def say(role, text, **more):
    return {"role": role, "content": text, **more}


ASK, WRONG, AGAIN, RIGHT = (
    say("user", "2+2?"),
    say("assistant", "5"),
    say("user", "No"),
    say("assistant", "4"),
)
SYSTEM, CONTEXT = say("system", "Add"), WRONG | {"weight": 0}
QA, PAIR = {"prompt": "2+2?", "completion": "4"}, Pair("2+2?", "4")
MENDED = Chat([ASK, CONTEXT, AGAIN, RIGHT])


def trained(chat):
    return [m["content"] for m in chat.messages if m["role"] == "assistant" and m.get("weight", 1)]


OFF_IF_FALSE = (
    "weight train Training trainable loss loss_mask lossMask loss-weight loss_scale step_loss_mask label"
)
SPELLINGS = [(False, True), (0, 1), (0.0, 1.0), ("0", "1"), ("False", "TRUE"), ("no", "yes"), ("0.0", "1.0")]


@pytest.mark.parametrize("key", [*OFF_IF_FALSE.split(), "should_train", "masked", "is_masked", "no_loss"])
def test_a_marked_message_is_context(one, key):
    for off, on in SPELLINGS:
        off, on = (on, off) if key in ("masked", "is_masked", "no_loss") else (off, on)
        assert trained(one({"messages": [ASK, WRONG | {key: off}, AGAIN, RIGHT | {key: on}]})) == ["4"]


def test_a_mark_on_an_exchange_is_its_answers(one):
    turns = [{"human": "2+2?", "bot": "5", "train": False}, {"human": "No", "bot": "4"}]
    assert one({"conversation": turns}) == MENDED


def detail(*ranges):
    return [{"begin_offset": begin, "end_offset": end, "train": train} for begin, end, train in ranges]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ({"train_detail": detail((0, 3, False), (4, 7, True))}, {"masked_spans": [(0, 4)]}),
        ({"training_detail": detail(("2", 3.0, True))}, {"masked_spans": [(0, 2), (4, 8)]}),
        ({"train_detail": detail((2, 3, False), (0, 8, True))}, {"masked_spans": [(2, 4)]}),
        ({"train_detail": detail((0, 7, True))}, {}),
        ({"train_detail": detail((0, 7, False))}, {"weight": 0}),
        ({"train_detail": detail((0, 7, True)), "training": False}, {"weight": 0}),
        ({"content": [{"text": "bad ", "train": False}, {"text": "good"}]}, {"masked_spans": [(0, 4)]}),
        ({"content": ["bad ", {"type": "text", "value": "good", "weight": 0}]}, {"masked_spans": [(4, 8)]}),
        ({"content": [{"text": "bad ", "masked": True}, {"text": "good", "loss": 0}]}, {"weight": 0}),
    ],
)
def test_marked_pieces_of_an_answer_are_spans(one, answer, expected):
    plain = say("assistant", "bad good")
    assert one({"messages": [ASK, plain | answer]}).messages[1] == plain | expected


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ({"train_detail": detail((0, 9, True))}, "within its 1 characters"),
        ({"train_detail": [{"start": 0, "end": 1}]}, "begin_offset"),
        ({"content": [{"type": "thinking", "thinking": "Hm", "train": False}, "4"]}, "but not the rest"),
        ({"tool_calls": [{"name": "f", "arguments": {}, "weight": 0}]}, "but not the rest"),
        ({"loss_mask": [0, 1]}, "one 0 or 1"),
        ({"loss_scale": 2}, "0 or 1"),
    ],
)
def test_a_mark_that_cannot_be_honoured_is_refused(one, answer, cause):
    reason, said = one({"messages": [ASK, RIGHT | answer]})
    assert reason == INVALID
    assert cause in said


@pytest.mark.parametrize(
    "mark",
    [
        {"loss_mask": [0, 0, 0, 0, 1]},
        {"loss_mask": "[0, 0, 0, 1]"},
        {"weights": [0.0, 1.0]},
        {"masked": [True, False]},
        {"trainable": "[False, True]"},
    ],
)
def test_a_column_may_mark_each_turn(one, mark):
    assert trained(one({"messages": [SYSTEM, ASK, WRONG, AGAIN, RIGHT], **mark})) == ["4"]
    history = {"history": [SYSTEM, ASK, WRONG], "prompt": "No", "completion": "4"}
    assert trained(one(history | mark)) == ["4"]


def test_a_list_of_marks_must_fit_the_turns_or_the_tokens(one):
    chat = {"messages": [ASK, WRONG, AGAIN, RIGHT]}
    assert "3 values for 4 messages" in one(chat | {"loss_mask": [0, 0, 1]})[1]
    assert trained(one(chat | {"keep": [0, 1]}, columns={"completion_mask": "keep"})) == ["4"]
    assert one({"input_ids": [5, 6, 7], "train_mask": [1, 0, 1]}).trained.tolist() == [False, False, True]


@pytest.mark.parametrize("key", ["mask", "ignore", "skip_turn", "exclude", "use_for_training", "apply_loss"])
def test_an_unclear_mark_is_refused_by_name_until_the_source_says_what_it_means(one, key):
    chat = [ASK, WRONG, AGAIN, RIGHT]
    on_messages = {"messages": [ASK, WRONG | {key: True}, AGAIN, RIGHT | {key: False}]}
    for record in (on_messages, {"messages": chat, key: [True, False]}):
        reason, cause = one(record)
        assert (reason, f"marks: {{{key}: train}}" in cause) == (INVALID, True)
        for meaning, expected in [("skip", ["4"]), ("train", ["5"]), ("unread", ["5", "4"])]:
            assert trained(one(record, marks={key: meaning})) == expected
    assert (
        one(QA | {key: False})[0] == one({"messages": [say("user", [{"text": "a", key: 1}])]})[0] == INVALID
    )


def test_any_column_can_be_declared_a_mark(one):
    assert one(QA | {"Verified": False}, marks={"verified": "train"})[0] == UNWANTED
    assert one(QA | {"weight": 0}, marks={"weight": "unread"}) == PAIR
    with pytest.raises(UserError, match="train, skip or unread"):
        DataConfig(train={"path": "a", "marks": {"mask": "true"}})


@pytest.mark.parametrize(
    "column",
    [
        *[{"toxic": False}, {"score": 0}, {"split": "train"}, {"label": "negative"}, {"label": 3}],
        {"quality_weight": 1},
        *[{"train_step": 90}, {"training": "Two years"}, {"mask": "User"}, {"ignore_case": True}],
        *[{"label": True}, {"weight": 1}, {"weight": None}, {"contents": "A page"}, {"rejected": False}],
    ],
    ids=str,
)
def test_ordinary_columns_pass(one, column):
    assert one(QA | column) == PAIR


def test_a_class_label_is_no_mark(read, one):
    assert one({"text": "Dull", "label": 0}) == one({"text": "Dull", "label": False}) == Text("Dull")
    assert "match no known shape" in one({"sentence": "Dull", "label": 0})[1]
    review = {"text": "Dull", "label": 0, "label_text": "negative"}
    assert one(review, columns={"prompt": "text", "completion": "label"}) == Pair("Dull", "0")
    assert one(review, columns={"prompt": "text", "completion": "label_text"}) == Pair("Dull", "negative")
    for suffix in ("jsonl", "csv", "parquet"):
        rows = read(*(QA | {"label": label} for label in (0, 1, 2)), suffix=suffix)
        assert [row.content for row in rows] == [PAIR] * 3
    marks = ("yes no", 1), ("good bad neutral", 2), ("yes no N/A", 2), ("yes no " * 15 + "yse", 16)
    for labels, kept in (("yes no maybe", 3), *marks):
        assert sum(not row.dropped for row in read(*(QA | {"label": x} for x in labels.split()))) == kept


def test_a_transcript_that_repeats_its_prompt_trains_only_the_answer(one):
    row = {"prompt": "Hi", "completion": "Human: Hi\n\nAssistant: Yo"}
    assert one(row) == one(row | {"history": []}) == Pair("Hi", "Yo")
    assert one(row | {"prompt": "Write a dialogue"}) == Pair("Write a dialogue", row["completion"])


def test_the_ledger_gets_unread_keys_but_no_marks(read):
    unread = set()
    answer = say("assistant", [{"text": "4", "cite": "p. 1"}], toxic=False, train=True, note=None)
    read({"messages": [ASK, answer], "id": 1, "kto_tag": True}, unread=unread)
    assert unread == {"id", "toxic (in messages)", "cite (in parts)"}


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("key", ["label", "Label", "kto_tag", "weight", "is_desirable", "thumbs up"])
def test_rows_labelled_as_bad_are_dropped_whatever_the_columns(read, key, suffix):
    for bad, good in [*SPELLINGS, (-100 if key == "weight" else -1, 1), ("undesirable", "desirable")]:
        for columns in ({}, {"prompt": "prompt", "completion": "completion"}, {"text": "completion"}):
            rows = read(QA | {key: bad}, QA | {key: good}, suffix=suffix, columns=columns)
            assert [row.dropped for row in rows] == [UNWANTED, None]
            assert key in rows[0].cause


def test_a_bad_label_holds_for_every_shape(one):
    assert one({"messages": [ASK, WRONG], "label": False})[0] == UNWANTED
    assert one({"q": "2+2?", "a": "5", "label": 0}, columns={"prompt": "q", "completion": "a"})[0] == UNWANTED
    assert one({"input_ids": [5, 6], "label": False})[0] == one({"text": "5", "weight": 0})[0] == UNWANTED
    assert one(QA | {"rejected": True})[0] == one(QA | {"chosen": False})[0] == UNWANTED


BEFORE, OTHER = [ASK, WRONG, AGAIN], say("assistant", "3")
WHOLE = {"chosen": [*BEFORE, RIGHT], "rejected": [*BEFORE, OTHER]}
TRANSCRIPT = "\n\nHuman: 2+2?\n\nAssistant: 5\n\nHuman: No\n\nAssistant: "
PREFERENCES = [
    ("chosen", {"prompt": BEFORE, "chosen": [RIGHT], "rejected": [OTHER]}),
    ("chosen", {"conversations": BEFORE, "chosen": RIGHT, "rejected": OTHER}),
    ("chosen", {"messages": BEFORE, "chosen": "4", "rejected": "1"}),
    ("chosen", {"messages": BEFORE, "chosen": "4"}),
    ("chosen", {"messages": BEFORE[:2], "question": "No", "chosen": "4", "rejected": "yes"}),
    ("chosen", {"instruction": "No", "history": [["2+2?", "5"]], "chosen": "4", "rejected": "3"}),
    ("chosen", WHOLE),
    ("chosen", {key: json.dumps(chat) for key, chat in (WHOLE | {"prompt": BEFORE}).items()}),
    ("chosen", WHOLE | {"prompt": "2+2?"}),
    ("chosen", WHOLE | {"prompt": "No"}),
    ("chosen", WHOLE | {"prompt": BEFORE}),
    ("chosen", WHOLE | {"prompt": "2+2?", "messages": WHOLE["chosen"], "score_chosen": 8}),
    ("chosen", {"chosen": TRANSCRIPT + "4", "rejected": TRANSCRIPT + "3"}),
    ("Chosen Response", {"prompt": BEFORE, "Chosen Response": "4", "Rejected Response": "3"}),
    ("good_answer", {"messages": BEFORE, "good_answer": "4", "bad_answer": "3"}),
    ("messages", {"messages": [*BEFORE, RIGHT], "rejected_response": "3"}),
    (
        "preferred_output",
        {"input": {"messages": BEFORE}, "preferred_output": [RIGHT], "non_preferred_output": [OTHER]},
    ),
]


@pytest.mark.parametrize(("column", "record"), PREFERENCES)
def test_a_preference_row_is_refused_with_the_way_to_train_only_its_chosen_answer(one, column, record):
    reason, cause = one(record)
    assert (reason, f"`columns: {{completion: {column}}}`" in cause) == (INVALID, True)
    assert one(record, columns={"completion": column}) == MENDED


@pytest.mark.parametrize(("column", "record"), PREFERENCES[:3] + PREFERENCES[6:8])
def test_preference_rows_in_a_table(read, column, record):
    cells = {key: value if isinstance(value, str) else json.dumps(value) for key, value in record.items()}
    assert "preference row" in read(cells, suffix="csv")[0].cause
    assert read(cells, suffix="csv", columns={"completion": column})[0].content == MENDED


def test_numbered_answers_to_an_open_chat_are_a_preference_row(one):
    record = {"messages": BEFORE, "response_a": "3", "response_b": "4"}
    assert "completion: response_a or response_b" in one(record)[1]
    assert one(record, columns={"completion": "response_b"}) == MENDED


def test_naming_the_history_does_not_train_it(one):
    record = {"conversations": BEFORE, "chosen": RIGHT, "rejected": OTHER}
    assert "preference row" in one(record, columns={"messages": "conversations"})[1]


def test_steps_that_both_answers_share_are_context(one):
    call = {"type": "function", "function": {"name": "add", "arguments": {}}}
    steps = [ASK, say("assistant", "Wait", tool_calls=[call]), say("tool", "4")]
    record = {"prompt": [SYSTEM, ASK], "chosen": [*steps, RIGHT], "rejected": [*steps, WRONG]}
    chat = one(record, columns={"completion": "chosen"})
    assert (trained(chat), chat.messages[:2]) == (["4"], [SYSTEM, ASK])


def test_a_prompt_that_the_chosen_chat_lacks_is_refused(one):
    assert "no part of it" in one(WHOLE | {"prompt": "3+3?"}, columns={"completion": "chosen"})[1]


@pytest.mark.parametrize(
    "column",
    [
        *[
            {"weight": "3 kg"},
            {"sample_weight": "3"},
            {"quality_weight": 0.4},
            {"loss": 1.93},
            {"eval_loss": 0},
        ],
        *[
            {"train_id": 0},
            {"weight_class": 1},
            {"metadata": {"weight": 2, "toxic": False}},
            {"meta": "None"},
        ],
    ],
    ids=str,
)
def test_ids_and_measures_of_a_row_pass_and_are_listed_as_unread(read, column):
    unread = set()
    rows = read(QA | column, QA | {"weight": 1}, unread=unread)
    assert ([row.content for row in rows], unread) == ([PAIR, PAIR], set(column))


@pytest.mark.parametrize(
    "column",
    [
        *[{"mask": "gpt"}, {"mask": "User,Assistant"}, {"mask": ["assistant"]}, {"train_on": "last_turn"}],
        *[
            {"roles_to_train": ["user"]},
            {"do_not_train": "low quality"},
            {"sample_weight": -0.5},
            {"loss_mask": 2},
        ],
    ],
    ids=str,
)
def test_a_column_that_names_turns_or_can_only_be_a_mark_is_refused(one, column):
    reason, cause = one({"messages": [ASK, WRONG], **column})
    assert (reason, f"marks: {{{next(iter(column))}: train}}" in cause) == (INVALID, True)


@pytest.mark.parametrize("key", ["metadata", "meta", "extra_info", "additional_kwargs"])
def test_marks_within_metadata_count(read, one, key):
    assert one({"messages": [ASK, WRONG | {key: {"weight": 0}}, AGAIN, RIGHT]}) == MENDED
    assert trained(one({"messages": [ASK, WRONG, AGAIN, RIGHT], key: {"loss_mask": [0, 1]}})) == ["4"]
    parts = [{"text": "5", key: {"train": False}}, {"text": "4"}]
    assert one({"messages": [ASK, say("assistant", parts)]}).messages[1]["masked_spans"] == [(0, 1)]
    for suffix, write in [("jsonl", dict), ("parquet", dict), ("csv", json.dumps)]:
        for labels, dropped in [((0, 1), [UNWANTED, None]), ((0, 2), [None, None])]:
            rows = read(*(QA | {key: write({"label": label})} for label in labels), suffix=suffix)
            assert [row.dropped for row in rows] == dropped
    assert one(QA | {key: {"train": False}}, marks={f"{key}.train": "unread"}) == PAIR


def test_a_verdict_holds_for_a_document_too(one):
    assert one({"text": "5", "desirable": False})[0] == one({"text": "5", "is_bad": True})[0] == UNWANTED
    assert one(QA | {"label": "dislike"})[0] == UNWANTED
