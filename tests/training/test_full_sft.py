"""The recipe on one process, against a plain transformers loop."""

import json
import os
import subprocess
import sys

import pytest
import tiny
import torch
from training.jobs import NO_WEIGHTS, RECIPE, in_step, read_metrics, read_weights, refuse, succeed
from transformers import AutoModelForCausalLM, AutoTokenizer, get_scheduler

from packtune.config import Config
from packtune.config.load import load_config

FIELDS = """step loss grad_norm lr rows microbatches split_samples valid_tokens loss_tokens computed_tokens
total_valid_tokens total_loss_tokens valid_tokens_per_sec valid_tokens_per_sec_per_gpu step_time data_wait
tflops_per_gpu mfu peak_memory_gb epoch"""


def write_samples(file, samples):
    rows = [
        {
            "input_ids": ids.tolist(),
            "labels": [int(i) if on else -100 for i, on in zip(ids, mask, strict=True)],
        }
        for ids, mask in samples
    ]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def mean_loss(model, rows):
    """One row at a time, each weighted by its trained tokens."""
    counts = [sum(label != -100 for label in row["labels"]) for row in rows]
    losses = [model(**{key: torch.tensor([value]) for key, value in row.items()}).loss for row in rows]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


@pytest.mark.parametrize(("ranks", "pack_tokens", "microbatches"), [(1, 512, 1), (1, 52, 2), (2, 512, 1)])
def test_follows_a_transformers_loop(tiny_model, tmp_path, ranks, pack_tokens, microbatches):
    """The first step has samples of 2 and 50 trained tokens: in one pack, in two, and on two ranks."""
    uneven = [tiny.sample([5, 6, 7]), tiny.sample(range(100, 151))]
    rows = write_samples(tmp_path / "train.jsonl", uneven + tiny.random_samples([30, 9, 17, 40, 22, 12]))
    held_out = write_samples(tmp_path / "eval.jsonl", tiny.random_samples([8, 45, 20], seed=1))
    out = tmp_path / "out"
    succeed(
        f"model.path={tiny_model}",
        f"data.train={tmp_path / 'train.jsonl'}",
        f"data.eval={tmp_path / 'eval.jsonl'}",
        f"batch.pack_tokens={pack_tokens}",
        f"output_dir={out}",
        *["data.shuffle=false", "batch.size=2", "train.precision=fp32", "optimizer.lr=1e-3"],
        *["optimizer.warmup=0", "optimizer.weight_decay=0.5", "optimizer.max_grad_norm=3"],
        ranks=ranks,
    )
    lines = read_metrics(out)
    assert (lines[0]["loss_tokens"], lines[0]["microbatches"]) == (52, microbatches)

    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    named = list(model.named_parameters())
    groups = [
        {"params": [weight for name, weight in named if "norm" not in name], "weight_decay": 0.5},
        {"params": [weight for name, weight in named if "norm" in name], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3)
    schedule = get_scheduler("cosine", optimizer, num_warmup_steps=0, num_training_steps=4)
    assert lines[0]["initial_eval_loss"] == pytest.approx(mean_loss(model, held_out).item(), rel=1e-5)
    for line, first in zip(lines, range(0, 8, 2), strict=True):
        loss = mean_loss(model, rows[first : first + 2])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 3)
        expected = [loss.item(), norm.item(), schedule.get_last_lr()[0]]
        assert [line["loss"], line["grad_norm"], line["lr"]] == pytest.approx(expected, rel=1e-5)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    assert min(line["grad_norm"] for line in lines) < 3 < max(line["grad_norm"] for line in lines)
    assert lines[-1]["eval_loss"] == pytest.approx(mean_loss(model, held_out).item(), rel=1e-5)

    exported = AutoModelForCausalLM.from_pretrained(out / "model")
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    ids = torch.arange(40)[None]
    torch.testing.assert_close(exported(ids).logits, model(ids).logits, rtol=0, atol=1e-4)


def test_metrics_have_the_documented_fields(unbroken):
    lines = read_metrics(unbroken)
    assert [line["step"] for line in lines] == list(range(1, 10))
    assert [line["rows"] for line in lines] == [6, 6, 1] * 3
    extra = {line["step"]: line.keys() ^ set(FIELDS.split()) for line in lines}
    assert {step: keys for step, keys in extra.items() if keys} == {
        1: {"initial_eval_loss", "initial_eval_accuracy"},
        **dict.fromkeys([4, 8, 9], frozenset({"eval_loss", "eval_accuracy"})),
    }
    assert lines[-1]["eval_loss"] < lines[0]["initial_eval_loss"]
    for name in ("valid_tokens", "loss_tokens"):
        assert (
            lines[-1][f"total_{name}"] == sum(line[name] for line in lines) == 3 * lines[2][f"total_{name}"]
        )
    for line in lines:
        assert line["valid_tokens_per_sec"] == pytest.approx(line["valid_tokens"] / line["step_time"])
        assert 0 < line["data_wait"] < line["step_time"]
        assert line["mfu"] is None and line["tflops_per_gpu"] > 0 and 0.05 < line["peak_memory_gb"] < 50
    manual = (RECIPE.parents[1] / "docs" / "runs.md").read_text()
    assert all(f"`{field}`" in manual for line in lines for field in line)


def test_the_folder_holds_the_settings_and_a_whole_model(unbroken, tiny_model):
    assert {path.name for path in unbroken.glob("[!.]*")} == {
        *("config.yaml", "metrics.jsonl", "run.json", "checkpoints", "model", "best")
    }
    cfg = load_config(Config, str(unbroken / "config.yaml"))
    assert (cfg.optimizer.lr, cfg.data.max_length, cfg.output_dir) == (3e-3, 512, str(unbroken))
    assert "already finished" in succeed("--config", unbroken / "config.yaml")
    chat = [{"role": "user", "content": "the red bird"}]
    ours, theirs = (AutoTokenizer.from_pretrained(folder) for folder in (unbroken / "model", tiny_model))
    assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)
    assert len({path.stat().st_mode for path in unbroken.rglob("[!.]*") if path.is_file()}) == 1


def test_bf16_moves_weights_as_fp32_does(tiny_model, settings, tmp_path):
    start = torch.cat([w.flatten() for w in AutoModelForCausalLM.from_pretrained(tiny_model).parameters()])
    names = [name for name, _ in AutoModelForCausalLM.from_pretrained(tiny_model).named_parameters()]
    moved = []
    for precision, ranks in (("fp32", 1), ("bf16", 1), ("bf16", 2)):
        out = tmp_path / f"{precision}-{ranks}"
        options = [f"train.precision={precision}", "optimizer.lr=2e-5", f"output_dir={out}"]
        assert f" {precision}," in succeed(*settings, *options, ranks=ranks)
        weights = read_weights(out)
        moved.append(torch.cat([weights[name].flatten() for name in names]) - start)
    for in_bf16 in moved[1:]:
        assert 0 < (in_bf16 - moved[0]).norm() < 0.05 * moved[0].norm()


def test_a_plain_run_is_quiet_and_imports_only_what_it_uses(settings, tmp_path):
    command = [sys.executable, "-X", "importtime", RECIPE, *settings, "train.steps=1"]
    done = subprocess.run(
        command,
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
    )
    assert "packtune.training.run.checkpointer" in done.stderr
    for unused in ("wandb", "tensorboard", "peft", "trl"):
        assert f" {unused}\n" not in done.stderr
    assert "warn" not in "".join(
        x for x in done.stderr.lower().splitlines() if not x.startswith("import time")
    )
    assert "fp32, per-document attention, packs of up to" in done.stdout
    (folder,) = (tmp_path / "runs").iterdir()
    assert "-chats-full_sft-" in folder.name
    assert read_metrics(folder)[0]["lr"] > 0


def test_a_run_says_when_samples_are_longer_than_the_context(tiny_model, tmp_path):
    for length in (512, 513):
        write_samples(tmp_path / f"{length}.jsonl", [tiny.sample([5] * length)])
        arguments = [f"model.path={tiny_model}", f"data.train={length}.jsonl", "data.max_length=600"]
        assert ("context of 512 tokens" in succeed(*arguments, cwd=tmp_path)) == (length > 512)


def test_data_faults_show_before_the_weights_load(tiny_model, tmp_path):
    write_samples(tmp_path / "ids.jsonl", [tiny.sample([1, 2, 384])])
    output = refuse(f"model.path={tiny_model}", "data.train=ids.jsonl", cwd=tmp_path, before=NO_WEIGHTS)
    assert "token id 384" in output
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_step_that_is_not_finite_stops_before_the_update(settings, chats, tmp_path, ranks):
    hook = "lambda module, inputs, output: output * torch.nan if getattr(output, 'ndim', 1) == 0 else output"
    poison = f"rank == {ranks - 1} and torch.nn.modules.module.register_module_forward_hook({hook})"
    options = ["data.shuffle=false", "checkpoint.every=1", f"output_dir={tmp_path}"]
    output = refuse(*settings, *options, ranks=ranks, before=in_step(2, poison))
    assert "Step 2 is not finite" in output and f"{chats.name}:7, 8, 9, 10, 11, 12" in output
    assert len(read_metrics(tmp_path)) == 1
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000001"]
    assert not (tmp_path / "model").exists()


def test_an_eval_loss_that_is_not_finite_is_null(settings, tmp_path):
    broken = "import packtune.training as t; t.evaluate = lambda *_, prefix='': {prefix + 'eval_loss': 1e999}"
    succeed(*settings, "train.steps=1", f"output_dir={tmp_path}", before=broken)
    (line,) = read_metrics(tmp_path)
    assert line["initial_eval_loss"] is None and line["eval_loss"] is None
