"""From a record's columns to a chat, pair, text or ready tokens."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from packtune.config.data import Source
from packtune.data.rows import Chat, Pair, Text
from packtune.data.shapes.columns import SYNONYMS, column_map
from packtune.data.shapes.formats import to_content
from packtune.data.shapes.marks import Marks
from packtune.errors import UserError


def content(record, **options):
    source = Source("a.jsonl", **options)
    return to_content(record, source, Marks(source.marks, column_map(source), set(), lambda column: False))


def say(role, text, **more):
    return {"role": role, "content": text, **more}


def turn(speaker, text):
    return {"from": speaker, "value": text}


def call(arguments, name="weather"):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


SYSTEM, ASK, REPLY = say("system", "Be brief"), say("user", "Why?"), say("assistant", "Because")
QA, PAIR, CHAT = {"question": "Why?", "answer": "Because"}, Pair("Why?", "Because"), Chat([ASK, REPLY])
THOUGHT = Chat([ASK, {**REPLY, "reasoning_content": "Hm"}])


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "Why?", "completion": "Because", "id": 3}, PAIR),
        ({"Query ": "Why?", "RESPONSE": "Because"}, PAIR),
        ({"input": "Why?", "output": "Because"}, PAIR),
        ({"instruction": "Why?", "input": "", "output": "Because", "history": [], "system": ""}, PAIR),
        ({"instruction": "Add", "input": 0, "output": 0}, Pair("Add\n\n0", "0")),
        ({"instruction": "Sum up", "context": "Long", "response": "L"}, Pair("Sum up\n\nLong", "L")),
        ({**QA, "System Prompt": "Be brief"}, Pair("Why?", "Because", "Be brief")),
        ({**QA, "history": [["Hi", "Yes"]]}, Chat([say("user", "Hi"), say("assistant", "Yes"), ASK, REPLY])),
        ({**QA, "reasoning": "Hm"}, THOUGHT),
        ({**QA, "answer": ""}, Pair("Why?", "")),
        ({"prompt": [ASK], "completion": [REPLY]}, PAIR),
        ({"prompt": [SYSTEM, ASK], "completion": "Because"}, Chat([SYSTEM, ASK, REPLY])),
        (
            {"prompt": [ASK, REPLY, ASK], "completion": [REPLY]},
            Chat([ASK, {**REPLY, "weight": 0}, ASK, REPLY]),
        ),
        ({"text": " As it is\n", "label": 1}, Text(" As it is\n")),
        ({"messages": [ASK, REPLY], "tools": "[]"}, CHAT),
        ({"messages": json.dumps([ASK, REPLY])}, CHAT),
        ({"conversations": [turn("Human", "Why?"), turn(" GPT", "Because")]}, CHAT),
        ({"messages": [ASK, REPLY], "system": "Be brief"}, Chat([SYSTEM, ASK, REPLY])),
        ({"messages": [SYSTEM, ASK, REPLY], "system": "Be brief"}, Chat([SYSTEM, ASK, REPLY])),
        # Columns that are empty, or only repeat the others, are safe to pass over.
        ({**QA, "solution": "Because", "output": "", "messages": None}, PAIR),
        ({**QA, "text": "### Q: Why?\n### A: Because"}, PAIR),
        ({**QA, "answer": "", "text": "### Q: Why?\n### A:"}, Pair("Why?", "")),
        ({"messages": [ASK, REPLY], **QA, "text": "<u>Why?<a>Because"}, CHAT),
        ({"messages": "", "prompt": "", "completion": "", "text": "Alone"}, Text("Alone")),
    ],
)
def test_the_columns_give_the_shape(record, expected):
    result = content(record)
    assert (type(result), result) == (type(expected), expected)


@pytest.mark.parametrize(
    ("record", "message", "columns", "expected"),
    [
        ({"q": "Why?", "a": "Because"}, r"\['q', 'a'\].*ShareGPT", {"prompt": "q", "completion": "a"}, PAIR),
        ({"prompt": "Why?", "chosen": "Because"}, "completion: chosen", {"completion": "chosen"}, PAIR),
        ({**QA, "solution": "42"}, r"\['answer', 'solution'\]", {"completion": "answer"}, PAIR),
        ({**QA, "text": "Because!"}, "left out", {"context": "text"}, Pair("Why?\n\nBecause!", "Because")),
        ({"prompt": "Why?", "text": "Because"}, "left out", {"completion": "text"}, PAIR),
        ({"text": "Why?", "answer": "Because"}, "left out", {"prompt": "text"}, PAIR),
        ({"messages": [ASK, REPLY], "response": "Why"}, "left out", {"messages": "messages"}, CHAT),
        ({**QA, "image": "cat.png"}, "only text", {"images": ""}, PAIR),
        ({**QA, "choices": ["a", "b"]}, "should be text", {"context": ""}, PAIR),
    ],
)
def test_unclear_columns_are_refused_until_they_are_mapped(record, message, columns, expected):
    with pytest.raises(UserError, match=message):
        content(record)
    assert content(record, columns=columns) == expected


def test_a_mapped_column_keeps_its_meaning_whatever_a_platform_means_by_its_name():
    assert content({"contents": "A page"}, columns={"text": "contents"}) == Text("A page")
    assert content({"input": [ASK], "a": "Because"}, columns={"prompt": "input", "completion": "a"}) == PAIR
    record = {"instructions": "Say", "input": "Why?", "output": [REPLY]}
    assert content(record) == Pair("Why?", "Because", "Say")
    assert content(record, columns={"prompt": "instructions"}) == Pair("Say\n\nWhy?", "Because")


def test_the_sources_system_prompt_is_for_rows_that_have_none():
    assert content(QA, system_prompt="Be brief").system == "Be brief"
    assert content({**QA, "system": "Own"}, system_prompt="Be brief").system == "Own"
    for messages, prompt in [([ASK, REPLY], "Be brief"), ([SYSTEM, ASK, REPLY], "Other")]:
        assert content({"messages": messages}, system_prompt=prompt) == Chat([SYSTEM, ASK, REPLY])


def test_a_system_prompt_that_is_not_unicode_is_refused():
    with pytest.raises(UserError, match="`system_prompt` is not valid UTF-8"):
        content(QA, system_prompt="caf\udce9")


def test_only_pairs_can_do_without_the_template():
    assert content(QA, use_template=False) == Pair("Why?", "Because", use_template=False)
    with pytest.raises(UserError, match="use_template"):
        content({"messages": [ASK, REPLY]}, use_template=False)


OSLO = {"city": "Oslo", "days": 2}
FUNCTION = {"name": "weather", "arguments": json.dumps(OSLO)}
TOOL = {"name": "weather", "parameters": {"type": "object"}}


@pytest.mark.parametrize(
    "tools",
    [
        {"tools": [{"type": "function", "function": TOOL}]},
        {"tools": json.dumps([TOOL])},
        {"functions": [TOOL]},
    ],
)
@pytest.mark.parametrize(
    "messages",
    [
        [say("assistant", "", tool_calls=[call(OSLO)]), say("tool", '{"c": 3}')],
        [say("assistant", None, tool_calls=[call(json.dumps(OSLO))]), say("tool", {"c": 3})],
        [{"role": "assistant", "tool_calls": json.dumps([FUNCTION])}, say("ipython", '{"c": 3}')],
        [say("assistant", None, function_call=FUNCTION, tool_calls=None), say("function", '{"c": 3}')],
        [turn("Function_Call", json.dumps(FUNCTION)), turn("OBSERVATION", '{"c": 3}')],
    ],
)
def test_every_spelling_of_a_tool_call_is_the_same_chat(messages, tools):
    expected = [ASK, say("assistant", "", tool_calls=[call(OSLO)]), say("tool", '{"c": 3}'), REPLY]
    chat = content({"messages": [ASK, *messages, REPLY], **tools})
    assert repr(chat) == repr(Chat(expected, [{"type": "function", "function": TOOL}]))  # key order too


def test_sharegpt_calls_join_the_answer_that_makes_them():
    turns = [turn("gpt", "Wait"), turn("function_call", json.dumps([FUNCTION, {"name": "now"}]))]
    expected = say("assistant", "Wait", tool_calls=[call(OSLO), call({}, "now")])
    assert content({"conversations": [ASK, *turns]}) == Chat([ASK, expected])


def test_ids_names_and_weights_are_kept():
    asks = say("assistant", "", tool_calls=[{"id": "c1", **call({})}], weight=0)
    messages = [say("developer", "Rules"), ASK, asks, say("tool", "3", name="weather", tool_call_id="c1")]
    assert content({"messages": messages}) == Chat(messages)
    for off in ({"weight": 0.0}, {"weight": "0"}, {"train": False}):
        assert content({"messages": [{**REPLY, **off}]}).messages == [{**REPLY, "weight": 0}]


@pytest.mark.parametrize(
    "answer",
    [
        {**REPLY, "reasoning_content": "Hm", "refusal": None, "audio": None, "weight": None},
        {**REPLY, "thinking": "Hm"},
        say("assistant", [{"type": "text", "text": "Be"}, {"type": "text", "text": "cause"}], reasoning="Hm"),
        say("assistant", [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Because"}]),
        say("assistant", None, refusal="Because", reasoning="Hm"),
    ],
)
def test_reasoning_and_text_parts_are_read(answer):
    assert content({"messages": [ASK, answer]}) == THOUGHT


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (say("narrator", "Hi"), "unknown role 'narrator'"),
        ({"content": "Hi"}, "needs 'role'"),
        ({"role": "user", "body": "Hi"}, "null or missing"),
        (say("assistant", None), "null or missing"),
        (say("user", "Hi", value="Other"), "both give its content"),
        (say("user", [{"type": "image_url", "image_url": {"url": "a.png"}}]), "image_url.*only text"),
        (say("user", "Hi", images=["a.png"]), "'images'.*only text"),
        (say("assistant", {"a": 1}), "should be text"),
        (say("user", "Hi", weight=0.5), "0 or 1"),
        (say("user", "Hi", tool_calls=[call({})]), "only the assistant"),
        (say("assistant", None, tool_calls=[call("{broken")]), "arguments of 'weather' is not valid JSON"),
        (say("assistant", None, tool_calls=[call("[1]")]), "should be an object"),
        (turn("function_call", '{"name": "weather", "city": "Oslo"}'), "under 'arguments'"),
        (turn("function_call", "weather(Oslo)"), "not valid JSON"),
    ],
)
def test_a_bad_message_is_named(message, cause):
    with pytest.raises(UserError, match=f"message 2 of the chat: .*{cause}"):
        content({"messages": [ASK, message]})


@pytest.mark.parametrize(
    ("more", "ids", "trained"),
    [
        ({}, [5, 6, 7, 0], [0, 1, 1, 1]),
        ({"labels": [5, -100, 7, 0], "text": "their source"}, [5, 6, 7, 0], [0, 0, 1, 1]),
        ({"attention_mask": [1, 1, 1, 0], "labels": "[-100, 6, 7, 0]"}, [5, 6, 7], [0, 1, 1]),
        ({"attention_mask": [0, 1, 1, 1], "position_ids": [1, 0, 1, 2]}, [6, 7, 0], [0, 1, 1]),
        ({"completion_mask": [0, 0, 1, 1], "labels": [5, 6, 7, -100]}, [5, 6, 7, 0], [0, 0, 1, 0]),
        ({"assistant_masks": [False, True, False, False]}, [5, 6, 7, 0], [0, 1, 0, 0]),
        ({"input_ids": []}, [], []),
    ],
)
def test_ready_tokens_get_nothing_added(more, ids, trained):
    sample = content({"input_ids": [5, 6, 7, 0], **more})
    assert (sample.input_ids.dtype, sample.trained.dtype) == ("int32", "bool")
    assert (sample.input_ids.tolist(), sample.trained.tolist()) == (ids, trained)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "shifts them"),
        ({"input_ids": [5, 6, 7], "labels": [5, 6]}, "2 values for 3"),
        ({"input_ids": [5, 6, 7], "attention_mask": [1, 0, 1]}, "padding inside"),
        ({"input_ids": [5, 6, 7], "attention_mask": [1, 1, 2]}, "only 0 and 1"),
        ({"input_ids": [5, 6, 7], "position_ids": [0, 1, 0]}, "already packed"),
        ({"input_ids": [5, 6, 7], "seq_lengths": [2, 1]}, "already packed"),
        ({"input_ids": [5, -1]}, "token ids"),
        ({"input_ids": [5, 2**32 + 6]}, "token ids"),
        ({"input_ids": [5, 2**70]}, "whole numbers"),
        ({"input_ids": [[5, 6]]}, "flat list"),
        ({"input_ids": [5, 6.5]}, "whole numbers"),
        ({"messages": []}, "no messages"),
        ({"version": 1, "data": [QA, QA]}, "wrapped in an object, under 'data'"),
        ({"turns": [{"role": "user", "text": "Why?"}]}, "match no known shape"),
        ({"messages": [SYSTEM, ASK, REPLY], "system": "Other"}, "differs"),
        ({**QA, "answer": None}, "the answer has no value"),
        ({**QA, "question": None}, "the prompt has no value"),
        ({**QA, "answer": ["a", "b"]}, "should be text"),
    ],
)
def test_a_bad_row_names_its_cause(record, cause):
    with pytest.raises(UserError, match=cause):
        content(record)


leaves = st.sampled_from(
    [None, True, 0, 1, -100, 2**63, 1.5, "", "[]", "{", "user", "gpt", "function_call", "tool", "reasoning"]
)
keys = st.sampled_from(
    [
        "role",
        "content",
        "type",
        "text",
        "tool_calls",
        "function",
        "name",
        "arguments",
        "weight",
        "parts",
        "toolUse",
        "toolResult",
        "json",
        "value",
        "train_detail",
        "human",
        "messages",
        "functionDeclarations",
        "input_schema",
        "toolSpec",
        "tools",
        "summary",
    ]
)
values = st.recursive(leaves, lambda v: st.lists(v, max_size=3) | st.dictionaries(keys, v), max_leaves=6)
messages = st.builds(
    lambda role, more: [{"role": role, "content": "a", **more}],
    leaves,
    st.dictionaries(keys, values, max_size=2),
)


@settings(max_examples=300)
@given(
    st.sampled_from([{}, QA, {"messages": [ASK, REPLY]}, {"input_ids": [1]}]),
    st.dictionaries(st.sampled_from(list(SYNONYMS)), values | messages, max_size=2),
)
def test_any_record_is_read_or_refused_and_never_crashes(base, changes):
    try:
        result = content({**base, **changes})
    except UserError as error:
        assert str(error)
    else:
        texts = [m["content"] for m in result.messages] if isinstance(result, Chat) else []
        assert all(isinstance(text, str) for text in texts)
