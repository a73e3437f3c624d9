import json
import shutil
import subprocess
import sys
from array import array
from unittest import mock

import pytest
import sentencepiece
import tiny
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from templates import MISTRAL, STOCK, TOOLS, answers, assistant, load, run, trained_texts, user, write
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from packtune.data.rows import Chat, Pair, Text
from packtune.data.tokens import encoder as encoder_module
from packtune.data.tokens.encoder import Encoder
from packtune.errors import UserError

V3 = MISTRAL / "mistral_instruct_tokenizer_240323.model.v3"
CHAT = [user("a red cat"), assistant("The dog, 42."), user("and?"), assistant("a bird")]
PIECES = [
    *tiny.WORDS[:6],
    " ",
    " ",
    "  ",
    "\n",
    "\t",
    "\r\n",
    ".",
    "'s",
    "12345",
    "é",
    "\u0301",
    "🙂",
    "中文",
    "\xa0",
    "\u2028",
    "\u0663",
]
TEXT = st.lists(st.sampled_from(PIECES), max_size=25).map("".join)


@pytest.fixture(scope="module", params=["mistral", "unigram", "bpe"])
def spm(request, tmp_path_factory):
    """A SentencePiece file, the library's reading of it, and ours with the shipped template."""
    file = V3
    if request.param != "mistral":
        prefix = tmp_path_factory.mktemp("spm") / "tiny"
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([" ".join(tiny.WORDS[n:]) + " </ s> user." for n in range(20)]),
            model_prefix=str(prefix),
            model_type=request.param,
            vocab_size=310,
            hard_vocab_limit=False,
            byte_fallback=True,
            control_symbols=["<|im_start|>", "<|im_end|>"],
            minloglevel=2,
            num_threads=1,
        )
        file = prefix.with_suffix(".model")
    return sentencepiece.SentencePieceProcessor(str(file)), load(file, chat_template="chatml")


@given(TEXT)
def test_sentencepiece_text_gets_the_tokens_that_its_library_gives(spm, text):
    library, tokenizer = spm
    text = "a" + text.replace("\u0301", "")
    assert run(tokenizer, Text(text)).samples[0].input_ids.tolist() == [1, *library.encode(text), 2]
    assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.vocab_size - len(tokenizer.new_ids)) == (
        1,
        2,
        library.vocab_size(),
    )


def test_a_rendered_control_token_is_the_token_and_a_quoted_one_is_text(spm):
    library, tokenizer = spm
    [(prompt, answer)] = answers(run(tokenizer, [user("a <s> cat"), assistant("a </s> dog")]))
    assert prompt[0] == 1 and prompt.count(1) == 1
    assert not any(library.is_control(token) for token in answer[:-1])
    assert library.decode(answer[:-1]) == "a </s> dog" and answer[-1] == tokenizer.stop_ids[0]


def test_a_bare_sentencepiece_file_is_saved_for_transformers(spm, tmp_path):
    _, tokenizer = spm
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    tokenizer.save(tmp_path)
    saved = AutoTokenizer.from_pretrained(tmp_path)
    for n, (prompt, _) in zip((1, 3), answers(run(tokenizer, CHAT)), strict=True):
        assert saved.apply_chat_template(CHAT[:n], add_generation_prompt=True)["input_ids"] == prompt
    assert saved("a red cat")["input_ids"] == [1, *tokenizer.encode("a red cat")]
    assert saved.eos_token == "<|im_end|>"
    assert answers(run(load(tmp_path), CHAT)) == answers(run(tokenizer, CHAT))


def test_mistral_chats_get_the_tokens_of_mistrals_own_library():
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    tokenizer = load(V3, chat_template=str(STOCK / "mistral_7b_v0_3.jinja"))
    chat = [{"role": "system", "content": "Be brief."}, *CHAT]
    expected = MistralTokenizer.v3().encode_chat_completion(ChatCompletionRequest(messages=chat[:-1])).tokens
    assert answers(run(tokenizer, chat))[-1] == (expected, [*tokenizer.encode("a bird"), 2])


@pytest.mark.parametrize("legacy", [True, False])
def test_a_sentencepiece_folder_with_added_tokens_is_read_as_transformers_reads_it(tmp_path, legacy):
    shutil.copy(MISTRAL / "tokenizer.model.v1", tmp_path / "tokenizer.model")
    names = {0: "<unk>", 1: "<s>", 2: "</s>", 32000: "<|im_end|>", 32001: "<|im_start|>"}
    added = {i: {"content": name, "special": True, "normalized": False} for i, name in names.items()}
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "added_tokens_decoder": added}
    settings |= {
        "eos_token": "<|im_end|>",
        "chat_template": tiny.CHATML.replace("assistant\n", "assistant: "),
    }
    settings["chat_template"] = settings["chat_template"].replace("}}\n", "}}: ")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer, oracle = load(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert (tokenizer.vocab_size, tokenizer.stop_ids) == (32002, [32000])
    for n, (prompt, answer) in zip((1, 3), answers(run(tokenizer, CHAT)), strict=True):
        assert oracle.apply_chat_template(CHAT[:n], add_generation_prompt=True)["input_ids"] == prompt
        # The prompt ends in a space of its own, so the answer must not bring another.
        assert tokenizer.decode(prompt + answer).endswith(f"assistant: {CHAT[n]['content']}<|im_end|>")


SPLIT = r"(?i:'s)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
PIPELINES = {  # normalizer, pre-tokenizer, how <m> is matched, and whether words may be tokenized alone
    "gpt2": (None, pre_tokenizers.ByteLevel(add_prefix_space=True), {}, True),
    "qwen": (
        normalizers.NFC(),
        pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(SPLIT), "isolated"), BYTES]),
        {},
        True,
    ),
    "first": (None, pre_tokenizers.Metaspace(prepend_scheme="first"), {}, True),
    "lstrip": (None, pre_tokenizers.ByteLevel(), {"lstrip": True}, True),
    "rstrip": (None, pre_tokenizers.ByteLevel(), {"rstrip": True}, False),
    "phrases": (None, BYTES, {}, False),
    "prepend": (normalizers.Prepend("▁"), pre_tokenizers.Metaspace(prepend_scheme="never"), {}, False),
}


@pytest.fixture(scope="module", params=PIPELINES)
def pipeline(request):
    normalizer, pre_tokenizer, matching, by_word = PIPELINES[request.param]
    library = tokenizers.Tokenizer(tokenizers.models.BPE())
    library.normalizer, library.pre_tokenizer = normalizer, pre_tokenizer
    corpus = [a + b + c for a in PIECES for b in PIECES for c in ("", " the")] + ["<m></s>"]
    library.train_from_iterator(corpus, tokenizers.trainers.BpeTrainer(vocab_size=300, show_progress=False))
    library.add_special_tokens([AddedToken("<m>", normalized=False, **matching), "</s>"])
    encoder = Encoder(library, ["<m>", "</s>"], ["<m>", "</s>"])
    assert encoder._can_encode_by_word == by_word
    return library, encoder


@given(st.lists(st.lists(TEXT | st.sampled_from(["<m>", "</s>"]), max_size=5).map("".join), max_size=4))
def test_remembering_turns_and_words_changes_no_token(pipeline, texts):
    library, encoder = pipeline
    assert [array("i", ids).tolist() for ids in encoder.encode(texts)] == [
        library.encode(t).ids for t in texts
    ]


def test_a_continuation_gets_no_leading_space(pipeline):
    library, encoder = pipeline
    ids = array("i", encoder.encode_continuation("the</s>"))
    assert "".join(map(library.id_to_token, ids)) == "the</s>"


def test_truncation_and_padding_in_tokenizer_json_do_not_act(tmp_path):
    def limit(tokenizer):
        tokenizer.enable_truncation(4)
        tokenizer.enable_padding(length=200)

    limited, free = load(write(tmp_path / "a", "qwen2", limit)), load(write(tmp_path / "b", "qwen2"))
    assert answers(run(limited, CHAT)) == answers(run(free, CHAT))
    assert limited.encode("a red cat sees a dog") == free.encode("a red cat sees a dog")


def test_special_tokens_come_from_either_file_in_either_form(tmp_path):
    write(tmp_path, None, bos_token={"__type": "AddedToken", "content": "<s>"}, eos_token=None)
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": {"content": "</s>"}}')
    tokenizer = load(tmp_path)
    assert [tokenizer.bos_id, tokenizer.eos_id] == tokenizer.encode("<s></s>")
    assert load(write(tmp_path, None, bos_token=None)).bos_id is None


def test_named_templates_are_chosen_and_saved_as_transformers_does(tmp_path):
    write(tmp_path, tiny.CHATML, model_max_length=77)
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text())
    named = {"default": tiny.CHATML, "tool_use": "{{ tools | tojson }}" + tiny.CHATML}
    settings["chat_template"] = [{"name": name, "template": text} for name, text in named.items()]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = load(tmp_path)
    tokenizer.save(tmp_path / "ours")
    saved = AutoTokenizer.from_pretrained(tmp_path / "ours")
    assert (saved.chat_template, saved.model_max_length) == (named, 77)
    saved.save_pretrained(tmp_path / "theirs")  # as .jinja files
    for tools in (None, TOOLS):
        expected = saved.apply_chat_template(CHAT[:1], tools, add_generation_prompt=True)["input_ids"]
        for loaded in (tokenizer, load(tmp_path / "theirs")):
            assert answers(run(loaded, Chat(CHAT, tools)))[0][0] == expected


def test_a_template_file_wins_over_the_config_and_the_setting_over_both(tmp_path):
    write(tmp_path, tiny.CHATML)
    (tmp_path / "chat_template.jinja").write_text("FILE" + tiny.CHATML)
    (tmp_path / "mine.txt").write_text("MINE" + tiny.CHATML, encoding="utf-8-sig", newline="\r\n")
    for tokenizer, start in [
        (load(tmp_path), "FILE"),
        (load(tmp_path, chat_template=str(tmp_path / "mine.txt")), "MINE"),
    ]:
        tokenizer.save(tmp_path / start)
        assert AutoTokenizer.from_pretrained(tmp_path / start).chat_template == start + tiny.CHATML


def test_the_clock_is_pinned_and_the_fingerprint_follows_content(tmp_path):
    folder = write(tmp_path / "a", "llama3_2")
    tokenizer = load(folder, date="2024-03-09")
    assert "Today Date: 09 Mar 2024" in tokenizer.decode(run(tokenizer, CHAT).samples[0].input_ids)
    same = load(shutil.copytree(folder, tmp_path / "b"), date="2024-03-09")
    others = [
        load(folder),
        load(folder, date="2024-03-09", chat_template="chatml"),
        load(write(folder, "llama3_2", eos_token="<|eot_id|>"), date="2024-03-09"),
        load(write(folder, "llama3_2", lambda t: t.add_tokens(["new"])), date="2024-03-09"),
    ]
    assert same.fingerprint == tokenizer.fingerprint
    assert len({t.fingerprint for t in [tokenizer, *others]}) == 5


def test_markers_that_a_chosen_template_brings_become_tokens(tmp_path):
    plain, taught = load(write(tmp_path, None)), load(tmp_path, chat_template="chatml")
    assert taught.new_ids == [plain.vocab_size, plain.vocab_size + 1]
    assert trained_texts(taught, Pair("a", "b")) == ["b<|im_end|>"]
    taught.save(tmp_path / "saved")
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").encode("<|im_end|>")[-1:] == taught.stop_ids[:1]


def test_markers_that_the_model_knows_as_text_stay_text(tmp_path):
    own = "{% for m in messages %}<|turn|>{{ m.content }}{{ eos_token }}{% endfor %}"
    plain = load(write(tmp_path, None))
    (tmp_path / "chat_template.jinja").write_text(own)
    (tmp_path / "edited.txt").write_text("Hello" + own)
    for tokenizer in (load(tmp_path), load(tmp_path, chat_template=str(tmp_path / "edited.txt"))):
        assert (tokenizer.vocab_size, tokenizer.new_ids) == (plain.vocab_size, [])


@pytest.mark.parametrize(
    ("file", "text", "settings", "message"),
    [
        ("tokenizer.json", None, {}, "no tokenizer.json or tokenizer.model"),
        ("tokenizer.json", "{", {}, "tokenizer.json is not a tokenizer"),
        ("tokenizer_config.json", "{,}", {}, "tokenizer_config.json is not a JSON object"),
        ("tokenizer_config.json", None, {}, "Add eos_token"),
        ("other", "", {"chat_template": "missing.jinja"}, "missing.jinja.*No such file"),
        ("bad.model", "not a model", {}, "bad.model is no SentencePiece model"),
    ],
)
def test_a_broken_set_up_names_its_cause(tmp_path, file, text, settings, message):
    write(tmp_path, None)
    (tmp_path / file).unlink() if text is None else (tmp_path / file).write_text(text)
    with pytest.raises(UserError, match=message):
        load(tmp_path / file if file == "bad.model" else tmp_path, **settings)


def test_tokenizing_imports_neither_torch_nor_transformers():
    code = "import sys, packtune.data.tokenize, packtune.data.tokens.spm\n"
    code += "print({'torch', 'transformers'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


RUNS = st.tuples(st.sampled_from([*PIECES, "<m>", "a", "1"]), st.sampled_from([1, 1, 1, 2, 7, 70]))
LONG_TEXT = st.lists(RUNS, min_size=30, max_size=90).map(lambda runs: "".join(p * n for p, n in runs))


def in_small_windows(tokenizer, text):
    with mock.patch.multiple(encoder_module, _WINDOW=120, _OVERLAP=60):
        return array("i", tokenizer.encode([text])[0]).tolist()


@given(LONG_TEXT)
def test_windows_change_no_token(pipeline, text):
    library, encoder = pipeline
    assert in_small_windows(encoder, text) == library.encode(text).ids


@given(LONG_TEXT)
def test_windows_change_no_sentencepiece_token(spm, text):
    _, tokenizer = spm
    assert in_small_windows(tokenizer.encoder, text) == tokenizer.encode(text)
