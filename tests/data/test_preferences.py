"""Preference rows and weights, from a file to the token store."""

import csv
import json
from functools import partial

import numpy as np
import pytest
import templates

from packtune.config.data import DataConfig, TokenizerConfig
from packtune.data import filter_pairs, limit_length, load_tokenizer, standard_stages, tokenize_pairs
from packtune.data.load import open_ledgers

# Like Qwen3's, it writes an earlier answer otherwise than the last.
REWRITING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ '~' if m.role == 'assistant' and not loop.last }}"
    "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture
def read(tiny_model, tmp_path):
    """The store of some records, and the text and weight of each run of like tokens in a sample."""

    def read(*records, pairs=True, suffix="jsonl", template=None, source=(), released=False, **options):
        file = tmp_path / f"{len(list(tmp_path.iterdir()))}.{suffix}"
        with file.open("w", newline="") as out:
            if suffix == "csv":
                cells = [[x if isinstance(x, str) else json.dumps(x) for x in r.values()] for r in records]
                csv.writer(out).writerows([records[0], *cells])
            else:
                out.write("\n".join(map(json.dumps, records)))
        if template and template != "chatml":
            (template_file := tmp_path / "template.jinja").write_text(template)
            template = str(template_file)
        read.tokenizer = tokenizer = load_tokenizer(TokenizerConfig(str(tiny_model), template))
        cfg = DataConfig({"path": str(file), **dict(source)}, **options)
        stages = standard_stages(cfg, tokenizer)
        if pairs:
            limit = partial(limit_length, max_length=cfg.max_length, truncate=cfg.truncate)
            stages = [partial(tokenize_pairs, tokenizer=tokenizer), limit, filter_pairs]
        return open_ledgers(cfg, stages, split_by_position=released)[0].accounts[0].rows

    def trained(samples):
        runs = []
        for ids, weights in samples:
            edges = np.flatnonzero(np.diff(weights.astype(float))) + 1
            for run, (weight, *_) in zip(np.split(ids, edges), np.split(weights, edges), strict=True):
                text = read.tokenizer.decode(run).removesuffix("<|im_end|>")
                runs += [] if not weight else [text] if weight == 1 else [(text, float(weight))]
        return runs

    read.trained = trained
    return read


def say(role, text, **more):
    return {"role": role, "content": text, **more}


def dropped(store):
    return [(row.location.line, row.dropped, row.cause) for row in store.dropped_rows()]


BEFORE = [say("user", "2+2?"), say("assistant", "5"), say("user", "No")]
YES, NO = say("assistant", "1"), say("assistant", "0")  # Either could be taken for a mark.
WHOLE = {"chosen": [*BEFORE, YES], "rejected": [*BEFORE, NO]}
SHAREGPT = [
    {"from": {"user": "human"}.get(m["role"], "gpt"), "value": m["content"]} for m in [*BEFORE, YES, NO]
]
TRANSCRIPT = "\n\nHuman: 2+2?\n\nAssistant: 5\n\nHuman: No\n\nAssistant: "
ALPACA = {"instruction": "No", "input": "", "history": [["2+2?", "5"]]}
LAYOUTS = {
    "TRL": {"prompt": BEFORE, "chosen": [YES], "rejected": [NO]},
    "TRL, implied": WHOLE,
    "UltraFeedback": WHOLE | {"prompt": "2+2?", "messages": WHOLE["chosen"]},
    "LLaMA-Factory": {"conversations": SHAREGPT[:3], "chosen": SHAREGPT[3], "rejected": SHAREGPT[4]},
    "LLaMA-Factory, Alpaca": ALPACA | {"chosen": "1", "rejected": "0"},
    "LLaMA-Factory, older": ALPACA | {"output": ["1", "0"]},
    "OpenAI": {"input": {"messages": BEFORE}, "preferred_output": [YES], "non_preferred_output": [NO]},
    "hh-rlhf": {"chosen": TRANSCRIPT + "1", "rejected": TRANSCRIPT + "0"},
    "hh-rlhf, with its question": {"prompt": "No", "chosen": TRANSCRIPT + "1", "rejected": TRANSCRIPT + "0"},
    "JSON text": {"prompt": json.dumps(BEFORE), "chosen": json.dumps([YES]), "rejected": "0"},
    "ms-swift": {"messages": WHOLE["chosen"], "rejected_response": "0"},
    "numbers": {"prompt": BEFORE, "chosen": 1, "rejected": 0},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_samples_that_fine_tuning_gives_each_answer(read, layout):
    context = [BEFORE[0], BEFORE[1] | {"weight": 0}, BEFORE[2]]
    alone = read(*({"messages": [*context, answer]} for answer in (YES, NO)), pairs=False)
    for suffix in ("jsonl", "csv") if layout in ("TRL", "TRL, implied", "hh-rlhf", "OpenAI") else ("jsonl",):
        store = read(LAYOUTS[layout], suffix=suffix)
        assert not dropped(store) and not store.unread
        np.testing.assert_equal(store[0].answers, (alone[0].samples, alone[1].samples))


def test_columns_can_be_mapped_and_a_row_with_one_answer_says_how(read):
    record = {"q": "2+2?", "good": "4", "poor": "5"}
    assert "chosen: COLUMN, rejected: COLUMN" in dropped(read(record))[0][2]
    store = read(record, source={"columns": {"prompt": "q", "chosen": "good", "rejected": "poor"}})
    assert list(map(read.trained, store[0].answers)) == [["4"], ["5"]]


def test_an_answer_that_reasons_and_one_that_does_not_follow_one_prompt(read):
    qwen3 = (templates.STOCK / "qwen3.jinja").read_text()
    plain = {"prompt": "2+2?", "chosen": "4", "rejected": "5"}
    store = read(plain | {"chosen": [say("assistant", "4", reasoning_content="Hm")]}, plain, template=qwen3)
    assert read.trained(store[0].samples) == ["<think>\nHm\n</think>\n\n4", "<think>\n\n</think>\n\n5"]
    assert read.trained(store[1].samples) == ["4", "5"]


def test_plain_texts_have_their_common_start_for_a_prompt(read):
    [(chosen,), (rejected,)] = read({"chosen": "the cat sees", "rejected": "the cat stone"})[0].answers
    assert read.trained([chosen, rejected]) == [" sees", " stone"]
    assert read.tokenizer.decode(chosen.input_ids) == "the cat sees<|im_end|>"


@pytest.mark.parametrize(("template", "samples"), [(None, (1, 1)), (REWRITING, (2, 1))])
def test_all_answers_count_from_where_two_chats_part(read, template, samples):
    more = [say("assistant", "3"), say("user", "Again"), YES]
    row = read({"chosen": [*BEFORE, *more], "rejected": [*BEFORE, NO]}, template=template)[0]
    assert list(map(read.trained, row.answers)) == [["3", "1"], ["0"]]
    assert tuple(map(len, row.answers)) == samples


def test_tools_are_in_both_prompts_and_a_call_is_an_answer(read):
    call = say("assistant", None, tool_calls=[{"function": {"name": "add", "arguments": "{}"}}])
    tools = [{"type": "function", "function": {"name": "add", "description": "Sums."}}]
    record = {"input": {"messages": BEFORE, "tools": tools}, "preferred_output": [call], "rejected": [NO]}
    row = read(record, template="chatml")[0]
    assert all("Sums." in read.tokenizer.decode(ids) for ids, _ in row.samples)
    [called], [said] = map(read.trained, row.answers)
    assert '"add"' in called and said == "0"


CALL = say("assistant", "", tool_calls=[{"function": {"name": "add", "arguments": {}}}])


@pytest.mark.parametrize(
    "before",
    [[BEFORE[0], CALL, say("tool", "4")], [say("assistant", "Hello"), BEFORE[0]]],
    ids=["after a tool's result", "after a greeting"],
)
def test_a_prompt_that_whole_chats_repeat_stands_once_and_is_not_trained(read, before):
    chosen, rejected = [*before, YES], [*before, NO]
    whole, swift = {"chosen": chosen, "rejected": rejected}, {"messages": chosen, "rejected_response": "0"}
    rows = [{"prompt": before, "chosen": [YES], "rejected": [NO]}, whole, swift]
    rows += [whole | {"prompt": before}, whole | {"prompt": "2+2?"}]
    rows += [
        whole | {"prompt": "2+2?", "messages": chosen},
        {"messages": chosen, "rejected_messages": rejected},
    ]
    store = read(*rows, template="chatml")
    assert not dropped(store) and read.trained(store[0].samples) == ["1", "0"]
    for row in range(1, len(rows)):
        np.testing.assert_equal(store[row].answers, store[0].answers)


def test_a_chat_column_that_is_the_chosen_chat_does_not_decide_where_the_two_part(read):
    chosen, rejected = [*BEFORE, YES], [BEFORE[0], say("assistant", "6"), BEFORE[2], NO]
    whole = {"prompt": "2+2?", "chosen": chosen, "rejected": rejected}
    store = read(whole | {"messages": chosen}, {"messages": chosen, "rejected_messages": rejected})
    assert [read.trained(store[row].samples) for row in range(2)] == [["5", "1", "6", "0"]] * 2


def test_a_row_with_an_unusable_answer_is_dropped_whole_and_counted(read):
    good, long = {"prompt": "a", "chosen": "cat", "rejected": "dog"}, "the cat " * 40
    rows = [
        (good | {"rejected": "cat"}, "equal_answers", "same"),
        (WHOLE | {"rejected": WHOLE["chosen"]}, "equal_answers", "same"),
        (good | {"chosen": " "}, "nothing_to_learn", "chosen answer is empty"),
        (good | {"rejected": None}, "nothing_to_learn", "rejected answer is empty"),
        (WHOLE | {"rejected": BEFORE}, "nothing_to_learn", "rejected answer is empty"),
        (WHOLE | {"chosen": []}, "nothing_to_learn", "chosen answer is empty"),
        (good | {"rejected": long}, "too_long", "limit"),
        (good | {"weight": 0}, "unwanted", "weight"),
        (WHOLE | {"rejected": [say("user", "3+3?"), NO]}, "invalid", "different prompts"),
        ({"chosen": "cat", "rejected": "dog"}, "invalid", "prompt has no value"),
        ({"prompt": None, "chosen": "the cat", "rejected": "the dog"}, "invalid", "prompt has no value"),
        ({"text": "Who?", "chosen": "the cat", "rejected": "the dog"}, "invalid", "prompt has no value"),
        (good | {"chosen": [YES | {"weight": 2}]}, "invalid", "differ in weight"),
        (good | {"reasoning": "The first is better."}, "invalid", "either answer's"),
        ({key: str(chat) for key, chat in WHOLE.items()}, "invalid", "as Python prints"),
        (good | {"prompt": str(BEFORE)}, "invalid", "as Python prints"),
    ]
    store = read(*(row for row, _, _ in rows), good, max_length=60)
    assert (len(store), store.tally.samples) == (1, 2)
    for (_, reason, cause), (_, expected, words) in zip(dropped(store), rows, strict=True):
        assert reason == expected and words in cause, cause
    cut = read(good | {"chosen": long + "a", "rejected": long + "b"}, max_length=60, truncate=True)
    assert dropped(cut) == [(1, "equal_answers", "the two answers are the same after truncation")]


QA = {"prompt": "2+2?", "completion": "4"}


@pytest.mark.parametrize("template", [None, REWRITING])
def test_weights_of_a_row_and_of_its_messages_multiply(read, template):
    chat = [BEFORE[0], BEFORE[1] | {"weight": -1}, BEFORE[2], YES, BEFORE[2], NO | {"weight": "0.25"}]
    store = read(QA, {"messages": chat, "weight": 2}, {"messages": chat}, pairs=False, template=template)
    expected = [["4"], [("5", -2), ("1", 2), ("0", 0.5)], [("5", -1), "1", ("0", 0.25)]]
    assert [read.trained(store[row].samples) for row in range(3)] == expected
    assert store.tally.weighted == 2 and store[0].samples[0].trained.dtype == bool


def test_a_weight_holds_for_every_shape_and_spelling(read):
    rows = [{"text": "cat dog"}, {"input_ids": [5, 6, 7]}, QA]
    store = read(*(row | {"weight": -0.5} for row in rows), pairs=False, max_length=50)
    assert all(set(store[row].samples[0].trained) == {0, -0.5} for row in range(3))
    store = read(*(QA | {"Advantage": x} for x in ("-1", ".5", "+2e0", "1")), **DECLARED, suffix="csv")
    assert [store[row].samples[0].trained[-1] for row in range(4)] == [-1, 0.5, 2, 1]
    assert read.trained(read(LAYOUTS["TRL"] | {"weight": 3})[0].samples) == [("1", 3), ("0", 3)]


DECLARED = {"pairs": False, "source": {"marks": {"advantage": "weight"}}}


def test_a_weight_that_cannot_be_honoured_is_refused(read):
    rows = [QA | {"weight": "-0,5"}, QA | {"weight": 1e300}, {"messages": [BEFORE[0] | {"weight": 0.5}, YES]}]
    rows += [{"messages": [BEFORE[0], say("assistant", [{"text": "4", "weight": 0.5}])]}]
    rows += [QA | {"weight": typed} for typed in ("(1.5)", "1.5-", "#DIV/0!", float("nan"))]
    rows += [QA | {"advantage": unknown} for unknown in (float("nan"), "", "n/a")]
    assert [reason for _, reason, _ in dropped(read(*rows, **DECLARED))] == ["invalid"] * 11
    assert dropped(read(QA | {"weight": -100}, pairs=False))[0][1] == "unwanted"


def test_an_answer_of_negative_weight_is_never_trained_as_part_of_a_prompt(read):
    chat = {"messages": [BEFORE[0], BEFORE[1] | {"weight": -1}, BEFORE[2], YES]}
    runs = read.trained(read(chat, pairs=False, template=REWRITING, train_on="all")[0].samples)
    assert ("5", -1) in runs and not any("5" in run for run in runs if isinstance(run, str))


def test_weights_decide_a_run_unless_it_began_before_they_were_read(read):
    plain, half = (read(QA | {"weight": weight}, pairs=False).fingerprint for weight in (1, 0.5))
    old, negative = (read(QA | {"weight": weight}, pairs=False, released=True) for weight in (0.5, -0.5))
    assert len({plain, half, negative.fingerprint}) == 3
    assert old.fingerprint == plain and read.trained(old[0].samples) == ["4"]
