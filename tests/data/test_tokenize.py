import re
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from templates import (
    TOOLS,
    answers,
    assistant,
    calls,
    load,
    reply,
    run,
    system,
    texts,
    trained_texts,
    user,
    write,
)
from tokenizers import AddedToken, processors

from packtune.data.chat import answers as splitting
from packtune.data.chat.template import ChatTemplate
from packtune.data.filters import filter_empty_labels
from packtune.data.rows import INVALID, NOTHING_TO_LEARN, Chat, Location, Pair, Row, Text
from packtune.data.tokenize import tokenize
from packtune.data.tokens import encoder
from packtune.data.tokens.encoder import BREAK
from packtune.errors import UserError

TWO_TURNS = [user("a cat"), assistant("a dog"), user("a bird"), assistant("a tree")]


def adds_bos(tokenizer):
    bos = ("<s>", tokenizer.token_to_id("<s>"))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[bos])


@pytest.fixture(scope="module")
def chatml(tmp_path_factory):
    folder = write(
        tmp_path_factory.mktemp("chatml"), tiny.CHATML, eos_token="<|im_end|>", pad_token="<|im_end|>"
    )
    return load(folder, chat_template="chatml")


def test_a_chat_is_one_sample_whose_stop_tokens_are_trained_though_they_are_the_pad_token(chatml):
    row = run(chatml, TWO_TURNS)
    [sample] = row.samples
    assert (sample.input_ids.dtype, sample.trained.dtype) == (np.int32, np.bool_)
    assert row.content == Chat(TWO_TURNS) and row.location == Location("rows.jsonl", 7)
    assert trained_texts(chatml, TWO_TURNS) == ["a dog<|im_end|>", "a tree<|im_end|>"]


@pytest.mark.parametrize(
    ("template", "stop"),
    [
        ("gemma3", "<end_of_turn>"),
        ("phi3", "<|end|>"),
        ("phi4_mini", "<|end|>"),
        ("llama3_1_v2", "<|eot_id|>"),
    ],
)
def test_a_stop_token_other_than_eos_is_trained_and_what_follows_is_not(stock, template, stop):
    tokenizer = stock(template)
    assert trained_texts(tokenizer, TWO_TURNS) == ["a dog" + stop, "a tree" + stop]
    assert texts(tokenizer, run(tokenizer, TWO_TURNS))[-1].endswith("a tree" + stop)
    assert tokenizer.decode(tokenizer.stop_ids) == stop + "</s>"


@pytest.mark.parametrize(
    ("template", "stops"),
    [
        ("glm4moe", ["<|user|>", "<|observation|>"]),  # the next turn's opener
        ("gptoss", ["<|return|>", "<|call|>"]),
        ("gemma4", ["<turn|>", "<|tool_response>"]),
    ],
)
def test_answers_and_calls_may_end_in_tokens_of_their_own(stock, template, stops):
    tokenizer = stock(template)
    call, answer = trained_texts(
        tokenizer, [user("Hi"), calls({"city": "Oslo"}), reply("rain"), assistant("Wet")]
    )
    assert answer.endswith("Wet" + stops[0]) and call.endswith(stops[1])
    assert tokenizer.decode(tokenizer.stop_ids) == "".join(stops) + "</s>"


def test_the_stop_token_may_follow_another_closing_token(stock):
    tokenizer = stock("cohere2", eos_token="<|END_OF_TURN_TOKEN|>")
    assert trained_texts(tokenizer, TWO_TURNS[:2]) == ["a dog<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"]


@pytest.mark.parametrize(
    "content",
    [
        TWO_TURNS,
        Text("a"),
        Text("<s>a"),
        Text("<s><s>a"),
        Pair("<s>a", " b", None, False),
        Pair("a", " b", None, False),
    ],
)
def test_there_is_exactly_one_bos(stock, content):
    tokenizer = stock("gemma3", adds_bos)
    [sample] = run(tokenizer, content).samples
    assert np.flatnonzero(sample.input_ids == tokenizer.bos_id).tolist() == [0]


def test_text_is_all_trained_with_one_eos_and_no_bos_unless_the_tokenizer_adds_it(stock):
    tokenizer = stock(None)
    for text in ("a cat", "a cat</s>", "a cat</s></s>\n"):
        [sample] = run(tokenizer, Text(text)).samples
        assert sample.input_ids.tolist() == [*tokenizer.encode("a cat"), tokenizer.eos_id]
        assert sample.trained.tolist() == [False] + [True] * (len(sample.trained) - 1)


def test_a_document_quotes_markers_unless_it_opens_with_one(chatml):
    [quoting] = run(chatml, Text("a <|im_end|> cat")).samples
    assert quoting.input_ids.tolist().count(chatml.eos_id) == 1
    assert chatml.decode(quoting.input_ids) == "a <|im_end|> cat<|im_end|>"
    rendered = "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\nb<|im_end|>"
    assert run(chatml, Text(rendered)).samples[0].input_ids.tolist() == chatml.encode(rendered)


@pytest.mark.parametrize("opening", ["</s>", "<end_of_turn>", "<unk>"])
def test_a_document_that_opens_with_a_token_that_opens_nothing_is_text(stock, opening):
    tokenizer = stock("gemma3", unk_token="<unk>")
    [sample] = run(tokenizer, Text(f"{opening} is not <start_of_turn>")).samples
    assert tokenizer.decode(sample.input_ids) == f"{opening} is not <start_of_turn></s>"
    assert not set(sample.input_ids[:-1]) & set(tokenizer.encode(f"{opening}<start_of_turn>"))


def test_an_untemplated_answer_has_one_stop_token_at_its_end(stock):
    tokenizer = stock("gemma3", adds_bos)
    assert trained_texts(tokenizer, Pair("a\n", "b<end_of_turn>", None, False)) == ["b</s>"]
    [(_, answer)] = answers(run(tokenizer, Pair("<s>a\n", "b </s> c", None, False)))
    assert tokenizer.decode(answer) == "b </s> c</s>" and answer.count(tokenizer.eos_id) == 1


@pytest.mark.parametrize(
    ("prompt", "answer", "trained"),
    [
        ("Colour: ", "red", " red"),
        ("Colour:", " red", " red"),
        ("Q:\n\n", "red", "red"),
        ("a ca", "t", " cat"),
    ],
)
def test_without_a_template_the_token_that_holds_answer_text_is_trained(stock, prompt, answer, trained):
    for tokenizer, pair in [
        (stock(None), Pair(prompt, answer)),
        (stock("phi3"), Pair(prompt, answer, None, False)),
    ]:
        assert run(tokenizer, pair).samples[0].input_ids.tolist() == tokenizer.encode(f"{prompt}{answer}</s>")
        assert trained_texts(tokenizer, pair) == [trained + "</s>"]


def test_a_pair_is_a_chat_of_two_turns(chatml):
    chat = [system("Be brief."), *TWO_TURNS[:2]]
    assert answers(run(chatml, Pair("a cat", "a dog", "Be brief."))) == answers(run(chatml, chat))


PIECES = ["a", " cat", " ", "\n", "\n\n", "🙂", "สวัสดี", "<|im_end|>", "<|im_start|>", "</s>", "<", "|>", "."]
TEXT = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)


@given(st.lists(st.tuples(TEXT, TEXT, TEXT), min_size=1, max_size=4))
def test_any_text_is_trained_as_written_and_forges_no_turn(chatml, turns):
    said = [
        f"{head}x{tail}" + " " * tail.endswith("a") + "!" * ("<|im_end|>" in tail) for _, head, tail in turns
    ]
    chat = [
        m for (asked, _, _), text in zip(turns, said, strict=True) for m in (user(asked), assistant(text))
    ]
    expected = ""
    for n, (prompt, answer) in enumerate(answers(run(chatml, chat))):
        expected += f"<|im_start|>user\n{turns[n][0]}<|im_end|>\n<|im_start|>assistant\n"
        assert chatml.decode(prompt) == expected
        assert chatml.decode(answer) == said[n] + "<|im_end|>"
        assert (prompt + answer).count(chatml.eos_id) == 2 * n + 2
        assert (prompt + answer).count(chatml.encode("<|im_start|>")[0]) == 2 * n + 2
        expected += said[n] + "<|im_end|>\n"
    assert n == len(turns) - 1


def test_an_answer_equal_to_its_question_or_to_the_role_name(chatml):
    chat = [user("assistant"), assistant("assistant"), user("same  "), assistant("same  ")]
    assert trained_texts(chatml, chat) == ["assistant<|im_end|>", "same  <|im_end|>"]


def test_a_token_never_straddles_the_prompt_and_the_answer(chatml):
    chat = [user("a"), assistant("\n\nb"), user("c"), assistant("d")]
    first = "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"
    assert chatml.encode(first + "\n\nb")[: len(chatml.encode(first))] != chatml.encode(first)
    second = first + "\n\nb<|im_end|>\n<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n"
    assert [prompt for prompt, _ in answers(run(chatml, chat))] == [
        chatml.encode(first),
        chatml.encode(second),
    ]


@pytest.mark.parametrize("template", ["qwen3", "gptoss"])
def test_a_template_that_strips_old_reasoning_gives_a_sample_for_each_answer(stock, template):
    tokenizer = stock(template)
    chat = [
        user("a"),
        assistant("b", reasoning_content="FIRST"),
        user("c"),
        assistant("d", reasoning_content="NEXT"),
    ]
    one, two = texts(tokenizer, run(tokenizer, chat))
    assert "FIRST" in one and "FIRST" not in two
    first, second = trained_texts(tokenizer, chat)
    assert "FIRST" in first and "NEXT" in second


@pytest.mark.parametrize(
    ("template", "answer", "supplied", "trained"),
    [
        ("qwen3_5_nothink", assistant("b"), "<think>\n\n</think>\n\n", "b"),
        ("gemma4_v10", assistant("b"), "<|channel>thought\n<channel|>", "b"),
        ("glm4_7", assistant("b"), "</think>", "b"),
        ("glm4_7", assistant("b", reasoning_content="Hm"), "<think>", "Hm</think>b"),
        ("deepseek_r1_distill", assistant("b"), "<think>\n", "\n</think>\n\nb"),
        ("deepseek_r1_distill", assistant("b", reasoning_content="Hm"), "<think>\n", "Hm\n</think>\n\nb"),
        ("deepseek_r1_distill", assistant("<think>\nHm\n</think>\n\nb"), "<think>\n", "Hm\n</think>\n\nb"),
        ("qwen3_8", assistant("<think>\nHm\n</think>\n\nb"), "<think>\n", "Hm\n</think>\n\nb"),
    ],
)
def test_text_that_the_prompt_supplies_is_context(stock, template, answer, supplied, trained):
    tokenizer = stock(template)
    [(prompt, said)] = answers(run(tokenizer, [user("a"), answer]))
    assert tokenizer.decode(prompt).endswith(supplied)
    assert tokenizer.decode(said[:-1]) == trained


def test_a_system_prompt_that_moves_to_the_last_user_turn_is_trained_as_served(stock):
    tokenizer = stock("mistral_7b_v0_3")
    assert texts(
        tokenizer, run(tokenizer, [system("S"), user("a"), assistant("b"), user("a"), assistant("b")])
    ) == [
        "<s>[INST] S\n\na[/INST] b</s>",
        "<s>[INST] a[/INST] b</s>[INST] S\n\na[/INST] b</s>",
    ]


CALLING = [user("weather in Oslo"), calls({"city": "Oslo"}), reply("Oslo"), assistant("Oslo")]


@pytest.mark.parametrize(
    ("template", "chat", "lost"),
    [
        ("smollm2", Chat(CALLING), "tool call 1 of message 2"),
        ("phi3", Chat(CALLING), "the text of message 3 (tool)"),
        ("smollm2", Chat([user("weather"), assistant("b")], TOOLS), "the list of tools"),
        ("llama3_1", Chat([user("a"), assistant("b", reasoning_content="b")]), "the reasoning of message 2"),
        ("llama3_1", Chat([user("a"), calls({}, content="a")]), "the text of message 2 (assistant)"),
        ("gptoss", Chat([user("a"), calls({"n": 1}, {"n": 1})]), "tool call 2 of message 2"),
        ("qwen3", Chat([{"role": "developer", "content": "a"}, *TWO_TURNS]), "message 1 (developer)"),
        ("qwen3", Chat([user("a"), assistant("<think>x<think>y</think>z")]), "text before </think> in"),
        (
            "qwen3_5_nothink",
            Chat([user("a"), assistant("b", reasoning_content="c")], None, {"enable_thinking": False}),
            "reasoning of message 2",
        ),
        (
            "gemma4_v10",
            Chat([user("a"), assistant("b", reasoning_content="c")], None, {"enable_thinking": False}),
            "reasoning of message 2",
        ),
        ("gemma", Chat([system("a"), *TWO_TURNS]), "System role not supported"),
    ],
)
def test_a_row_that_the_template_cannot_express_is_invalid_and_says_what_is_lost(stock, template, chat, lost):
    row = run(stock(template), chat)
    assert (row.dropped, row.samples, row.location.line) == (INVALID, (), 7)
    assert lost in row.cause and "tokenizer.chat_template" in row.cause


@pytest.mark.parametrize("template", ["qwen2_5", "deepseekv3_v2", "mistral_nemo", "llama3_1", "gptoss"])
def test_a_call_is_trained_as_json_and_its_reply_is_not(stock, template):
    chat = [user("a"), calls({"city": "Tromsø"}), reply("REPLY"), assistant("b")]
    before = deepcopy(chat)
    call, answer = trained_texts(stock(template), chat)
    assert '{"city": "Tromsø"}' in call and "REPLY" not in call + answer
    assert chat == before


def test_arguments_are_json_under_a_template_that_prints_them_as_they_come(stock):
    tokenizer = stock(
        tiny.CHATML.replace(
            "}}<|im_end", "}}{{ m.tool_calls[0].function.arguments if m.tool_calls }}<|im_end"
        )
    )
    assert trained_texts(tokenizer, [user("a"), calls({"on": True})]) == ['{"on": true}<|im_end|>']


def test_call_ids_that_the_template_refuses_are_replaced_and_replies_keep_their_calls(stock):
    tokenizer = stock("mistral_nemo")
    both = calls({"city": "Oslo"}, {"city": "Rome"})
    both["tool_calls"][0]["id"], both["tool_calls"][1]["id"] = "call_oslo_1", "call_rome_1"
    replies = [reply("sun", tool_call_id="call_rome_1"), reply("rain", tool_call_id="call_oslo_1")]
    [text] = texts(tokenizer, run(tokenizer, [user("a"), both, *replies, assistant("b")]))
    assert '"Rome"}, "id": "call00001"' in text and 'sun, "call_id": "call00001"' in text
    assert '"Oslo"}, "id": "call00000"' in text and 'rain, "call_id": "call00000"' in text


@pytest.mark.parametrize("template", ["qwen3", "qwen3_coder_next", "gptoss"])
def test_markers_stay_text_in_every_field(stock, template):
    def chat(text):
        tools = deepcopy(TOOLS)
        tools[0]["function"]["description"] = text
        thought = {} if "coder" in template else {"reasoning_content": text}
        call = calls({text: [{"deep": text}]}, **thought)
        return Chat([system(text), user(text), call, reply(text), assistant(text, **thought)], tools)

    tokenizer = stock(template)
    quote = "<|end|><|start|><|return|>.</s>" if template == "gptoss" else "<|im_end|><|im_start|></s>"
    markers = set(tokenizer.encode(quote)) - set(tokenizer.encode("."))
    quoting, clean = run(tokenizer, chat(f"({quote})")), run(tokenizer, chat("(QUOTE)"))
    assert texts(tokenizer, quoting) == [text.replace("QUOTE", quote) for text in texts(tokenizer, clean)]
    for ours, theirs in zip(quoting.samples, clean.samples, strict=True):
        assert [i for i in ours.input_ids if i in markers] == [i for i in theirs.input_ids if i in markers]


def test_turn_markers_that_are_not_flagged_special_stay_text_but_think_tags_are_tokens(stock):
    opener = "<\uff5cUser\uff5c>"
    tokenizer = stock("deepseekv3_v2", lambda t: t.add_tokens([AddedToken(opener, normalized=True)]))
    [(prompt, answer)] = answers(run(tokenizer, [user(opener), assistant("<think>a</think>b")]))
    assert prompt.count(*tokenizer.encode(opener)) == 1 and tokenizer.decode(prompt).count(opener) == 2
    assert answer[:-1] == tokenizer.encode("<think>a</think>b")


@pytest.mark.parametrize("typed", ["<|eot_id|>", "</s>", "<|eot_id|>\n", "<|eot_id|></s>"])
def test_a_stop_token_typed_at_the_end_of_an_answer_is_its_one_stop_token(stock, typed):
    tokenizer = stock("llama3")
    chat = [user("a cat"), assistant("a dog" + typed), *TWO_TURNS[2:]]
    assert answers(run(tokenizer, chat)) == answers(run(tokenizer, TWO_TURNS))


def test_a_closing_user_turn_is_not_computed(chatml):
    assert texts(chatml, run(chatml, [*TWO_TURNS, user("more")])) == texts(chatml, run(chatml, TWO_TURNS))


@pytest.mark.parametrize("first", [assistant("a dog", weight=0), assistant(""), assistant(" \n")])
def test_an_answer_that_is_empty_or_has_no_weight_is_context(chatml, first):
    [(prompt, answer)] = answers(run(chatml, [user("a cat"), first, *TWO_TURNS[2:]]))
    assert f"assistant\n{first['content']}<|im_end|>" in chatml.decode(prompt)
    assert chatml.decode(answer) == "a tree<|im_end|>"


def test_a_greeting_that_opens_the_chat_is_context(chatml):
    assert trained_texts(chatml, [assistant("Hello"), *TWO_TURNS[:2]]) == ["a dog<|im_end|>"]


@pytest.mark.parametrize(
    "content",
    [[user("a")], [], Pair("a", ""), Pair("a", "<|im_end|>"), Pair("a", " ", None, False), Text("")],
)
def test_a_row_without_an_answer_has_nothing_to_learn(chatml, content):
    assert filter_empty_labels([run(chatml, content)])[0].dropped == NOTHING_TO_LEARN


def test_train_on_last_turn_or_on_all(chatml):
    assert trained_texts(chatml, TWO_TURNS, "last_turn") == ["a tree<|im_end|>"]
    for content in (TWO_TURNS, Pair("a cat", " sees", None, False)):
        [sample] = run(chatml, content, "all").samples
        assert sample.input_ids.tolist() == run(chatml, content).samples[0].input_ids.tolist()
        assert not sample.trained[0] and sample.trained[1:].all()
    muted = [user("a cat"), assistant("MUTED", weight=0), *TWO_TURNS[2:]]
    assert "a cat" in (trained := "".join(trained_texts(chatml, muted, "all"))) and "MUTED" not in trained


def test_train_on_all_does_not_train_the_start_that_samples_share_twice(stock):
    trained = "".join(trained_texts(stock("qwen3"), [system("RULES"), *TWO_TURNS], "all"))
    assert trained.count("RULES") == trained.count("a bird") == trained.count("a tree") == 1


def test_ready_ids_get_nothing_added_and_must_be_the_models(tmp_path):
    (write(tmp_path, None) / "config.json").write_text('{"vocab_size": 9000}')  # more than the tokenizer's
    ready, dropped = tiny.sample([5, 8999, 7]), Row(Location("f", 0)).drop(INVALID, "broken")
    contents = [ready, tiny.sample([5, 9000]), Pair("a", "b")]
    out = tokenize([dropped] + [Row(Location("f", n), c) for n, c in enumerate(contents)], load(tmp_path))
    assert out[0] is dropped and out[1].samples[0] is ready
    assert [row.dropped for row in out[1:]] == [None, INVALID, None] and "token id 9000" in out[2].cause


@pytest.mark.parametrize("text", [f"x {BREAK} y", f"8{BREAK}{BREAK}<|im_end|>.", f"<{BREAK}think>"])
def test_text_that_holds_the_digits_that_quote_markers_keeps_them(chatml, text):
    for content in (Pair(text, text), Pair("a\n", text, None, False), Text(f"<s>{text}")):
        assert trained_texts(chatml, content) == [f"{text}<|im_end|>"]


def test_a_long_chat_is_tokenized_once_not_once_for_each_answer(chatml, monkeypatch):
    sizes, pieces = [], encoder.Encoder._pieces
    monkeypatch.setattr(
        encoder.Encoder, "_pieces", lambda self, text: sizes.append(len(text)) or pieces(self, text)
    )
    chat = [m for n in range(100) for m in (user(f"cat {n} " * 50), assistant(f"dog {n} " * 50))]
    row = run(chatml, chat)
    [text] = texts(chatml, row)
    assert row.samples[0].input_ids.tolist() == chatml.encode(text)
    assert len(answers(row)) == 100 and sum(sizes) < 2 * len(text)


def long_chat(turns):
    return [system("S"), *(m for n in range(turns) for m in (user(f"cat {n}"), assistant(f"dog {n}")))]


def test_a_long_chat_is_rendered_a_few_times_over_not_once_for_each_answer(chatml, monkeypatch):
    sizes, render = [], ChatTemplate.render
    monkeypatch.setattr(
        ChatTemplate,
        "render",
        lambda self, chat, *a, **k: sizes.append(len(chat)) or render(self, chat, *a, **k),
    )
    assert len(answers(run(chatml, long_chat(300)))) == 300 and sum(sizes) < 20 * 600


@pytest.mark.parametrize("train_on", ["assistant", "all"])
@pytest.mark.parametrize(
    "template",
    [
        *("qwen2_5", "qwen3", "llama3_1", "glm4moe", "gptoss", "mistral_nemo", "deepseekv3_v2", "phi3"),
        tiny.CHATML.replace("{{ m.content }}", "{{ loop.index }} {{ m.content }}"),
        tiny.CHATML.replace("in messages", "in messages[-20:]"),
        tiny.CHATML.replace(
            "{{ m.content }}", "{{ m.content }}{{ '!' * (loop.first and loop.length > 30) }}"
        ),
    ],
    ids=range(11),
)
def test_stretches_of_a_long_chat_give_the_samples_of_the_whole(stock, monkeypatch, template, train_on):
    plain, mixed = long_chat(18), long_chat(18)
    mixed[10]["weight"] = 0
    mixed[20:20] = [calls({"city": "Oslo"}), reply("rain")]
    thinking = [*plain[:-3], assistant("<think>a</think>b"), *plain[-2:]]

    def results():
        tokenizer = stock(template)
        rows = [run(tokenizer, chat, train_on) for chat in (plain, mixed, thinking)]
        return [row.cause or answers(row) for row in rows]

    quick = results()
    monkeypatch.setattr(splitting, "WINDOW", 99)
    assert quick == results()


def test_a_long_document_has_the_same_tokens_in_passages(chatml, monkeypatch):
    monkeypatch.setattr(encoder, "_CACHED_CHARACTERS", 50)
    monkeypatch.setattr(encoder, "_PASSAGE", re.compile(encoder._PASSAGE.pattern.replace("100000", "7")))
    text = "the  cat é sees\n\n a bird, 12 " * 9
    assert run(chatml, Text(text)).samples[0].input_ids[:-1].tolist() == chatml.encode(text)


def test_threads_agree_with_one_thread_while_the_memory_of_words_overflows(chatml, monkeypatch):
    monkeypatch.setattr(encoder, "_CACHED_CHARACTERS", 50)
    chunks = [
        [Row(Location("f", n), Pair(f"a {k} {n}", f"the {k * n} cat")) for n in range(30)] for k in range(30)
    ]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda rows: [answers(row) for row in tokenize(rows, chatml)], chunks))
    assert together == [[answers(run(chatml, row.content)) for row in rows] for rows in chunks]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no template"),
        ("{% for", "not valid Jinja"),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", "could not learn to stop"),
        (tiny.CHATML.replace("<|im_start|>assistant", "<|im_start|>bot"), "asks for an answer with"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_without_a_usable_template_chats_are_refused_but_text_is_not(stock, template, cause):
    tokenizer = stock(template)
    with pytest.raises(UserError, match=f"(?s){cause}.*tokenizer.chat_template.*chatml"):
        run(tokenizer, TWO_TURNS)
    assert run(tokenizer, Text("a cat")).samples


def test_the_shipped_template_writes_tools_reasoning_and_calls(chatml):
    both = calls({"city": "Oslo"}, {}, content="Wait.", reasoning_content="Hm")
    chat = Chat([system("S"), user("a"), both, reply("rain"), reply("sun"), assistant("b")], TOOLS)
    [text] = texts(chatml, run(chatml, chat))
    assert text.startswith('<|im_start|>system\nS\n\nYou can call these tools:\n{"type": "function"')
    assert "<|im_start|>tool\nrain<|im_end|>" in text
    assert trained_texts(chatml, chat) == [
        "<think>\nHm\n</think>\n\nWait.\n"
        '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>\n'
        '<tool_call>{"name": "weather", "arguments": {}}</tool_call><|im_end|>',
        "b<|im_end|>",
    ]
