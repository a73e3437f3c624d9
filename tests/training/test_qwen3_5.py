"""Qwen3.5 in the layout in which it is published, through the recipes and tools."""

import pytest
import tiny
import torch
from families import small_model
from peft import PeftModel
from safetensors.torch import load_file, save_file
from training.jobs import ROOT, assert_same_run, read_metrics, read_weights, succeed
from transformers import AutoModelForImageTextToText

LORA = ROOT / "recipes" / "lora_sft.py"
IDS = torch.tensor(tiny.random_samples([90])[0].input_ids).long()[None]


def on(*model_types):
    return pytest.mark.parametrize("base", model_types, indirect=True)


@pytest.fixture
def base(request, tmp_path_factory):
    """With a vision tower, fused experts, and weights for multi-token prediction."""
    folder, model = tmp_path_factory.mktemp(request.param), small_model(request.param)
    model.save_pretrained(folder)
    tensors = model.state_dict() | {"mtp.fc.weight": torch.randn(64, 128)}
    tensors["mtp.layers.0.mlp.experts.0.down_proj.weight"] = torch.randn(64, 24)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "preprocessor_config.json").write_text('{"patch_size": 4}')
    tiny.write_tokenizer(folder)
    return folder


@pytest.fixture
def options(settings, base):
    return [*settings[1:], f"model.path={base}", "train.epochs=1", "optimizer.lr=1e-4"]


def assert_whole(run, base):
    before, after = load_file(base / "model.safetensors"), read_weights(run)
    assert {name: x.shape for name, x in after.items()} == {name: x.shape for name, x in before.items()}
    changed = [name for name in before if not before[name].equal(after[name])]
    assert "model.language_model.layers.0.linear_attn.in_proj_qkv.weight" in changed
    assert not [name for name in changed if name.startswith(("mtp.", "model.visual."))]
    assert (run / "model/preprocessor_config.json").exists()


@on("qwen3_5_moe")
@pytest.mark.slow
def test_two_ranks_that_share_recompute_and_resume_match_one_that_pads(options, base, tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    options = [*options, "optimizer.schedule=constant"]
    succeed(*options, "batch.packing=false", f"output_dir={one}")
    options += ["train.activation_checkpointing=true", f"output_dir={two}"]
    succeed(*options, "train.steps=2", ranks=2)
    assert "Resuming" in succeed(*options, ranks=2)
    for found, expected in zip(read_metrics(two), read_metrics(one), strict=True):
        for key in ("loss", "grad_norm"):
            assert found[key] == pytest.approx(expected[key], rel=3e-4)
    assert read_metrics(two)[0]["computed_tokens"] < read_metrics(two)[0]["valid_tokens"]
    assert_whole(two, base)


@on("qwen3_5", "qwen3_5_moe")
def test_peft_applies_the_adapter_as_the_merged_model_does(options, base, tmp_path):
    succeed(*options, "optimizer.lr=3e-3", "lora.rank=4", f"output_dir={tmp_path}", script=LORA)
    adapted = PeftModel.from_pretrained(
        AutoModelForImageTextToText.from_pretrained(base), tmp_path / "adapter"
    )
    merged = AutoModelForImageTextToText.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(adapted(input_ids=IDS).logits, merged(input_ids=IDS).logits, atol=1e-3, rtol=0)
    assert_whole(tmp_path, base)


@on("qwen3_5")
@pytest.mark.slow
def test_qlora_is_the_same_on_one_rank_and_two(options, base, tmp_path):
    for ranks in (1, 2):
        succeed(
            *options, "lora.quantize=nf4", f"output_dir={tmp_path / str(ranks)}", script=LORA, ranks=ranks
        )
    assert_same_run(tmp_path / "2", tmp_path / "1", 3e-4)
    assert_whole(tmp_path / "2", base)


@on("qwen3_5")
def test_verify_passes(options):
    assert "PASSED" in succeed(*options, script=ROOT / "tools" / "verify.py")
