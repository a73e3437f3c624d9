"""A hybrid through the recipes and tools."""

import json
import shutil

import pytest
import tiny
import torch
from families import small_model
from hybrids import write_hybrid
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from training.jobs import ROOT, assert_same_run, read_metrics, read_weights, refuse, succeed
from transformers import AutoModelForCausalLM, AutoTokenizer

from packtune.model.weights import load_model
from packtune.packing.pack import pack

LORA = ROOT / "recipes" / "lora_sft.py"
SAMPLE = tiny.random_samples([150])[0]
IDS = torch.tensor(SAMPLE.input_ids).long()[None]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """16 divides all its sizes, as float8 needs."""
    folder = write_hybrid(tmp_path_factory.mktemp("hybrid"), mamba_num_heads=16, mamba_head_dim=4)
    tiny.write_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def options(settings, hybrid):
    return [*settings[1:], f"model.path={hybrid}", "train.epochs=2"]


def last_checkpoint(folder):
    return load_file(max(folder.glob("checkpoints/*")) / "shard-00000.safetensors")


@pytest.mark.parametrize("init", ["pretrained", "random"])
@pytest.mark.slow_after(1)
def test_two_ranks_that_recompute_and_resume_match_one_that_pads(options, tmp_path, init):
    one, two = tmp_path / "one", tmp_path / "two"
    options = [*options, f"model.init={init}", "optimizer.schedule=constant"]
    succeed(*options, "batch.packing=false", f"output_dir={one}")
    options += ["train.activation_checkpointing=true", "batch.pack_tokens=100", f"output_dir={two}"]
    succeed(*options, "train.steps=4", "parallel.reduce_once=false", ranks=2)
    assert "Resuming" in succeed(*options, ranks=2)
    assert_same_run(two, one, 3e-4)
    assert any(line["computed_tokens"] < line["valid_tokens"] for line in read_metrics(two))  # by sharing

    exported, faults = AutoModelForCausalLM.from_pretrained(two / "model", output_loading_info=True)
    assert not any(faults.values())
    expected = load_model(str(two / "model")).logits(pack([SAMPLE]))
    torch.testing.assert_close(exported(IDS).logits[0], expected, atol=1e-4, rtol=1e-4)


def test_peft_applies_the_adapter_with_its_new_token_as_the_merged_model_does(options, hybrid, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(tiny.CHATML.replace("<|im_end|>", "<|done|>"))
    options = [*options, f"tokenizer.chat_template={template}", "lora.rank=4"]
    one, two = tmp_path / "one", tmp_path / "two"
    assert "new to the model: <|done|>" in succeed(*options, f"output_dir={one}", script=LORA)
    succeed(*options, f"output_dir={two}", script=LORA, ranks=2)
    assert_same_run(two, one, 3e-4)

    config = json.loads((one / "adapter/adapter_config.json").read_text())
    assert set(config["target_modules"]) == {f"{x}_proj" for x in ("in", "q", "k", "v", "o", "up", "down")}
    adapted = AutoPeftModelForCausalLM.from_pretrained(one / "adapter")
    ids = IDS.clone()
    ids[0, 5] = next(iter(config["trainable_token_indices"].values()))[0]
    merged = AutoModelForCausalLM.from_pretrained(one / "model")(ids).logits
    torch.testing.assert_close(adapted(ids).logits, merged, atol=2e-4, rtol=1e-4)
    name = "backbone.layers.0.mixer.in_proj.weight"
    assert not read_weights(one)[name].equal(load_file(hybrid / "model.safetensors")[name])


def test_qlora_exports_the_model_that_it_evaluated(options, tmp_path):
    succeed(*options, "lora.quantize=nf4", f"output_dir={tmp_path / 'q'}", script=LORA)
    succeed(*options, f"model.path={tmp_path / 'q/model'}", "train.steps=1", f"output_dir={tmp_path / 'on'}")
    trained, reloaded = read_metrics(tmp_path / "q")[-1], read_metrics(tmp_path / "on")[0]
    assert reloaded["initial_eval_loss"] == pytest.approx(trained["eval_loss"], rel=1e-4)


def test_low_precision_learns_resumes_and_keeps_the_dynamics_in_fp32(options, tmp_path):
    low = ["train.precision=bf16", "train.bf16_weights=true", "optimizer.state=8bit", "train.float8=true"]
    narrow, wide = tmp_path / "narrow", tmp_path / "wide"
    options = [*options, "optimizer.schedule=constant"]
    succeed(*options, *low, "train.steps=3", f"output_dir={narrow}")
    succeed(*options, *low, f"output_dir={narrow}")
    succeed(*options, f"output_dir={wide}")
    found, expected = (read_metrics(folder) for folder in (narrow, wide))
    learnt = expected[0]["initial_eval_loss"] - expected[-1]["eval_loss"]
    assert abs(found[-1]["eval_loss"] - expected[-1]["eval_loss"]) < 0.2 * learnt
    for name, weight in last_checkpoint(narrow).items():
        if name.startswith("model."):
            assert weight.dtype == (
                torch.float32 if name.endswith(("A_log", "dt_bias", ".D")) else torch.bfloat16
            )


@pytest.mark.parametrize("extra", ["train.bf16_weights=true", "lora.rank=4"])
@pytest.mark.slow
def test_two_ranks_in_bf16_compute_with_the_same_fp32_dynamics_as_one(options, tmp_path, extra):
    watch = """
from packtune.model.mixers.mixer import Mixer
forward = Mixer.forward
def watched(self, mixer, *arguments, **options):
    os.write(1, f"seen {mixer.dt_bias.dtype} {mixer.dt_bias.tolist()}\\n".encode())
    return forward(self, mixer, *arguments, **options)
Mixer.forward = watched
"""
    options = [*options, "train.precision=bf16", "train.steps=2", extra]
    script, firsts = LORA if "lora" in extra else ROOT / "recipes" / "full_sft.py", []
    for ranks in (1, 2):
        output = succeed(
            *options, f"output_dir={tmp_path / str(ranks)}", script=script, ranks=ranks, before=watch
        )
        firsts.append(output.split("seen ")[1].splitlines()[0])
    assert firsts[0] == firsts[1] and "float32" in firsts[0]
    for one, two in zip(read_metrics(tmp_path / "1"), read_metrics(tmp_path / "2"), strict=True):
        assert two["loss"] == pytest.approx(one["loss"], rel=2e-3)


def test_weight_decay_spares_the_dynamics(options, hybrid, tmp_path):
    decay = ["optimizer.lr=1e-6", "optimizer.weight_decay=1e5", "optimizer.warmup=0", "train.steps=1"]
    succeed(*options, *decay, f"output_dir={tmp_path}")
    before, after = load_file(hybrid / "model.safetensors"), read_weights(tmp_path)
    for name, kept in (("A_log", 1), ("dt_bias", 1), ("D", 1), ("in_proj.weight", 0.9)):
        name = f"backbone.layers.0.mixer.{name}"
        torch.testing.assert_close(after[name], kept * before[name], atol=1e-5, rtol=0)


def test_verify_passes_and_generate_says_what_transformers_does(options, hybrid):
    assert "PASSED" in succeed(*options, script=ROOT / "tools" / "verify.py")
    tokenizer = AutoTokenizer.from_pretrained(hybrid)
    chat = [{"role": "user", "content": "a red"}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    output = AutoModelForCausalLM.from_pretrained(hybrid).generate(ids, max_new_tokens=6)
    printed = succeed(hybrid, "--prompt", "a red", "--max-tokens", 6, script=ROOT / "tools" / "generate.py")
    assert (
        printed == f"{tokenizer.decode(output[0, ids.shape[1] :])}\nThe answer was cut off after 6 tokens.\n"
    )


def test_what_cannot_work_gives_one_message(options, hybrid, tmp_path):
    options = [*options, f"output_dir={tmp_path / 'run'}"]
    assert "has no gate_proj" in refuse(*options, "lora.target_modules=[gate_proj]", script=LORA)
    assert "has no out_proj" in refuse(*options, "lora.target_modules=[out_proj]", script=LORA)
    odd = shutil.copytree(hybrid, tmp_path / "odd")
    config = json.loads((odd / "config.json").read_text())
    (odd / "config.json").write_text(json.dumps({**config, "mamba_num_heads": 4}))
    assert "16 divides" in refuse(*options, f"model.path={odd}", "train.float8=true")


def test_olmo_hybrids_three_convolutions_are_exported_in_their_published_sizes(settings, tmp_path):
    base, model = tmp_path / "base", small_model("olmo_hybrid")
    model.save_pretrained(base)
    tiny.write_tokenizer(base)
    tensors = load_file(base / "model.safetensors")
    for name, weight in model.state_dict().items():
        for part, rows in zip("qkv", weight.split([16, 16, 48]), strict=True) if "conv1d" in name else ():
            tensors[name.replace("conv1d", f"{part}_conv1d")] = rows.clone()
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    succeed(
        *settings,
        f"model.path={base}",
        "train.steps=1",
        "optimizer.lr=1e-6",
        f"output_dir={tmp_path / 'run'}",
    )
    torch.testing.assert_close(read_weights(tmp_path / "run"), tensors, atol=1e-5, rtol=0)
