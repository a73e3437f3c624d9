"""Runs that commit 5d9b8b7 stopped part-way resume and export. `make.py` says how they were made."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from training.jobs import ROOT, STOP, TOTALS, Job, contents, in_step, read_metrics, refuse, succeed

ARCHIVE = Path(__file__).with_name("5d9b8b7.tar.xz")
with tarfile.open(ARCHIVE) as _archive:
    CASES = json.load(_archive.extractfile("./cases.json"))
# The release rounded to the nearest bf16 value, so a weight may now round to the next one.
BF16 = {"rtol": 2**-7, "atol": 1e-5}
FP32 = {"rtol": 0, "atol": 1e-4}
NOISY = {"rtol": 0, "atol": 0.02}  # bf16 weights and 8-bit moments are rounded at random, at every step.


@pytest.fixture
def home(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def run(name, home, *overrides, outcome=succeed, **options):
    options.setdefault("script", ROOT / "recipes" / f"{CASES[name]['recipe']}.py")
    return outcome(*CASES[name]["arguments"], *overrides, cwd=home, **options)


def export(name, home, outcome=succeed):
    arguments = ("export", CASES[name]["folder"], "exported")
    return outcome(*arguments, script=ROOT / "components/packtune/__main__.py", cwd=home)


def assert_same_weights(folder, expected, tolerance=None):
    files = [file.relative_to(expected) for file in expected.rglob("*.safetensors")]
    assert files
    for file in files:
        weights, released = load_file(folder / file), load_file(expected / file)
        assert weights.keys() == released.keys()
        for name, weight in released.items():
            close = tolerance or (BF16 if weight.dtype == torch.bfloat16 else FP32)
            torch.testing.assert_close(weights[name], weight, **close)


@pytest.mark.parametrize("name", CASES)
def test_a_released_checkpoint_exports_what_the_release_exported(home, name):
    export(name, home)
    assert_same_weights(home / "exported", home / "stopped" / name)


@pytest.mark.parametrize("name", CASES)
def test_the_same_command_finishes_a_released_run_as_the_release_did(home, name):
    folder, unbroken, runs = home / CASES[name]["folder"], home / "unbroken" / name, set(home.glob("runs/*"))
    assert "after step 2 of 6" in run(name, home)
    for line, expected in zip(read_metrics(folder), read_metrics(unbroken), strict=True):
        assert [line[key] for key in TOTALS] == [expected[key] for key in TOTALS]
        for key in expected.keys() & {"loss", "grad_norm", "eval_loss"}:
            assert line[key] == pytest.approx(expected[key], rel=0.02 if name == "low_bits" else 1e-4)
    assert_same_weights(folder, unbroken, NOISY if name == "low_bits" else None)
    assert set(home.glob("runs/*")) == runs


def test_a_released_run_goes_on_with_other_ranks_and_is_found_again(home):
    assert "after step 2 of 6" in run("hybrid", home, "checkpoint.keep=1", ranks=2)
    folder = home / CASES["hybrid"]["folder"]
    assert_same_weights(folder, home / "unbroken/hybrid")
    assert [path.name for path in folder.glob("checkpoints/*")] == ["step-000006"]
    assert "already finished" in run("hybrid", home)


@pytest.mark.parametrize("named", [False, True])
def test_a_released_run_keeps_its_held_out_rows_across_later_saves(home, named):
    """Its data has equal rows, which today's split would put on one side."""
    folder, runs = home / CASES["held_out"]["folder"], set(home.glob("runs/*"))
    where = [f"output_dir={folder}"] * named
    for step in (3, 4):
        job = run("held_out", home, *where, "checkpoint.keep=1", outcome=Job, before=in_step(1, STOP))
        assert job.wait() == [143] and f"Saved step {step} of 6" in job.output, job.output
    assert "after step 4 of 6" in run("held_out", home, *where)
    last, expected = read_metrics(folder)[-1], read_metrics(home / "unbroken/held_out")[-1]
    assert last["total_valid_tokens"] == expected["total_valid_tokens"]
    assert last["eval_loss"] == pytest.approx(expected["eval_loss"], rel=1e-4)
    scored = succeed(folder, script=ROOT / "tools/score.py", cwd=home)
    assert float(scored.partition("eval_loss")[2].split()[0]) == pytest.approx(last["eval_loss"], abs=1e-3)
    shutil.rmtree(folder / "checkpoints")
    assert "already finished" in run("held_out", home, *where)
    assert set(home.glob("runs/*")) == runs


def test_a_released_run_that_may_differ_is_named_and_left_alone(home):
    folder = CASES["full"]["folder"]
    before = contents(home / folder)
    assert f"output_dir={folder}" in run("full", home, "train.steps=1")
    assert f"output_dir={folder}" in run("full", home, script=shutil.copy(ROOT / "recipes/full_sft.py", home))
    assert folder not in run("full", home, "train.steps=1", "optimizer.lr=1e-3")
    assert contents(home / folder) == before


def test_a_released_run_notices_other_base_weights(home):
    shard = min(home.glob("llama/*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"\1")
    output = run("lora", home, f"output_dir={CASES['lora']['folder']}", outcome=refuse)
    assert "the base model's weights" in output
    assert "--base" in export("lora", home, refuse)


@pytest.mark.parametrize("header_too", [False, True])
def test_a_released_shard_of_zeros_is_refused(home, header_too):
    shard = home / CASES["full"]["folder"] / "checkpoints/step-000002/shard-00001.safetensors"
    data = shard.read_bytes()
    kept = 0 if header_too else 8 + int.from_bytes(data[:8], "little")
    shard.write_bytes(data[:kept].ljust(len(data), b"\0"))
    assert shard.name in export("full", home, refuse)
    assert shard.name in run("full", home, outcome=refuse)
    assert not (home / "exported").exists()


def test_a_released_run_whose_tokens_a_fix_has_changed_says_so(home):
    """The release passed over loss masks, so it had the same tokens with this one as without."""
    (data,) = (home / word.partition("=")[2] for word in CASES["full"]["arguments"] if "data.train=" in word)
    rows = [json.loads(line) for line in data.read_text().splitlines()]
    rows[0]["messages"][-1]["loss_mask"] = 0
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    output = run("full", home, f"output_dir={CASES['full']['folder']}", outcome=refuse)
    assert "the tokens differ" in output and "packtune export" in output
