import json
import shutil

import pytest
import templates
import tiny
import torch
from model.test_family_recipes import load, write_family
from training.jobs import ROOT, refuse, succeed
from transformers import AutoModelForCausalLM, AutoTokenizer

from packtune.model import load_model
from packtune.model.generation import generate

GENERATE = ROOT / "tools" / "generate.py"


@pytest.fixture(scope="module")
def parrot(tiny_model, tmp_path_factory):
    """The folder of a run that learnt two answers by heart."""
    folder = tmp_path_factory.mktemp("parrot")
    pairs = {"the cat": "sees a red bird, née 猫.", "the dog": "likes the river."}
    rows = [json.dumps({"prompt": prompt, "completion": answer}) for prompt, answer in pairs.items()]
    (folder / "pairs.jsonl").write_text("\n".join(rows))
    data = [f"model.path={tiny_model}", f"data.train={folder / 'pairs.jsonl'}"]
    succeed(*data, "train.steps=50", "optimizer.lr=2e-2", f"output_dir={folder / 'run'}")
    return folder / "run"


def test_a_runs_model_gives_the_answer_that_it_learnt_and_nothing_else(parrot):
    assert succeed(parrot, "--prompt", "the cat", script=GENERATE) == "sees a red bird, née 猫.\n"


@pytest.mark.parametrize("template", [True, False])
def test_the_text_is_that_of_transformers_and_a_cut_is_reported(tmp_path, template):
    tiny.write_model(tmp_path, "qwen3", head_dim=8)
    tiny.write_tokenizer(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    chat = [{"role": "system", "content": "one bird"}, {"role": "user", "content": "a red"}]
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    if not template:
        text = "one bird\n\na red"
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    ids = torch.tensor([tokenizer.encode(text)])
    output = AutoModelForCausalLM.from_pretrained(tmp_path).generate(ids, max_new_tokens=6)
    expected = tokenizer.decode(output[0, ids.shape[1] :])

    never_bf16 = "from packtune.kernels import device; device.has_bf16 = None"  # The weights are fp32.
    options = ["--system", "one bird", "--prompt", "a red", "--max-tokens", 6]
    printed = succeed(tmp_path, *options, script=GENERATE, before=never_bf16)
    assert printed == f"{expected}\nThe answer was cut off after 6 tokens.\n"


@pytest.mark.parametrize("reasoning", ["one bird", None])
def test_the_thinking_switch_is_as_it_was_in_training(tmp_path, reasoning):
    templates.write(tiny.write_model(tmp_path / "base"), "qwen3")
    row = {"prompt": "the cat", "reasoning": reasoning, "completion": "a red"}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    succeed("model.path=base", "data.train=a.jsonl", "output_dir=run", "train.precision=fp32", cwd=tmp_path)
    show = "from packtune.model import generation as g; g.generate = lambda *x, **_: sys.exit(print(x[1]))"
    ids = succeed("run/model", "--prompt=the cat", script=GENERATE, cwd=tmp_path, before=show)
    expected = AutoTokenizer.from_pretrained(tmp_path / "run/model").apply_chat_template(
        [templates.user("the cat")], add_generation_prompt=True, enable_thinking=bool(reasoning)
    )
    assert json.loads(ids) == expected["input_ids"]
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    assert model.generate(torch.tensor([[5]]), max_new_tokens=1).shape == (1, 2)


def test_mistakes_give_one_message(parrot, tiny_model, tmp_path):
    def refused(model, prompt="a", **options):
        return refuse(model, "--prompt", prompt, script=GENERATE, **options)

    assert "Shorten it" in refused(parrot, "a " * 600)
    shutil.copytree(parrot, tmp_path / "run", ignore=shutil.ignore_patterns("model", "checkpoints"))
    assert "holds no checkpoint" in refused(tmp_path / "run")
    shutil.copytree(tiny_model, tmp_path / "pickled")
    (tmp_path / "pickled/model.safetensors").rename(tmp_path / "pickled/pytorch_model.bin")
    assert "can run code" in refused(tmp_path / "pickled")


def test_a_chat_with_history_and_tools_gets_the_prompt_of_transformers(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    shutil.copy(ROOT / "components/packtune/data/chat/chatml.jinja", tmp_path / "chat_template.jinja")
    tools = [{"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}]
    call = {"type": "function", "function": {"name": "find", "arguments": {"what": "cat"}}}
    messages = [
        {"role": "user", "content": "a cat"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    messages += [{"role": "tool", "content": "near"}, {"role": "assistant", "content": "one cat"}]
    (file := tmp_path / "chat.json").write_text(json.dumps({"messages": messages, "tools": tools}, indent=2))
    tokenizer, model = AutoTokenizer.from_pretrained(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path)
    for prompt, asked in (
        ([], messages[:-1]),
        (["--prompt=two"], [*messages, {"role": "user", "content": "two"}]),
    ):
        ids = tokenizer.apply_chat_template(asked, tools, add_generation_prompt=True, return_tensors="pt")[
            "input_ids"
        ]
        expected = tokenizer.decode(model.generate(ids, max_new_tokens=6)[0, ids.shape[1] :])
        assert succeed(tmp_path, "--chat", file, *prompt, "--max-tokens=6", script=GENERATE).startswith(
            expected
        )


@pytest.mark.parametrize("family", ["gemma4", "gpt_oss", "qwen3_5", "nemotron_h", "lfm2"])
def test_other_families_say_what_they_do_in_transformers(tmp_path, family):
    prompt, model = list(range(10, 30)), load_model(str(write_family(tmp_path, family)))
    expected = load(tmp_path).generate(torch.tensor([prompt]), max_new_tokens=8, eos_token_id=[3])
    assert generate(model, prompt, [3], 8) == expected[0, 20:].tolist()
