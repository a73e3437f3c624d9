"""Other families through the real recipes, judged by what the user takes away."""

import json
import os
import shutil

import pytest
import tiny
import torch
import transformers
from families import auto_class, small_model
from peft import PeftModel
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from training.jobs import ROOT, assert_same_run, read_metrics, read_weights, succeed

# These cover sinks, keys shared across layers, experts fused and apart, LongRoPE and a wrapper.
# To try others, name them: FAMILIES="gemma2 mixtral" pytest tests/model/test_family_recipes.py
FAMILIES = os.environ.get("FAMILIES", "gemma4 gpt_oss phi3 qwen3_moe").split()
# Samples are split across two ranks, and every layer runs twice.
STRAINED = ["batch.pack_tokens=40", "train.activation_checkpointing=true"]


def write_family(folder, model_type, dtype=torch.float32, **settings):
    small_model(model_type, **settings).to(dtype).save_pretrained(folder)
    tiny.write_tokenizer(folder)
    return folder


def load(folder):
    auto = auto_class(transformers.AutoConfig.from_pretrained(folder))
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    model, problems = auto.from_pretrained(folder, output_loading_info=True, **options)
    assert not problems["missing_keys"] and not problems["mismatched_keys"]
    return model


@pytest.fixture
def train(tmp_path):
    """Runs a recipe on the model in tmp_path/base, and gives the run's folder."""
    chats, held_out = (tiny.write_chats(tmp_path / f"{n}.jsonl", n, seed=n) for n in (8, 3))

    def run(name, *settings, recipe="full_sft", **options):
        usual = [f"model.path={tmp_path / 'base'}", f"data.train={chats}", f"data.eval={held_out}"]
        usual += ["batch.size=4", "train.steps=2", "train.precision=fp32", "train.compile=false"]
        usual += [
            "optimizer.lr=3e-3",
            "optimizer.eps=1e-4",
            "optimizer.schedule=constant",
            "optimizer.warmup=0",
        ]
        script = ROOT / "recipes" / f"{recipe}.py"
        succeed(*usual, f"output_dir={tmp_path / name}", *settings, script=script, **options)
        return tmp_path / name

    return run


@torch.no_grad()
def assert_scores_as_reported(model, run, tolerance=1e-5):
    """transformers' mean loss on the held-out answers is the run's last eval_loss, which has moved."""
    tokenizer, losses = Tokenizer.from_file(str(run / "model/tokenizer.json")), []
    for line in (run.parent / "3.jsonl").read_text().splitlines():
        tokens = []
        for role, content in map(dict.values, json.loads(line)["messages"]):
            parts = {f"<|im_start|>{role}\n": False, f"{content}<|im_end|>": role == "assistant", "\n": False}
            tokens += [(i, trained) for text, trained in parts.items() for i in tokenizer.encode(text).ids]
        ids, trained = map(torch.tensor, zip(*tokens, strict=True))
        log_probs = model(input_ids=ids[None], use_cache=False).logits[0, :-1].log_softmax(-1)
        losses.append(-log_probs.gather(1, ids[1:, None])[trained[1:]])
    first, *_, last = read_metrics(run)
    assert torch.cat(losses).mean().item() == pytest.approx(last["eval_loss"], rel=tolerance)
    assert last["eval_loss"] != pytest.approx(first["initial_eval_loss"], rel=3 * tolerance)


@pytest.mark.parametrize("recipe", ["full_sft", "lora_sft"])
@pytest.mark.parametrize("model_type", FAMILIES)
@pytest.mark.slow_after(2)
def test_one_rank_and_two_export_the_model_that_they_report(train, tmp_path, model_type, recipe):
    base = write_family(tmp_path / "base", model_type)
    run = train("one", recipe=recipe)
    assert_scores_as_reported(load(run / "model"), run)
    assert read_weights(run).keys() == load_file(base / "model.safetensors").keys()
    if recipe == "lora_sft":
        assert_scores_as_reported(PeftModel.from_pretrained(load(base), run / "adapter"), run)
    assert_same_run(train("two", *STRAINED, recipe=recipe, ranks=2), run, tolerance=3e-4)


@pytest.mark.parametrize(
    ("model_type", "recipe", "settings", "ranks", "tolerance"),
    [
        ("gpt_oss", "lora_sft", ["lora.quantize=nf4"], 2, 1e-5),
        ("deepseek_v3", "lora_sft", ["lora.quantize=nf4", "train.precision=bf16"], 1, 5e-3),
        ("gemma4", "full_sft", ["train.precision=bf16"], 2, 1e-2),
        ("nemotron_h", "full_sft", ["train.bf16_weights=true", "optimizer.state=8bit"], 2, 1e-5),
        ("gemma3", "full_sft", ["train.float8=true"], 1, 1e-5),
    ],
)
@pytest.mark.slow_after(1)
def test_low_precision_resumes_and_exports_what_it_reports(
    train, tmp_path, model_type, recipe, settings, ranks, tolerance
):
    write_family(tmp_path / "base", model_type, torch.bfloat16)
    train("run", *settings, "train.steps=1", recipe=recipe)
    run = train("run", *settings, "train.steps=3", recipe=recipe, ranks=ranks)
    assert_scores_as_reported(load(run / "model"), run, tolerance)


def test_what_text_does_not_reach_is_exported_unchanged_even_once_the_base_is_gone(train, tmp_path):
    base = write_family(tmp_path / "base", "mistral3")
    tensors = load_file(base / "model.safetensors") | {"mtp.fc.weight": torch.randn(4, 4).half()}
    save_file(tensors, base / "model.safetensors")
    (base / "processor_config.json").write_text('{"patch_size": 4}')
    checkpoint = max((train("run") / "checkpoints").glob("step*"))
    shutil.rmtree(base)
    succeed(checkpoint, tmp_path / "out", script=ROOT / "tools/export.py")
    exported = load_file(tmp_path / "out/model.safetensors")
    assert exported.keys() == tensors.keys() and any("vision_tower" in name for name in exported)
    for name, tensor in exported.items():
        assert tensor.dtype == tensors[name].dtype
        assert tensor.equal(tensors[name]) != name.startswith(("language_model.", "lm_head."))
    assert (tmp_path / "out/processor_config.json").read_text() == '{"patch_size": 4}'


@pytest.mark.parametrize("recipe", ["full_sft", "lora_sft"])
def test_a_multimodal_model_with_scaled_embeddings_learns_new_tokens(train, tmp_path, recipe):
    base = write_family(tmp_path / "base", "gemma3")
    tokenizer = json.loads((base / "tokenizer.json").read_text().replace("<|im_", "<|other_"))
    tokenizer["model"]["vocab"] |= {f"<{n}>": n for n in range(len(tokenizer["model"]["vocab"]), 384)}
    (base / "tokenizer.json").write_text(json.dumps(tokenizer))
    (base / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    run = train("run", "tokenizer.chat_template=chatml", recipe=recipe)
    model = load(run / "model")
    assert model.config.text_config.vocab_size == 386
    assert_scores_as_reported(model, run)
    if recipe == "lora_sft":
        (model := load(base)).resize_token_embeddings(386, mean_resizing=False)
        assert_scores_as_reported(PeftModel.from_pretrained(model, run / "adapter"), run)


def test_verify_and_generate_take_a_multimodal_mixture_of_experts_and_run_none_of_its_code(tmp_path):
    base, chats = (
        write_family(tmp_path / "base", "qwen3_vl_moe"),
        tiny.write_chats(tmp_path / "chats.jsonl", 4),
    )
    (base / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((base / "config.json").read_text())
    config["auto_map"] = dict.fromkeys(["AutoConfig", "AutoModelForImageTextToText"], "own.Model")
    for section in (config, config["text_config"]):
        section |= dict.fromkeys(["attn_implementation", "_attn_implementation"], "nobody/kernel")
    (base / "config.json").write_text(json.dumps(config))
    offline = (
        "os.environ['HF_HUB_OFFLINE'] = '1'; import huggingface_hub.constants as c; c.HF_HUB_OFFLINE = True"
    )
    settings = f"model.path={base}", f"data.train={chats}", "batch.size=4", "train.precision=fp32"
    assert "PASSED" in succeed(*settings, script=ROOT / "tools/verify.py", before=offline)
    succeed(base, "--prompt=cat", "--max-tokens=3", script=ROOT / "tools/generate.py", before=offline)
    assert not (tmp_path / "ran").exists()


def test_the_balancing_loss_is_the_same_on_any_packs_and_ranks_and_only_pretraining_has_it(train, tmp_path):
    write_family(tmp_path / "base", "qwen3_moe", router_aux_loss_coef=1.0)
    settings = ["model.init=random", "train.steps=3", "train.eval_every=1"]
    unbroken = train("unbroken", *settings, recipe="pretrain")
    train("resumed", *settings, "train.steps=2", *STRAINED, recipe="pretrain", ranks=2)
    assert_same_run(train("resumed", *settings, "batch.pack_tokens=100", recipe="pretrain"), unbroken)
    losses = [line["balance_loss"] for line in read_metrics(unbroken)]
    assert losses[0] == pytest.approx(1) and losses[1] > 1.01
    assert "balance_loss" not in read_metrics(train("tuned"))[0]
