import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from corpora import random_documents, write_pair
from training.jobs import RECIPE, ROOT, Job, assert_same_run, in_step, read_metrics, refuse, succeed
from transformers import AutoModelForCausalLM, AutoTokenizer

from packtune.config import PretrainConfig
from packtune.config.load import load_config

PRETRAIN = RECIPE.with_name("pretrain.py")
TOOLS = ROOT / "tools"


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def bare(tiny_model, tmp_path):
    """Settings for a model that is only a config.json, with a long context."""
    (tmp_path / "bare").mkdir()
    config = json.loads((tiny_model / "config.json").read_text())
    config |= {"max_position_embeddings": 4096, "eos_token_id": None}
    (tmp_path / "bare/config.json").write_text(json.dumps(config))
    return [f"model.path={tmp_path / 'bare'}", "model.init=random", f"data.cache_dir={tmp_path / 'cache'}"]


def test_the_defaults_are_pretrainings():
    cfg = load_config(PretrainConfig, None, ["model.path=a/b", "data.train=a"])
    assert cfg.batch.tokens and not cfg.batch.size
    assert [cfg.for_context(context).data.max_length for context in (512, 8192)] == [512, 2048]
    batch = load_config(PretrainConfig, "pretrain_tiny", ["batch.size=4"]).batch
    assert (batch.size, batch.tokens) == (4, None)


@pytest.mark.slow
def test_the_shipped_model_beats_the_unigram_entropy_alike_on_any_ranks(tmp_path):
    settings = ["--config=pretrain_tiny", f"data.cache_dir={tmp_path}", "data.split=99.5,0.5"]
    settings += ["train.steps=50", "batch.tokens=300", "train.precision=fp32"]
    for ranks in (1, 2):
        succeed(*settings, f"output_dir={tmp_path / str(ranks)}", script=PRETRAIN, ranks=ranks, cwd=tmp_path)
    assert_same_run(tmp_path / "2", tmp_path / "1", tolerance=1e-3)

    (tokens,) = tmp_path.glob("*/tokens.bin")
    shares = np.unique(ids := np.fromfile(tokens, np.int32), return_counts=True)[1] / len(ids)
    assert read_metrics(tmp_path / "1")[-1]["eval_loss"] < 0.8 * -(shares * np.log(shares)).sum()

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "1/model")
    prompt = tokenizer("Thou café,\n  ไทย", return_tensors="pt")
    output = AutoModelForCausalLM.from_pretrained(tmp_path / "1/model").generate(**prompt, max_new_tokens=5)
    text = tokenizer.decode(output[0], skip_special_tokens=True)
    assert text.startswith("Thou café,\n  ไทย") and output.shape[1] > prompt.input_ids.shape[1]


def test_the_loss_on_megatron_data_is_transformers_one_document_at_a_time(tiny_model, tmp_path):
    documents = random_documents([30, 1, 5, 17, 0, 16])
    settings = [f"data.train={write_pair(tmp_path / 'a', documents)}", "data.max_length=16"]
    succeed(
        f"model.path={tiny_model}",
        *settings,
        "train.precision=fp32",
        f"output_dir={tmp_path / 'out'}",
        script=PRETRAIN,
    )
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    pieces = [torch.tensor([d[at : at + 16]]) for d in documents for at in range(0, len(d) - 1, 15)]
    total = sum(model(piece, labels=piece).loss.item() * (piece.numel() - 1) for piece in pieces)
    (line,) = read_metrics(tmp_path / "out")
    assert line["loss_tokens"] == 29 + 4 + 16 + 15
    assert line["loss"] == pytest.approx(total / line["loss_tokens"], rel=1e-5)


def test_a_blend_without_a_tokenizer_resumes_on_other_ranks_and_exports_none(bare, tmp_path):
    pair = write_pair(tmp_path / "a", random_documents(range(40)))
    blend = (
        f"data.train=[{{path: {pair}, weight: 2}}, {{path: mock, documents: 9, max_seq_len: 50, weight: 1}}]"
    )
    settings = [
        *bare,
        blend,
        "data.split=8,1,1",
        "data.max_length=20",
        "batch.tokens=200",
        "train.precision=fp32",
    ]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    succeed(*settings, f"output_dir={whole}", script=PRETRAIN)
    stop = in_step(2, "os.kill(os.getpid(), signal.SIGTERM)")
    assert Job(*settings, f"output_dir={broken}", script=PRETRAIN, before=stop).wait() == [143]
    assert "Resuming" in succeed(*settings, f"output_dir={broken}", script=PRETRAIN, ranks=2)
    assert_same_run(broken, whole)
    assert not list(whole.rglob("tokenizer*"))
    model = AutoModelForCausalLM.from_pretrained(whole / "model")
    assert model.generate(torch.tensor([[5]]), max_new_tokens=3).shape == (1, 4)

    (tmp_path / "a.txt").write_text("Some text.")
    assert "a.txt:1 is text" in refuse(*bare, "data.train=a.txt", script=PRETRAIN, cwd=tmp_path)


@pytest.mark.parametrize("recipe", ["full_sft.py", "lora_sft.py"])
def test_the_other_recipes_take_megatron_and_mock_data(tiny_model, tmp_path, recipe):
    shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    write_pair(tmp_path / "a", random_documents([5, 6]))
    (tmp_path / "n.csv").write_text("7\n8\n")
    settings = ["model.path=model", "data.train=[{mode: file, path: n.csv}, a]", "data.cache_dir=cache"]
    succeed(*settings, script=RECIPE.with_name(recipe), cwd=tmp_path)
    (line,) = read_metrics(*tmp_path.glob("runs/*"))
    assert (line["rows"], line["valid_tokens"]) == (4, 26)


def test_an_unknown_id_in_the_middle_of_a_run_gives_one_message(bare, tmp_path):
    documents = random_documents([5] * 100)
    documents[41][2] = 384
    write_pair(tmp_path / "a", documents)
    output = refuse(
        *bare, "data.train=a", "batch.size=20", "data.shuffle=false", script=PRETRAIN, cwd=tmp_path
    )
    assert "Error: a.bin: document 42 (counted from 1) holds token id 384" in output
    assert len(read_metrics(*tmp_path.glob("runs/*"))) == 2


def test_the_tools_and_the_run_meet_in_one_cache_entry(bare, tmp_path):
    documents = random_documents([2100, *[9] * 8])
    Path("a.jsonl").write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in documents))
    Path("my.yaml").write_text("recipe: pretrain\ndata:\n  train: a.jsonl\n  split: 7,2,1\n")
    settings = ["--config=my.yaml", *bare]
    report = json.loads(succeed(*settings, "--json", script=TOOLS / "inspect_lengths.py", cwd=tmp_path))
    assert report["split"] == {"train": 7, "eval": 2, "test": 1} and report["lengths"]["max"] == 2048
    succeed(*settings, script=TOOLS / "prepare.py", cwd=tmp_path)
    assert "PASSED" in succeed(*settings, script=TOOLS / "verify.py", cwd=tmp_path)
    assert "is valid" in succeed(*settings, "--validate", script=PRETRAIN, cwd=tmp_path)
    succeed(*settings, script=PRETRAIN, cwd=tmp_path)
    assert len(list(tmp_path.glob("cache/*/summary.json"))) == 1
    assert "Run pretrain" in refuse(*settings, cwd=tmp_path)


def test_text_prepared_without_naming_the_recipe_serves_it(tiny_model, tmp_path):
    Path("a.txt").write_text("the cat sees a bird. " * 200)
    settings = [f"model.path={tiny_model}", "data.train=a.txt"]
    succeed(*settings, script=TOOLS / "prepare.py", cwd=tmp_path)
    succeed(*settings, script=PRETRAIN, cwd=tmp_path)
    assert len(list(tmp_path.glob("index-cache/*/summary.json"))) == 1


def test_inspect_shows_a_pair_and_validate_finds_it_cut_short(bare, tmp_path):
    write_pair(tmp_path / "a", [[5], [6, 7, 8]])
    output = succeed(
        "a.idx", "--tokenizer=bare", "--show=1", script=TOOLS / "inspect_lengths.py", cwd=tmp_path
    )
    assert "a.bin:1: fewer than two tokens" in output and "row 2, a.bin:2" in output and "6[[ 7 8]]" in output
    os.truncate("a.bin", 6)
    assert "cut short" in refuse(*bare, "data.train=a", "--validate", script=PRETRAIN, cwd=tmp_path)
