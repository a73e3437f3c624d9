"""What takes the place of a model's modules on a GPU computes the same. Torch stands in for Triton here."""

from collections import Counter

import pytest
import torch
from families import small_model
from model.helpers import gradients, lora_model, one_at_a_time, update
from tiny import random_samples, write_chats
from torch.nn import functional
from training.jobs import LORA, assert_same_run, read_metrics, succeed

from packtune.kernels.check import SWITCHES
from packtune.kernels.cross_entropy import softmax_and_logsumexp
from packtune.kernels.gpu import fused
from packtune.model import load_model
from packtune.model.fused import fuse_layers
from packtune.model.packed import compile_layers
from packtune.packing import pack

SAMPLES = random_samples([13, 5])


@pytest.fixture
def calls(monkeypatch):
    """Counts each kernel's calls."""
    counts = Counter()

    def counted(name, function):
        return lambda *args: counts.update([name]) or function(*args)

    monkeypatch.setattr(fused, "wanted", lambda _: SWITCHES.fused)
    monkeypatch.setattr(fused, "_passes_check", lambda _: True)
    monkeypatch.setattr(fused, "softmax_and_logsumexp", softmax_and_logsumexp)
    monkeypatch.setattr(fused, "decode_nf4", fused.plain_nf4)
    monkeypatch.setattr(fused, "gate", counted("gate", fused.plain_gate))
    monkeypatch.setattr(fused, "rotate", counted("rotate", fused.plain_rotate))
    monkeypatch.setattr(fused, "low_rank", counted("low rank", fused.low_rank))
    monkeypatch.setattr(functional, "rms_norm", counted("norm", functional.rms_norm))
    return counts


def check_fused(oracle, folder, calls):
    """Gives the calls of one forward pass, once the update has matched transformers'."""
    oracle.save_pretrained(folder)
    fuse_layers(model := load_model(str(folder)))
    calls.clear()
    found, counts = update(model, [pack(SAMPLES)]), dict(calls)
    torch.testing.assert_close(found, one_at_a_time(oracle, SAMPLES)[2], atol=1e-3, rtol=1e-4)
    assert calls == counts  # transformers' own model is left alone.
    return [counts.get(name, 0) for name in ("norm", "gate", "rotate")]


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        ("llama", [9, 4, 8]),
        ("qwen3_moe", [17, 4, 8]),
        ("gemma3_text", [25, 4, 8]),  # 1 + weight, and GELU
        ("gemma4_text", [46, 8, 6]),  # norms without a weight, and q and k rotated apart
        ("qwen3_5_text", [14, 7, 2]),  # gated norms, and part of a head rotated
        ("glm4", [17, 4, 0]),  # It rotates neighbours.
        ("gpt_oss", [9, 0, 0]),  # It clamps its gate.
        ("starcoder2", [0, 0, 8]),  # LayerNorm, and an MLP with no gate
    ],
)
def test_what_can_be_fused_is_and_the_update_is_transformers(model_type, expected, tmp_path, calls):
    assert check_fused(small_model(model_type), tmp_path, calls) == expected


def own_norm(self, x):
    return self.weight * x * (x.square().mean(-1, keepdim=True) + self.variance_epsilon).rsqrt()


def eps_outside(self, x):
    return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


def detached(self, x):
    return self.weight * x * (x.detach().square().mean(-1, keepdim=True) + self.variance_epsilon).rsqrt()


@pytest.mark.parametrize(
    ("name", "forward", "expected"),
    [
        ("RMSNorm", own_norm, [9, 4, 8]),
        ("RMSNorm", eps_outside, [0, 4, 8]),
        ("RMSNorm", detached, [0, 4, 8]),
        ("RMSNorm", lambda self, x: own_norm(self, x.clamp(-50, 50)), [0, 4, 8]),
        ("MLP", lambda self, x: self.down_proj(self.act_fn(self.gate_proj(x)) + self.up_proj(x)), [9, 0, 8]),
    ],
)
def test_a_module_that_only_has_the_name_is_left_alone(name, forward, expected, tmp_path, calls, monkeypatch):
    monkeypatch.setattr(f"transformers.models.llama.modeling_llama.Llama{name}.forward", forward)
    assert check_fused(small_model("llama"), tmp_path, calls) == expected


def test_without_triton_only_norms_are_fused_and_a_setting_stops_those(tmp_path, calls, monkeypatch):
    monkeypatch.setattr(fused, "_passes_check", lambda _: False)
    assert check_fused(small_model("qwen3_5_text"), tmp_path / "norms", calls) == [11, 0, 0]
    monkeypatch.setattr(SWITCHES, "fused", False)
    assert check_fused(small_model("llama"), tmp_path / "none", calls) == [0, 0, 0]


@pytest.mark.parametrize(("settings", "count"), [({}, 14), ({"quantize": "nf4"}, 14), ({"dropout": 0.1}, 0)])
def test_fused_adapters_sum_the_same_gradients_over_microbatches(tiny_model, calls, settings, count):
    def two_microbatches():
        torch.manual_seed(0)
        for each in SAMPLES:
            model(pack([each])).backward()
        return gradients(model)

    model = lora_model(tiny_model, alpha=24, **settings)
    expected = two_microbatches()
    fuse_layers(model)
    model(pack(SAMPLES))
    assert calls["low rank"] == count
    model.checkpoint_layers = 1
    torch.testing.assert_close(two_microbatches(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("reduce_once", [True, False])
def test_fused_adapters_give_the_same_run_on_sharded_weights(tiny_model, tmp_path, reduce_once):
    before = "from packtune.kernels.gpu import fused; fused.wanted, fused.usable = bool, lambda _: 0"
    settings = [f"model.path={tiny_model}", f"data.train={write_chats(tmp_path / 'chats.jsonl', 24)}"]
    settings += ["batch.size=12", "batch.pack_tokens=200", "train.precision=fp32", "train.compile=false"]
    succeed(*settings, f"output_dir={tmp_path / 'plain'}", script=LORA)
    settings += [f"output_dir={tmp_path / 'fused'}", f"parallel.reduce_once={reduce_once}"]
    succeed(*settings, script=LORA, before=before, ranks=2)
    assert all(line["microbatches"] > 1 for line in read_metrics(tmp_path / "fused"))
    assert_same_run(tmp_path / "fused", tmp_path / "plain")


def test_compiled_layers_are_left_to_the_compiler(tiny_model, calls):
    compile_layers(model := load_model(str(tiny_model)))
    fuse_layers(model)
    calls.clear()
    with torch.compiler.set_stance("force_eager"):
        model(pack(SAMPLES))
    assert calls == {"norm": 1}  # the one after the layers


def test_kernels_that_fail_their_check_say_why(monkeypatch, caplog):
    def launch(*_, **__):
        raise RuntimeError("ptxas is missing")

    monkeypatch.setattr(fused, "launch", launch)
    for has_compiler, cause in ((False, "they need Triton, gcc"), (True, "RuntimeError: ptxas is missing")):
        monkeypatch.setattr(fused, "has_compiler", lambda _, has=has_compiler: has)
        assert not fused._passes_check.__wrapped__(torch.device("cpu"))
        assert f"Going on without fused kernels: {cause}" in caplog.text
