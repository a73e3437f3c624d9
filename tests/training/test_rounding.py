"""What is trained is what is exported, although most updates are smaller than a step of the bf16 grid."""

import json
import shutil

import pytest
import tiny
import torch
from safetensors.torch import load_file
from training.jobs import (
    EXPORT,
    LORA,
    RECIPE,
    STOP,
    Job,
    in_step,
    read_metrics,
    read_weights,
    refuse,
    succeed,
)
from transformers import AutoModelForCausalLM

from packtune.training.run.checkpoint import SavedTensors

SAMPLES = tiny.random_samples([24] * 4)
CASES = {  # At these rates four steps move a typical weight by a tenth of its grid step.
    "full": (RECIPE, "optimizer.lr=1.5e-5"),
    "lora": (LORA, "optimizer.lr=5e-5"),
    "qlora": (LORA, "optimizer.lr=1e-4", "lora.quantize=nf4"),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A bf16 model that is wide enough for the dither's noise to average out, with data beside it."""
    folder = tiny.write_model(tmp_path_factory.mktemp("bf16"), hidden_size=128, intermediate_size=256)
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    tiny.write_tokenizer(folder)
    for name in ("train", "eval"):
        rows = (json.dumps({"input_ids": sample.input_ids.tolist()}) for sample in SAMPLES)
        (folder / f"{name}.jsonl").write_text("\n".join(rows))
    return folder


@pytest.fixture(scope="module")
def options(base):
    data = (f"data.{name}={base / name}.jsonl" for name in ("train", "eval"))
    return [f"model.path={base}", *data, "train.steps=4"]


@torch.no_grad()
def score(folder, nearest=False):
    """The loss by transformers alone, perhaps after the weights are rounded to the nearest bf16."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for weight in model.parameters() if nearest else ():
        weight.copy_(weight.bfloat16())
    ids = torch.tensor([sample.input_ids.tolist() for sample in SAMPLES])
    return model(ids, labels=ids).loss.item()


def dtypes(folder):
    return {weight.dtype for weight in load_file(folder / "model.safetensors").values()}


def share_differing(one, other):
    pairs = [weight.ne(other[name]).flatten() for name, weight in one.items()]
    return torch.cat(pairs).float().mean().item()


@pytest.mark.parametrize("case", CASES)
def test_the_export_keeps_the_gain_of_fp32_and_scores_the_last_eval_loss(options, tmp_path, case):
    (script, *settings), exact = CASES[case], tmp_path / "exact"
    settings += options
    succeed(*settings, "train.precision=fp32", "export.dtype=fp32", f"output_dir={exact}", script=script)
    start = read_metrics(exact)[0]["initial_eval_loss"]
    gain = start - score(exact / "model")
    assert gain > 0.01
    if case != "qlora":  # A decoded 4-bit weight is not on the grid to begin with.
        assert start - score(exact / "model", nearest=True) < 0.5 * gain
    for precision, tolerance in (("fp32", 1e-5), ("bf16", 1e-2)):
        run = tmp_path / precision
        succeed(*settings, f"train.precision={precision}", f"output_dir={run}", script=script)
        loss = score(run / "model")
        assert dtypes(run / "model") == {torch.bfloat16}
        assert start - loss > 0.95 * gain
        assert read_metrics(run)[-1]["eval_loss"] == pytest.approx(loss, abs=tolerance)
    assert (
        abs(score(tmp_path / "fp32/model") - score(exact / "model")) > 3e-5
    )  # so that 1e-5 tells them apart


@pytest.mark.parametrize(("case", "precision"), [("full", "bf16"), ("full", "fp32"), ("lora", "fp32")])
@pytest.mark.slow_after(1)
def test_the_export_is_the_same_on_two_ranks_and_after_a_resume(options, base, tmp_path, case, precision):
    script, *settings = [*CASES[case], *options, f"train.precision={precision}"]
    one, two, resumed = (tmp_path / name for name in ("one", "two", "resumed"))
    succeed(*settings, f"output_dir={one}", script=script)
    succeed(*settings, f"output_dir={two}", script=script, ranks=2)
    assert Job(*settings, f"output_dir={resumed}", script=script, before=in_step(2, STOP)).wait() == [143]
    succeed(*settings, f"output_dir={resumed}", script=script)
    assert share_differing(read_weights(resumed), read_weights(one)) == 0
    # The ranks sum gradients in another order, which tips a few weights. Another dither would tip them all.
    moved = share_differing(read_weights(one), load_file(base / "model.safetensors"))
    assert share_differing(read_weights(two), read_weights(one)) < moved * (
        1e-3 if precision == "fp32" else 0.03
    )


def test_a_run_moves_between_machines_with_and_without_bf16_and_loses_no_bit(options, tmp_path):
    def on_machine(has_bf16):
        return f"from packtune.kernels import device; device.has_bf16 = lambda _: {has_bf16}\n"

    no_update = """
from packtune import training
training.set_learning_rate = lambda optimizer, *_: [g.update(lr=0.0) for g in optimizer.param_groups] and 0.0
"""
    arguments = [*options, "checkpoint.keep=9", f"output_dir={tmp_path}"]
    assert Job(*arguments, before=on_machine(True) + in_step(1, STOP)).wait() == [143]
    for has_bf16, ranks in ((False, 2), (True, 1)):
        job = Job(*arguments, ranks=ranks, before=on_machine(has_bf16) + no_update + in_step(1, STOP))
        assert job.wait() == [143] * ranks, job.output
        assert f"CPU, {'bf16' if has_bf16 else 'fp32'}" in job.output
    first, *later = map(SavedTensors, sorted(tmp_path.glob("checkpoints/*")))
    name = "model.layers.0.mlp.up_proj.weight"
    stored = [saved.shards[name][0].dtype for saved in (first, *later)]
    assert stored == [torch.bfloat16, torch.float32, torch.bfloat16]
    assert not first.read(name).equal(first.read(name).bfloat16().float())
    for saved in later:
        assert all(saved.read(key).equal(first.read(key)) for key in first.weights)
        assert saved.read(f"optimizer.{name}.exp_avg").dtype == torch.float32


@pytest.mark.parametrize("script", [RECIPE, LORA])
def test_the_user_chooses_the_exports_dtype(options, tmp_path, script):
    run = tmp_path / "run"
    succeed(*options, "train.precision=fp32", "export.dtype=fp16", f"output_dir={run}", script=script)
    assert read_metrics(run)[-1]["eval_loss"] == pytest.approx(score(run / "model"), abs=1e-5)
    for name, flags in (("float16", []), ("float32", ["--dtype", "fp32"]), ("bfloat16", ["--dtype", "bf16"])):
        succeed(run, tmp_path / name, *flags, script=EXPORT)
        assert dtypes(tmp_path / name) == {getattr(torch, name)}
        assert json.loads((tmp_path / name / "config.json").read_text())["dtype"] == name
        assert score(tmp_path / name) == pytest.approx(score(run / "model"), abs=5e-3)
    assert share_differing(load_file(tmp_path / "float16/model.safetensors"), read_weights(run)) == 0


@pytest.mark.parametrize(
    ("script", "value", "cause"),
    [(RECIPE, "torch.nan", "not finite"), (LORA, "torch.inf", "not finite"), (RECIPE, "1e6", "too large")],
)
def test_weights_that_are_not_finite_are_never_exported(settings, tmp_path, script, value, cause):
    spoil = f"""
from torch.optim.optimizer import register_optimizer_step_post_hook
register_optimizer_step_post_hook(lambda opt, *_: opt.param_groups[0]["params"][1].data[0].fill_({value}))
"""
    run = tmp_path / "run"
    arguments = [*settings, "train.steps=1", "export.dtype=fp16", f"output_dir={run}"]
    assert cause in refuse(*arguments, script=script, before=spoil)
    assert cause in refuse(run, tmp_path / "out", script=EXPORT)
    assert not [*run.glob("model"), *run.glob("adapter"), *tmp_path.glob("out")]


def test_a_failed_export_leaves_the_earlier_model(settings, unbroken, tmp_path):
    spoil = """
from torch.optim.optimizer import register_optimizer_step_post_hook
register_optimizer_step_post_hook(lambda opt, *_: opt.param_groups[1]["params"][0].data.fill_(torch.nan))
"""
    run = shutil.copytree(unbroken, tmp_path / "run")
    assert "not finite" in refuse(*settings, "train.steps=10", f"output_dir={run}", before=spoil)
    assert share_differing(read_weights(run), read_weights(unbroken)) == 0
