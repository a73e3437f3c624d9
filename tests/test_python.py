"""`packtune.run`, and the manual's list of public names."""

import importlib
import json
import os
import re
import signal

import pytest
import tiny
from datasets import Dataset
from training.jobs import ROOT, Job, assert_same_run, succeed

import packtune

PAGE = (ROOT / "docs/python.md").read_text()


def test_rows_in_memory_train_as_their_file_does(tiny_model, tmp_path, monkeypatch, capsys):
    files = [tiny.write_chats(tmp_path / f"{n}.jsonl", n, seed=n) for n in (9, 3)]
    train, held = ([json.loads(line) for line in file.read_text().splitlines()] for file in files)
    monkeypatch.chdir(tmp_path)
    settings = {"model.path": tiny_model, "train.precision": "fp32"}
    settings |= {"data": {"train": train, "eval": Dataset.from_list(held)}}
    result = packtune.run(
        "full_sft", settings | {"batch": {"size": 4}, "optimizer.lr": 1e-3, "train.eval_every": 1}
    )
    assert "9 rows read" in capsys.readouterr().out
    options = [f"model.path={tiny_model}", f"data.train={files[0]}", f"data.eval={files[1]}", "batch.size=4"]
    options += ["train.precision=fp32"]
    succeed(*options, "optimizer.lr=1e-3", "train.eval_every=1", f"output_dir={tmp_path / 'shell'}")
    assert_same_run(result.output_dir, tmp_path / "shell", tolerance=2e-3)
    assert (result.model, result.adapter, result.best.name) == (result.output_dir / "model", None, "best")
    assert (
        result.output_dir.parent == tmp_path / "runs" and result.eval_loss == result.metrics[2]["eval_loss"]
    )


def test_a_mistake_is_an_exception_and_text_stays_text():
    odd = "a\x85\u2028 ${b} 'null' 猫🐈"
    with pytest.raises(packtune.UserError, match=r"^tokenizer.date must be a date") as caught:
        packtune.run("full_sft", {"tokenizer.date": odd}, config="quickstart")
    assert repr(odd) in str(caught.value)
    with pytest.raises(packtune.UserError, match="plain data"):
        packtune.run("full_sft", {"model.path": object()})


def test_an_interrupt_saves_the_run_before_it_is_raised(tiny_model, tmp_path):
    settings = {"model.path": str(tiny_model), "data.train": str(tiny.write_chats(tmp_path / "a.jsonl", 4))}
    settings |= {"train.steps": 10**6, "train.compile": False, "output_dir": str(tmp_path / "run")}
    job = Job(f"import packtune; packtune.run('full_sft', {settings})", script="-c")
    job.wait_until(lambda: "tokens/s" in job.output)
    os.kill(job.ranks[0].pid, signal.SIGINT)
    assert job.wait() == [1] and re.search("Saved step.*KeyboardInterrupt", job.output, re.DOTALL)
    assert list(tmp_path.glob("run/checkpoints/step-*"))


def test_the_reference_lists_every_public_name_and_no_other():
    sections = dict(re.findall(r"^### `(packtune.*)`\n((?:.*\n)*?)(?=#|\Z)", PAGE, re.MULTILINE))
    assert len(sections) == 7
    for module, table in sections.items():
        listed = [
            name
            for row in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
            for name in re.findall(r"`(\w+)", row)
        ]
        assert sorted(listed) == sorted(importlib.import_module(module).__all__), module
