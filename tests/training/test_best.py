"""Evaluation by source and by epoch, the best model, and stopping early."""

import json
import re
import shutil

import pytest
import tiny
import torch
from safetensors.torch import load_file
from training.jobs import LORA, RECIPE, Job, assert_same_run, in_step, read_metrics, refuse, succeed
from training.oracle import score_in_transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

KILL = "time.sleep(0.5); os.kill(os.getpid(), signal.SIGKILL)"


@pytest.fixture(scope="module")
def overfitting(settings):
    """The held-out loss falls at first, and then rises for good."""
    rate = ["optimizer.lr=5e-2", "optimizer.schedule=constant"]
    return [*settings, *rate, "train.steps=60", "train.eval_every=2", "train.patience=3"]


@pytest.fixture(scope="module")
def stopped(overfitting, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    return folder, succeed(*overfitting, f"output_dir={folder}")


def held_out(settings):
    return next(setting for setting in settings if setting.startswith("data.eval=")).partition("=")[2]


def eval_losses(folder):
    return {line["step"]: line["eval_loss"] for line in read_metrics(folder) if "eval_loss" in line}


def test_a_run_ends_when_its_patience_does_and_keeps_the_best_model(stopped, settings):
    folder, output = stopped
    losses = eval_losses(folder)
    best, last = min(losses, key=losses.get), read_metrics(folder)[-1]["step"]
    assert last == best + 3 * 2 < 60
    for name, step in (("best", best), ("model", last)):
        assert score_in_transformers(folder / name, held_out(settings)).loss == pytest.approx(
            losses[step], 1e-5
        )
        assert (
            f"Held-out loss after step {step}: {losses[step]:.4f}"
            in (folder / name / "README.md").read_text()
        )
    assert f"{folder / 'best'}: step {best}, held-out loss {losses[best]:.3f}" in output
    assert "Stopped early" in output
    assert [path.name for path in (folder / "checkpoints").iterdir()] == [f"step-{last:06d}"]


@pytest.mark.parametrize("every", [1, 3])
def test_the_best_model_and_the_patience_survive_kills(stopped, overfitting, tmp_path, every):
    """One kill comes just after the best step, and one after the step that ends the run."""
    losses = eval_losses(stopped[0])
    arguments = [*overfitting, f"checkpoint.every={every}", f"output_dir={tmp_path}"]
    assert Job(*arguments, before=in_step(min(losses, key=losses.get) + 1, KILL)).wait() == [-9]
    no_export = "from packtune.training.run import folder; folder._finish = lambda _: os._exit(9)"
    assert Job(*arguments, before=no_export).wait() == [9]
    succeed(*arguments, ranks=1 + (every == 1))
    assert_same_run(tmp_path, stopped[0])
    torch.testing.assert_close(*(load_file(run / "best/model.safetensors") for run in (tmp_path, stopped[0])))


def test_more_patience_goes_on_and_leaves_the_best_model(stopped, overfitting, tmp_path):
    folder = shutil.copytree(stopped[0], tmp_path / "run")
    arguments, last = [*overfitting, f"output_dir={folder}"], read_metrics(folder)[-1]["step"]
    assert "already finished. To extend it, raise train.patience" in succeed(*arguments)
    assert "Best model" in succeed(*arguments, "train.patience=4")
    assert read_metrics(folder)[-1]["step"] == last + 2
    assert len({(run / "best/model.safetensors").read_bytes() for run in (folder, stopped[0])}) == 1


@pytest.mark.parametrize(("script", "ranks"), [(RECIPE, 1), (LORA, 2)])
def test_each_source_gets_its_scores_and_a_sample_at_each_part_of_an_epoch(settings, tmp_path, script, ranks):
    files = [tiny.write_chats(tmp_path / f"{name}.jsonl", 3, seed) for seed, name in enumerate("ab", 1)]
    cadence = ["batch.size=2", "train.epochs=1.5", "train.eval_every=0.5epoch", "checkpoint.every=epoch"]
    options = [f"data.eval=[{files[0]}, {files[1]}]", "log.samples=1", f"output_dir={tmp_path / 'run'}"]
    short = "from packtune.training import evaluation; evaluation.SAMPLE_TOKENS = 5"
    output = succeed(*settings, *cadence, *options, script=script, ranks=ranks, before=short)
    *_, last = lines = read_metrics(run := tmp_path / "run")
    # 13 rows are 7 steps, and row 7 is in the fourth.
    assert list(eval_losses(run)) == [4, 7, 11] and last["epoch"] == pytest.approx(1 + 8 / 13)
    assert sorted(path.name for path in run.glob("checkpoints/*")) == ["step-000007", "step-000011"]
    expected = [score_in_transformers(run / "model", file) for file in files]
    for file, own in zip(files, expected, strict=True):
        assert last[f"eval_loss/{file.name}"] == pytest.approx(own.loss, rel=1e-5)
        assert last[f"eval_accuracy/{file.name}"] == pytest.approx(own.accuracy)
    tokens = sum(own.tokens for own in expected)
    assert last["eval_loss"] == pytest.approx(sum(own.loss * own.tokens for own in expected) / tokens, 1e-5)
    assert (run / "best/adapter").exists() == (script == LORA) and "initial_samples" in lines[0]

    messages, tokenizer = (
        json.loads(files[0].read_text().splitlines()[0])["messages"],
        AutoTokenizer.from_pretrained(run / "model"),
    )
    asked = messages[: [message["role"] for message in messages].index("assistant")]
    ids = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    said = AutoModelForCausalLM.from_pretrained(run / "model").generate(ids, max_new_tokens=5)
    assert last["samples"][0]["answer"] == tokenizer.decode(said[0, ids.shape[1] :])
    assert re.findall(rf"After step (\d+), {files[0]}:1", output) == ["0", "4", "7", "11"]


def test_patience_needs_rows_to_evaluate_on(overfitting, tmp_path):
    assert "needs held-out rows" in refuse(*overfitting, "data.eval=null", f"output_dir={tmp_path}")


def test_the_card_has_the_base_data_and_settings_and_no_path_and_an_edited_one_stays(
    settings, tiny_model, tmp_path
):
    succeed(*settings, "train.steps=1", f"output_dir={tmp_path}")
    text = (tmp_path / "model/README.md").read_text()
    assert all(
        part in text for part in (tiny_model.name, "chats.jsonl (13 rows)", "`optimizer.lr` | `0.003`")
    )
    assert str(tiny_model.parent) not in text
    (tmp_path / "model/README.md").write_text(mine := text.replace("# Trained", "# Mine, trained"))
    succeed(*settings, "train.steps=2", f"output_dir={tmp_path}")
    assert (tmp_path / "model/README.md").read_text() == mine
    assert "- Steps: 2" in (tmp_path / "best/README.md").read_text()
