"""Starting from a peft adapter, and branching from a checkpoint."""

import json
import math
import shutil

import pytest
import tiny
import torch
from model.test_family_recipes import load, write_family
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from training.jobs import LORA, ROOT, STOP, Job, in_step, read_metrics, read_weights, refuse, succeed
from training.oracle import score_in_transformers

from packtune.config import ConfigWithLora
from packtune.config.load import load_config
from packtune.errors import UserError
from packtune.training.run.results import open_result


def write_adapter(base, folder, **settings):
    """One that peft made, and whose every weight has moved."""
    torch.manual_seed(0)
    model = get_peft_model(load(base), LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=6, **settings))
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize(
    ("family", "tied", "settings"),
    [
        ("llama", True, {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True}),
        ("llama", False, {"target_modules": ["up_proj", "embed_tokens", "lm_head"], "use_rslora": True}),
        ("llama", False, {"target_modules": r".*\.1\..*v_proj", "trainable_token_indices": [7, 2]}),
        (
            "qwen3_moe",
            False,
            {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]},
        ),
    ],
)
@pytest.mark.slow_after(1)
def test_a_run_goes_on_from_pefts_adapter_and_peft_reads_the_result(chats, tmp_path, family, tied, settings):
    base, run = write_family(tmp_path / "base", family, tie_word_embeddings=tied), tmp_path / "run"
    before = score_in_transformers(base, chats, write_adapter(base, tmp_path / "given", **settings))
    data = [f"data.train={chats}", f"data.eval={shutil.copy(chats, tmp_path)}", "train.precision=fp32"]
    succeed(
        f"lora.adapter={tmp_path / 'given'}", *data, "optimizer.lr=1e-2", f"output_dir={run}", script=LORA
    )
    (line,) = read_metrics(run)
    assert line["initial_eval_loss"] == pytest.approx(before.loss, rel=1e-5) != line["eval_loss"]
    adapted = PeftModel.from_pretrained(load(base), run / "adapter")
    assert score_in_transformers(base, chats, adapted).loss == pytest.approx(line["eval_loss"], rel=1e-5)
    assert score_in_transformers(base, chats, load(run / "model")).loss == pytest.approx(
        line["eval_loss"], 1e-5
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"alpha_pattern": {"q_proj": 9}}, "alpha_pattern"),
        ({"init_lora_weights": "olora"}, "init_lora_weights"),
        ({"modules_to_save": ["norm"]}, "no place for"),
        ({"target_modules": ["lm_head"]}, "only one of the tied"),
        ({"target_modules": ["lm_head", "embed_tokens"]}, "tied embedding and head differently"),
    ],
)
def test_an_adapter_that_would_compute_something_else_is_refused(tiny_model, tmp_path, settings, cause):
    write_adapter(tiny_model, tmp_path, **settings)
    with pytest.raises(UserError, match=cause):
        open_result(str(tmp_path))


def test_dpo_goes_on_from_an_adapter_with_its_new_tokens_and_has_it_as_the_reference(settings, tmp_path):
    rows = [{"prompt": tiny.VOCABULARY[:n], "completion": "<plan>a cat"} for n in range(5, 20)]
    (file := tmp_path / "plans.jsonl").write_text("\n".join(map(json.dumps, rows)))
    many = [f"<t{number}>" for number in range(60)]  # more than the model's spare rows
    options = [f"data.train={file}", f"tokenizer.special_tokens={[*many, '<plan>']}", "train.steps=30"]
    options += ["optimizer.lr=2e-2", "train.eval_every=null"]
    assert "<plan>" in succeed(*settings, *options, f"output_dir={tmp_path / 'sft'}", script=LORA)
    answer = succeed(
        tmp_path / "sft/adapter", "--prompt=the a", "--max-tokens=1", script=ROOT / "tools/generate.py"
    )
    assert answer.startswith("<plan>")

    adapter, pairs = f"lora.adapter={tmp_path / 'sft/adapter'}", tiny.write_pairs(tmp_path / "pairs.jsonl", 8)
    for other, cause in (
        (f"model.path={tmp_path / 'sft/model'}", "merged in already"),
        ("lora.rank=2", "has 16"),
    ):
        with pytest.raises(UserError, match=cause):
            load_config(ConfigWithLora, None, [adapter, "data.train=a", other])
    dpo = [f"data.train={pairs}", "batch.size=4", "optimizer.lr=1e-3", "train.precision=fp32"]
    options = {"script": ROOT / "recipes/dpo.py"}
    succeed(f"model.path={tmp_path / 'sft/model'}", *dpo, f"output_dir={tmp_path / 'merged'}", **options)
    arguments = [adapter, *dpo, f"output_dir={tmp_path / 'dpo'}", f"data.cache_dir={tmp_path / 'cache'}"]
    assert Job(*arguments, "optimizer.lr=1e-9", before=in_step(1, STOP), **options).wait() == [143]
    shutil.rmtree(tmp_path / "cache")  # So the resumed run must make its reference again.
    succeed(*arguments, "optimizer.lr=1e-9", **options)
    assert [line["loss"] for line in read_metrics(tmp_path / "dpo")] == pytest.approx(
        [math.log(2)] * 2, abs=1e-5
    )
    torch.testing.assert_close(read_weights(tmp_path / "dpo"), read_weights(tmp_path / "sft"))


def test_an_adapters_dropout_is_off_for_the_reference_and_on_in_training(tiny_model, tmp_path):
    write_adapter(tiny_model, tmp_path / "given")
    train, held = tiny.write_pairs(tmp_path / "a.jsonl", 4), tiny.write_pairs(tmp_path / "b.jsonl", 4)
    options = [f"lora.adapter={tmp_path / 'given'}", "lora.dropout=0.5", "train.precision=fp32"]
    places = [f"data.train={train}", f"data.eval={held}", f"output_dir={tmp_path / 'run'}"]
    succeed(*options, *places, script=ROOT / "recipes/dpo.py")
    (line,) = read_metrics(tmp_path / "run")
    assert line["initial_eval_loss"] == pytest.approx(math.log(2), abs=1e-5) != line["loss"]


def test_a_best_checkpoint_cannot_be_branched_from(settings, tmp_path):
    assert Job(*settings, f"output_dir={tmp_path / 'parent'}", before=in_step(5, STOP)).wait() == [143]
    parent = f"train.branch_from={tmp_path / 'parent/checkpoints/best-000004'}"
    assert "has no optimizer state" in refuse(*settings, parent, f"output_dir={tmp_path / 'run'}")


def test_a_branch_that_changes_nothing_is_the_same_run_on_any_ranks(settings, unbroken, tmp_path):
    parent = shutil.copytree(unbroken / "checkpoints/step-000008", tmp_path / "parent")
    succeed(*settings, f"train.branch_from={parent}", f"output_dir={tmp_path / 'run'}", ranks=2)
    (line,), (*_, before, expected) = read_metrics(tmp_path / "run"), read_metrics(unbroken)
    assert line["initial_eval_loss"] == pytest.approx(before["eval_loss"], rel=1e-5)
    for key in ("step", "lr", "loss", "grad_norm", "eval_loss", "total_valid_tokens"):
        assert line[key] == pytest.approx(expected[key], rel=1e-5)
    torch.testing.assert_close(read_weights(tmp_path / "run"), read_weights(unbroken))


def test_a_branch_on_other_data_has_its_own_schedule_and_the_parents_moments(settings, unbroken, tmp_path):
    parent, run = shutil.copytree(unbroken, tmp_path / "parent"), tmp_path / "run"
    other = [f"data.train={tiny.write_chats(tmp_path / 'other.jsonl', 14, 5)}", "train.epochs=1"]
    rate = ["optimizer.lr=1e-3", "optimizer.schedule=linear", "optimizer.warmup=1"]
    arguments = [*settings, *other, *rate, f"train.branch_from={parent}", f"output_dir={run}"]
    assert "optimizer.state: was" in refuse(*arguments, "optimizer.state=8bit")
    assert "has done all 9 steps" in refuse(*settings, f"train.branch_from={parent}", f"output_dir={run}")
    assert Job(*arguments, before=in_step(1, STOP)).wait() == [143]
    shutil.rmtree(parent)
    succeed(*arguments)
    lines = [(line["step"], line["lr"], line["rows"]) for line in read_metrics(run)]
    assert lines == [(10, 5e-4, 6), (11, 1e-3, 6), (12, 5e-4, 2)]
    assert (
        load_file(run / "checkpoints/step-000012/shard-00000.safetensors")["optimizer.model.norm.weight.step"]
        == 12
    )
    assert "already finished" in succeed(*arguments)
