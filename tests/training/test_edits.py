"""The obvious edits to a copied recipe are right, and the tools take the copy."""

import json
import re

import pytest
import tiny
import torch
from safetensors.torch import load_file
from training.jobs import (
    EXPORT,
    NO_WEIGHTS,
    ROOT,
    STOP,
    Job,
    assert_same_run,
    edited_recipe,
    in_step,
    read_metrics,
    read_weights,
    refuse,
    succeed,
)

from packtune.training.run.checkpoint import SavedTensors

COMMAND = ROOT / "components/packtune/__main__.py"
OPTIMIZER = "training.build_optimizer(model, cfg.optimizer, cfg.train.compile)"
TORCH = ("from torchdata", "import torch\nfrom torchdata")
UP = "model.layers.0.mlp.up_proj.weight"


def last_weights(run):
    saved = SavedTensors(max(run.glob("checkpoints/*")))
    return {name: saved.read(name) for name in saved.weights}


@pytest.mark.parametrize(
    ("line", "ranks", "updates"),
    [
        ("count = objective.count(step)", 1, 5),
        ("optimizer.step()", 2, 5),
        ("optimizer.zero_grad()", 1, 6),
        ("checkpointer.save_if_due(outcome)", 2, 6),
    ],
)
@pytest.mark.slow_after(2)
def test_break_anywhere_keeps_and_exports_the_model(settings, tmp_path, line, ranks, updates):
    recipe = edited_recipe(tmp_path / "mine.py", (line, f"if state.step == 6: break\n            {line}"))
    run, stopped = tmp_path / "run", tmp_path / "stopped"
    output = succeed(*settings, f"output_dir={run}", script=recipe, ranks=ranks)
    assert re.search("Held-out loss .* after step 4; the final model was not evaluated", output), output
    assert json.loads((run / "run.json").read_text())["step"] == updates
    assert Job(*settings, f"output_dir={stopped}", before=in_step(updates, STOP)).wait() == [143]
    succeed(stopped, stopped / "model", script=EXPORT)
    torch.testing.assert_close(read_weights(run), read_weights(stopped), rtol=0, atol=1e-4)
    assert "already finished" in succeed(*settings, f"output_dir={run}", script=recipe, before=NO_WEIGHTS)


def test_break_before_any_update_says_that_there_is_no_model(settings, tmp_path):
    recipe = edited_recipe(tmp_path / "mine.py", ("optimizer.step()", "break"))
    assert "no model to export" in succeed(*settings, f"output_dir={tmp_path / 'run'}", script=recipe)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_each_groups_learning_rate_holds_also_across_a_resume(settings, tmp_path, precision):
    groups = """[
        {"params": [w for name, w in model.named_parameters() if "mlp" not in name]},
        {"params": [w for name, w in model.named_parameters() if "mlp" in name], "lr": 1e-5},
    ]"""
    rates = "optimizer.step(); print('rates', *(group['lr'] for group in optimizer.param_groups), flush=True)"
    changes = (OPTIMIZER, OPTIMIZER.replace("model", groups)), ("optimizer.step()", rates)
    recipe, run = edited_recipe(tmp_path / "mine.py", *changes), tmp_path / "run"
    arguments = [*settings, f"train.precision={precision}", f"output_dir={run}"]
    job = Job(*arguments, script=recipe, before=in_step(3, STOP))
    assert job.wait() == [143], job.output
    seen = re.findall(r"rates (\S+) (\S+)", job.output + succeed(*arguments, script=recipe))
    for (usual, low), line in zip(seen, read_metrics(run), strict=True):
        assert (float(usual), float(low)) == pytest.approx((line["lr"], line["lr"] / 300))
    assert max(line["lr"] for line in read_metrics(run)) == 3e-3
    base = load_file(f"{settings[0].removeprefix('model.path=')}/model.safetensors")
    moved = {name: (weight - base[name]).abs().max() for name, weight in read_weights(run).items()}
    assert 1e-5 < moved[UP] < 1e-4 and moved["model.layers.0.self_attn.q_proj.weight"] > 5e-3


@pytest.mark.parametrize(
    ("optimizer", "ranks"),
    [("SGD(model.parameters(), 1e-3, momentum=0.9)", 1), ("Adagrad(model.parameters(), 2e-5)", 2)],
)
@pytest.mark.slow_after(1)
def test_another_optimizer_resumes_and_loses_nothing_to_bf16(
    settings, tiny_model, tmp_path, optimizer, ranks
):
    recipe = edited_recipe(tmp_path / "mine.py", TORCH, (OPTIMIZER, f"torch.optim.{optimizer}"))
    start, moved = load_file(tiny_model / "model.safetensors")[UP], {}
    for precision in ("fp32", "bf16"):
        arguments = [*settings, f"train.precision={precision}", "train.steps=4", "batch.pack_tokens=128"]
        whole, resumed = tmp_path / precision, tmp_path / f"{precision}-resumed"
        options = {"script": recipe, "ranks": ranks}
        succeed(*arguments, f"output_dir={whole}", **options)
        assert set(Job(*arguments, f"output_dir={resumed}", before=in_step(2, STOP), **options).wait()) == {
            143
        }
        succeed(*arguments, f"output_dir={resumed}", **options)
        assert_same_run(resumed, whole, tolerance=0)
        moved[precision] = last_weights(whole)[UP] - start
    assert 0 < moved["fp32"].abs().median() < 1e-4  # which rounding to the nearest bf16 would undo
    assert (moved["bf16"] - moved["fp32"]).norm() < 0.2 * moved["fp32"].norm()


def test_another_optimizer_is_refused_where_there_are_no_masters(settings, tmp_path):
    recipe = edited_recipe(tmp_path / "mine.py", TORCH, (OPTIMIZER, "torch.optim.SGD(model.parameters())"))
    assert "build_optimizer" in refuse(*settings, "train.bf16_weights=true", script=recipe, cwd=tmp_path)


def test_new_tokens_are_boosted_under_another_optimizer_in_bf16(settings, tmp_path):
    (tmp_path / "new.jinja").write_text(tiny.CHATML.replace("<|im_end|>", "<|done|>"))
    adam = "torch.optim.AdamW(model.parameters(), 2e-5, weight_decay=0)"
    recipe = edited_recipe(tmp_path / "mine.py", TORCH, (OPTIMIZER, adam))
    arguments = [*settings, f"tokenizer.chat_template={tmp_path / 'new.jinja'}", "train.precision=bf16"]
    arguments += ["optimizer.lr=2e-5", "optimizer.weight_decay=0", "train.steps=3"]
    assert "<|done|>" in succeed(*arguments, f"output_dir={tmp_path / 'mine'}", script=recipe)
    succeed(*arguments, f"output_dir={tmp_path / 'shipped'}")
    torch.testing.assert_close(
        last_weights(tmp_path / "mine"), last_weights(tmp_path / "shipped"), rtol=0, atol=1e-3
    )


@pytest.mark.parametrize("ranks", [1, 2])
def test_cross_entropy_on_the_logits_is_right_with_shared_prefixes(settings, tmp_path, ranks):
    loss = """def plain(model, pack):
    logits = model.logits(pack)[pack.target_rows]
    return torch.nn.functional.cross_entropy(logits, pack.targets, reduction="sum"), {}

objective = Objective(plain)"""
    recipe = edited_recipe(tmp_path / "mine.py", TORCH, ("objective = Objective(cross_entropy)", loss))
    arguments = [*settings, "data.train_on=all", "train.steps=3"]  # Then shared tokens are trained too.
    succeed(*arguments, f"output_dir={tmp_path / 'mine'}", script=recipe, ranks=ranks)
    succeed(*arguments, "batch.packing=false", f"output_dir={tmp_path / 'padded'}")
    assert_same_run(tmp_path / "mine", tmp_path / "padded")
    first = read_metrics(tmp_path / "mine")[0]
    assert first["computed_tokens"] < first["valid_tokens"]


def test_the_tools_take_a_copied_recipes_settings_stages_and_objective(settings, tmp_path):
    own = """from dataclasses import dataclass

@dataclass
class Config(Config):
    longest: int = 1000

def drop_long_rows(rows, longest):
    rows = list(rows)
    with open("staged", "a") as file:
        file.write("x")
    return [row for row in rows if len(row.samples[0].input_ids) <= longest]

objective = Objective(lambda model, pack: (10 * model(pack), {}))"""
    stage = "partial(drop_long_rows, longest=cfg.longest), filter_empty_labels,\n    ]"
    changes = ("objective = Objective(cross_entropy)", own), ("filter_empty_labels,\n    ]", stage)
    edited_recipe(tmp_path / "mine.py", *changes)

    def command(name, *more):
        arguments = [*settings, "longest=90", f"data.cache_dir={tmp_path / 'cache'}", *more]
        return succeed(name, "mine.py", *arguments, script=COMMAND, cwd=tmp_path)

    assert "drop_long_rows" in command("prepare")
    staged = (tmp_path / "staged").read_text()
    assert "drop_long_rows" in command("inspect")
    verified = command("verify")
    command("run", "train.steps=1", "output_dir=run")
    assert (tmp_path / "staged").read_text() == staged  # All three found the cache.
    loss = read_metrics(tmp_path / "run")[0]["loss"]
    assert "PASSED" in verified and loss > 50
    assert float(re.search(r"Packed, fp32: loss ([\d.]+)", verified)[1]) == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("name", ["full_sft", "lora_sft", "pretrain"])
def test_nothing_changes_a_config_after_it_is_read(settings, tmp_path, name):
    """Each section of the settings is frozen as the recipe starts. Copies with other values may be made."""
    freeze = """def freeze(section):
    def refuse(self, key, value):
        assert id(self) not in FROZEN or getattr(self, key) == value, f"{key} was changed"
        object.__setattr__(self, key, value)
    FROZEN.add(id(section))
    type(section).__setattr__ = refuse
    for inner in filter(dataclasses.is_dataclass, vars(section).values()):
        freeze(inner)

def checked(cfg):
    before = copy.deepcopy(cfg)
    freeze(cfg)
    main(cfg)
    assert cfg == before

import copy, dataclasses
FROZEN = set()
if __name__"""
    changes = ("if __name__", freeze), ("run_recipe(main,", "run_recipe(checked,")
    changes += (("    cfg, world, plan =", "    freeze(run.cfg)\n    cfg, world, plan ="),)
    recipe = edited_recipe(tmp_path / "mine.py", *changes, recipe=ROOT / f"recipes/{name}.py")
    assert "Steps" in succeed(*settings, "train.steps=2", script=recipe, cwd=tmp_path)
