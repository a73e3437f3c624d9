"""A stopped run loses nothing, and a folder is never overwritten."""

import json
import os
import random
import shutil
import signal
import time

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from training.jobs import (
    NO_WEIGHTS,
    Job,
    assert_same_run,
    contents,
    edited_recipe,
    in_step,
    read_metrics,
    refuse,
    succeed,
)

KILLS = int(os.environ.get("PACKTUNE_TEST_KILLS", 4))


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("checkpoints/*"))


@pytest.fixture
def finished(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "finished")


@pytest.mark.parametrize("seed", range(KILLS))
@pytest.mark.slow_after(2)
def test_sigkill_at_a_random_moment(settings, unbroken, tmp_path, seed):
    rng = random.Random(seed)
    before, after = rng.randint(1, 3), rng.randint(1, 3)
    steps, while_saving = rng.randint(1, 8), seed % 2 == 1
    arguments = [*settings, f"checkpoint.every={rng.randint(1, 2)}", f"output_dir={tmp_path}"]
    metrics = tmp_path / "metrics.jsonl"

    job = Job(*arguments, ranks=before)
    job.wait_until(lambda: metrics.exists() and metrics.read_bytes().count(b"\n") >= steps)
    if while_saving:
        job.wait_until(lambda: any(tmp_path.glob("checkpoints/.*")))
    time.sleep(rng.uniform(0, 0.002 if while_saving else 0.03))
    codes, left = job.kill(), checkpoints(tmp_path)

    succeed(*arguments, ranks=after)
    print(f"{before} -> {after} ranks, exits {codes}, left {left}: {assert_same_run(tmp_path, unbroken):.1e}")


def test_sigkill_before_each_change_to_the_folder(settings, finished, tmp_path):
    """Of an extension, which saves, prunes and exports over an older model."""
    kill_at = """
import itertools
changes = itertools.count()
def audit(event, arguments):
    is_change = event == "os.rename" or event == "os.remove" and "state.json" in str(arguments[0])
    if is_change and next(changes) == {}:
        os.kill(os.getpid(), 9)
sys.addaudithook(audit)
"""
    extend = [*settings, "train.steps=10"]
    succeed(*extend, f"output_dir={shutil.copytree(finished, tmp_path / 'expected')}")
    models = [
        (folder / "model/model.safetensors").read_bytes() for folder in (finished, tmp_path / "expected")
    ]
    for change in range(100):
        folder = shutil.copytree(finished, tmp_path / str(change))
        if Job(*extend, f"output_dir={folder}", before=kill_at.format(change)).wait() == [0]:
            break
        assert not (folder / "model").exists() or (folder / "model/model.safetensors").read_bytes() in models
        succeed(*extend, f"output_dir={folder}")
        assert_same_run(folder, tmp_path / "expected", tolerance=0)
        assert checkpoints(folder)[-2:] == ["step-000009", "step-000010"]
    assert 7 <= change < 99


def test_a_stop_at_every_step_repeats_the_run_bit_for_bit(settings, tmp_path):
    """The recipe is given noise, so that the random state must resume too."""
    recipe = edited_recipe(tmp_path / "noisy.py", ("(loss / ", "(__import__('torch').rand(()) * loss / "))
    arguments = [*settings, "train.deterministic=true"]
    succeed(*arguments, f"output_dir={tmp_path / 'unbroken'}", script=recipe)
    for step in range(1, 10):
        stop = signal.SIGTERM if step % 2 else signal.SIGINT
        before = in_step(1, f"signal.raise_signal({int(stop)})")
        job = Job(*arguments, f"output_dir={tmp_path / 'stopped'}", script=recipe, before=before)
        assert job.wait() == [128 + stop], job.output
        assert f"Saved step {step} of 9" in job.output
    succeed(*arguments, f"output_dir={tmp_path / 'stopped'}", script=recipe, before=NO_WEIGHTS)
    assert_same_run(tmp_path / "stopped", tmp_path / "unbroken", tolerance=0)


def test_a_signal_to_one_rank_stops_them_all(settings, unbroken, tmp_path):
    arguments = [*settings, f"output_dir={tmp_path}"]
    stop = in_step(2, "rank == 1 and signal.raise_signal(signal.SIGTERM)")
    for options, ranks, saved in (([], 3, 2), (["parallel.replicas=2"], 2, 4)):
        assert Job(*arguments, *options, ranks=ranks, before=stop).wait() == [128 + signal.SIGTERM] * ranks
        assert checkpoints(tmp_path)[-1] == f"step-{saved:06}"
    with (tmp_path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 5, "loss": 0.0}\n{"step": 6, "lo')
    assert "after step 4 of 9" in succeed(*arguments, "batch.pack_tokens=64")
    assert_same_run(tmp_path, unbroken)


def test_ctrl_c_saves_although_it_ended_the_reader_of_the_output(settings, tmp_path):
    """As under `2>&1 | tee log`."""
    end_reader = "r, w = os.pipe(); os.dup2(w, 1); os.dup2(w, 2); os.close(r)"
    before = in_step(1, f"{end_reader}; signal.raise_signal(signal.SIGINT)")
    assert Job(*settings, f"output_dir={tmp_path}", before=before).wait() == [128 + signal.SIGPIPE]
    assert checkpoints(tmp_path) == ["step-000001"]


def test_the_clock_calls_for_checkpoints(settings, tmp_path):
    succeed(*settings, "checkpoint.minutes=1e-9", "checkpoint.keep=3", f"output_dir={tmp_path}")
    assert checkpoints(tmp_path) == ["step-000007", "step-000008", "step-000009"]


def test_a_slow_save_holds_the_weights_of_its_own_step(settings, unbroken, tmp_path):
    slow = """
import time
from packtune.training.run import checkpoint
write = checkpoint.write_shard
checkpoint.write_shard = lambda *arguments: (time.sleep(0.3), write(*arguments))[1]
"""
    succeed(*settings, "checkpoint.every=8", f"output_dir={tmp_path}", before=slow)
    shard = "checkpoints/step-000008/shard-00000.safetensors"
    torch.testing.assert_close(load_file(tmp_path / shard), load_file(unbroken / shard), rtol=0, atol=0)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_full_disk_leaves_the_last_checkpoint(settings, unbroken, tmp_path, ranks):
    limit = (
        f"rank == {ranks - 1} and (r := __import__('resource')).setrlimit(r.RLIMIT_FSIZE, (50_000, 50_000))"
    )
    arguments = [*settings, "checkpoint.every=2", "checkpoint.keep=1", f"output_dir={tmp_path}"]
    assert "free space" in refuse(*arguments, ranks=ranks, before=in_step(4, limit))
    assert checkpoints(tmp_path) == ["step-000002"]
    succeed(*arguments)
    assert_same_run(tmp_path, unbroken)


def test_a_finished_run_is_left_alone_or_extended(settings, finished):
    arguments, before = [*settings, f"output_dir={finished}"], contents(finished)
    assert "already finished" in succeed(*arguments, "batch.pack_tokens=99", before=NO_WEIGHTS, ranks=2)
    assert contents(finished) == before

    succeed(*arguments, "train.epochs=4")
    lines = read_metrics(finished)
    assert [line["step"] for line in lines] == list(range(1, 13))
    assert lines[-1]["total_valid_tokens"] == 4 * lines[2]["total_valid_tokens"]
    assert (finished / "metrics.jsonl").read_bytes().startswith(before[finished / "metrics.jsonl"])
    assert contents(finished)[model := finished / "model/model.safetensors"] != before[model]

    shutil.rmtree(finished / "checkpoints")
    assert "already finished" in succeed(*arguments, "train.epochs=4")
    assert "without its checkpoints" in refuse(*arguments, "train.epochs=5")


def test_a_changed_run_is_refused_by_name(settings, finished, tiny_model, tmp_path):
    tuned, reshaped = (shutil.copytree(tiny_model, tmp_path / name) for name in ("tuned", "reshaped"))
    weights = load_file(tuned / "model.safetensors")
    save_file({name: 1.01 * weight for name, weight in weights.items()}, tuned / "model.safetensors")
    config = json.loads((reshaped / "config.json").read_text())
    (reshaped / "config.json").write_text(json.dumps({**config, "rms_norm_eps": 0.01}))
    (tmp_path / "template.jinja").write_text(tiny.CHATML + "{# edited #}")
    changes = {
        "optimizer.lr=1e-3": "optimizer.lr: was 0.003, is 0.001",
        "train.epochs=2": "9 steps were planned",
        f"data.train={tiny.write_chats(tmp_path / 'other.jsonl', 13, 5)}": "the training data",
        f"tokenizer.chat_template={tmp_path / 'template.jinja'}": "the tokenizer",
        f"model.path={tuned}": "the base model's weights",
        f"model.path={reshaped}": "the model's rms_norm_eps",
    }
    before = contents(finished)
    for change, cause in changes.items():
        output = refuse(*settings, change, f"output_dir={finished}", before=NO_WEIGHTS)
        assert cause in output and output.partition("Error:")[2].count("\n  ") == 1, output
    assert contents(finished) == before


def test_moved_files_resume(settings, finished, tiny_model, chats, tmp_path):
    model, data = (
        shutil.copytree(tiny_model, tmp_path / "moved"),
        shutil.copy(chats, tmp_path / "moved.jsonl"),
    )
    succeed(
        *settings, f"model.path={model}", f"data.train={data}", "train.steps=10", f"output_dir={finished}"
    )
    assert len(read_metrics(finished)) == 10


def test_an_older_checkpoint_takes_defaults_and_a_newer_one_is_refused(settings, finished):
    file = finished / "checkpoints/step-000009/state.json"
    state = json.loads(file.read_text())
    arguments = [*settings, "train.steps=10", f"output_dir={finished}"]
    file.write_text(json.dumps({**state, "packtune_format": 99}))
    assert "Upgrade packtune" in refuse(*arguments)

    del (
        state["total_loss_tokens"],
        state["identity"]["optimizer.eps"],
        state["identity"]["the model's config.json"],
    )
    file.write_text(json.dumps(state))
    assert "optimizer.eps: was 1e-08" in refuse(*arguments, "optimizer.eps=1e-6")
    succeed(*arguments)
    last = read_metrics(finished)[-1]
    assert (last["step"], last["total_loss_tokens"]) == (10, last["loss_tokens"])


def test_a_damaged_checkpoint_is_refused_and_the_one_before_serves(settings, finished, unbroken):
    last = finished / "checkpoints/step-000009"
    os.truncate(last / "shard-00000.safetensors", 1000)
    assert "delete step-000009" in refuse(*settings, "train.steps=10", f"output_dir={finished}")
    shutil.rmtree(last)
    assert "after step 8" in succeed(*settings, "train.steps=10", f"output_dir={finished}")
    assert read_metrics(finished)[8]["loss"] == read_metrics(unbroken)[8]["loss"]


def test_a_lost_model_is_made_again_from_the_last_checkpoint_that_is_left(settings, finished, unbroken):
    for lost in (["model"], ["model", "checkpoints/step-000009"]):
        for name in lost:
            shutil.rmtree(finished / name)
        assert ("after step 8" in succeed(*settings, f"output_dir={finished}")) == (len(lost) == 2)
        assert_same_run(finished, unbroken)


def test_other_files_are_never_overwritten(settings, tmp_path):
    (tmp_path / "train.log").write_text("mine")
    (tmp_path / "config.yaml").write_text("mine")
    before = contents(tmp_path)
    assert "holds config.yaml and is not a run" in refuse(*settings, f"output_dir={tmp_path}")
    assert "Could not write" in refuse(*settings, f"output_dir={tmp_path / 'train.log'}")
    assert contents(tmp_path) == before
    (tmp_path / "config.yaml").unlink()
    succeed(*settings, "train.steps=1", f"output_dir={tmp_path}")
    assert (tmp_path / "train.log").read_text() == "mine"


def test_two_runs_cannot_share_a_folder(settings, tmp_path):
    first = Job(*settings, f"output_dir={tmp_path}", before=in_step(1, "time.sleep(10**6)"))
    first.wait_until((tmp_path / "config.yaml").exists)
    assert "Another run is using" in refuse(*settings, f"output_dir={tmp_path}")
    assert first.kill() == [-signal.SIGKILL]
