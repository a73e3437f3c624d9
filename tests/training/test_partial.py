"""Training some of a model: frozen weights, adapters on the tables, and quantized matrices."""

import shutil

import families
import pytest
import tiny
import torch
from model.test_family_recipes import load, write_family
from peft import PeftModel
from safetensors.torch import load_file
from training.jobs import EXPORT, LORA, RECIPE, read_metrics, read_weights, refuse, succeed
from training.oracle import score_in_transformers
from transformers import AutoModelForCausalLM

from packtune.kernels.quiet import import_torchao
from packtune.model import load_model, read_architecture
from packtune.model.architecture import freeze
from packtune.model.weights.quantized import through_quantized
from packtune.packing import pack


@pytest.mark.parametrize(("script", "ranks", "precision"), [(RECIPE, 2, "bf16"), (LORA, 1, "fp32")])
def test_frozen_weights_keep_every_bit(settings, tiny_model, tmp_path, script, ranks, precision):
    options = [
        "train.freeze=[lm_head, layers.0, '*.mlp.up*']",
        f"train.precision={precision}",
        "train.steps=2",
    ]
    succeed(*settings, *options, f"output_dir={tmp_path}", script=script, ranks=ranks)
    base = load_file(tiny_model / "model.safetensors")
    for name, weight in read_weights(tmp_path).items():
        frozen = any(part in name for part in ("embed", "layers.0", "up_proj"))
        assert weight.equal(base[name]) == (frozen or (script == LORA and "norm" in name)), name


@pytest.mark.parametrize(
    ("pattern", "layers"),
    [("layers.[0-15]", range(16)), ("layers.[9-11].mlp", [9, 10, 11]), ("layers.1[05]", [10, 15])],
)
def test_a_range_in_a_freeze_pattern_is_of_numbers(tmp_path, pattern, layers):
    architecture = read_architecture(str(tiny.write_model(tmp_path, num_hidden_layers=17)))
    assert {int(name.split(".")[2]) for name in freeze(architecture, [pattern]).frozen} == set(layers)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["train.freeze=[layer.0]"], "'layer.0' matches no weight"),
        (["train.freeze=['*']"], "nothing to train"),
        (["train.freeze=[embed_tokens]", "tokenizer.special_tokens=[<plan>]"], "yet to learn <plan>"),
        (["lora.target_modules=[lm_head]", "tokenizer.special_tokens=[<plan>]"], "yet to learn <plan>"),
        (["train.qat=int4"], "down_proj.weight is not"),
    ],
)
def test_what_cannot_be_trained_so_is_refused(settings, tmp_path, options, cause):
    assert cause in refuse(*settings, *options, f"output_dir={tmp_path}", script=LORA)


@pytest.mark.parametrize(("family", "tied", "ranks"), [("gemma2", True, 2), ("llama", False, 1)])
def test_adapters_on_the_tables_are_pefts_merged_or_not(settings, chats, tmp_path, family, tied, ranks):
    base, run = write_family(tmp_path / "base", family, tie_word_embeddings=tied), tmp_path / "run"
    options = ["lora.target_modules=[all-linear, embed_tokens, lm_head]", "lora.rslora=true", "train.steps=3"]
    places = [f"model.path={base}", f"data.eval={shutil.copy(chats, tmp_path)}", f"output_dir={run}"]
    succeed(*settings, *options, *places, script=LORA, ranks=ranks)
    expected, adapted = (
        read_metrics(run)[-1]["eval_loss"],
        PeftModel.from_pretrained(load(base), run / "adapter"),
    )
    assert score_in_transformers(base, chats, adapted).loss == pytest.approx(expected, rel=1e-5)
    assert score_in_transformers(base, chats, load(run / "model")).loss == pytest.approx(expected, rel=1e-5)
    before = load_file(base / "model.safetensors")
    assert not any(x.equal(before[name]) for name, x in read_weights(run).items() if x.ndim == 2)


def test_the_gradient_through_quantized_weights_is_that_of_torchaos_qat(tmp_path):
    folder, torchao = tiny.write_model(tmp_path, intermediate_size=64), import_torchao().quantization
    from torchao.quantization.qat import QATConfig

    ours, theirs = load_model(str(folder)), AutoModelForCausalLM.from_pretrained(folder)
    torchao.quantize_(theirs.model, QATConfig(torchao.IntxWeightOnlyConfig(torch.int4, torchao.PerGroup(32))))
    for matrix in ours.architecture.matrices:
        module = ours.get_submodule(matrix.module)
        module.matmul = through_quantized(module.matmul, "int4", torch.float32)
    (ids,) = batch = torch.randint(300, (1, 40), generator=torch.Generator().manual_seed(0))
    losses = ours(pack([tiny.sample(ids.tolist())])) / 39, theirs(batch, labels=batch).loss
    sum(losses).backward()
    torch.testing.assert_close(*losses)
    for name, weight in ours.named_parameters():
        # torchao's clamp gives no gradient to the largest value of some groups.
        expected = theirs.get_parameter(name).grad
        torch.testing.assert_close(weight.grad * (expected != 0), expected, atol=1e-5, rtol=1e-3)
        assert (expected != 0).float().mean() > 0.9 or "embed" in name


@pytest.mark.parametrize(
    ("family", "kind", "script", "ranks"), [("llama", "int4", RECIPE, 2), ("gemma3", "int8", LORA, 1)]
)
def test_a_quantized_export_scores_what_the_run_reported(
    settings, chats, tmp_path, monkeypatch, family, kind, script, ranks
):
    monkeypatch.setitem(families.SETTINGS, "intermediate_size", 64)
    base, run = write_family(tmp_path / "base", family), tmp_path / "run"
    places = [f"model.path={base}", f"data.eval={shutil.copy(chats, tmp_path)}", f"output_dir={run}"]
    shards = "from packtune.model.weights import save; save.SHARD_BYTES = 40_000"
    succeed(
        *settings, f"train.qat={kind}", "train.steps=3", *places, script=script, ranks=ranks, before=shards
    )
    first, *_, last = read_metrics(run)
    assert first["initial_eval_loss"] != pytest.approx(
        score_in_transformers(base, chats, load(base)).loss, 1e-6
    )
    assert last["eval_loss"] < first["initial_eval_loss"]
    succeed(run, tmp_path / "floats", "--dtype=fp32", script=EXPORT)
    quantized, floats, again = load(run / "model"), load(tmp_path / "floats"), load_model(str(run / "model"))
    for model in (quantized, floats):
        assert score_in_transformers(base, chats, model).loss == pytest.approx(last["eval_loss"], rel=1e-5)
    for name in (matrix.name for matrix in again.architecture.matrices):
        assert (weight := quantized.get_parameter(name)).target_dtype == getattr(torch, kind)
        assert weight.dequantize().equal(again.get_parameter(name))
