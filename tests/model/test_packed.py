import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from model.helpers import assert_same, gradients, one_at_a_time, update
from tiny import batch_of, prefix_trees, random_samples, sample, write_model
from transformers import AutoModelForCausalLM

from packtune.config.batch import BatchConfig
from packtune.config.training import OptimizerConfig
from packtune.kernels import cross_entropy as loss
from packtune.model.packed import compile_layers
from packtune.model.weights import load_model
from packtune.packing.pack import filler, pack, pad
from packtune.packing.step import pack_step
from packtune.training import build_optimizer

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
WINDOWED = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
# name: (arguments for transformers, edits to the config.json that it writes; None removes a key)
MODELS = {
    "llama 1": (
        {"num_key_value_heads": 4},
        {"num_key_value_heads": None, "rope_parameters": None, "head_dim": None},
    ),
    "llama, tied, with a pad token": ({"tie_word_embeddings": True, "pad_token_id": 2}, {}),
    "llama, biases, own head size, sharded": (
        {"attention_bias": True, "mlp_bias": True, "head_dim": 12, "max_shard_size": "30KB"},
        {},
    ),
    "llama 3": ({"head_dim": 32, "rope_parameters": {**LLAMA3, "rope_theta": 500.0}}, {}),
    "llama 3, older spelling": (
        {"head_dim": 32},
        {"rope_parameters": None, "rope_theta": 500.0, "rope_scaling": LLAMA3},
    ),
    "mistral": ({"model_type": "mistral", "sliding_window": None, "head_dim": 16}, {}),
    "mistral, window": ({"model_type": "mistral", "sliding_window": 7}, {}),
    "qwen2": ({"model_type": "qwen2", "tie_word_embeddings": True}, {"sliding_window": 4}),
    "qwen2, some windows": ({"model_type": "qwen2", **WINDOWED}, {"layer_types": None}),
    "qwen2, yarn, older spelling": (
        {"model_type": "qwen2", "head_dim": 32},
        {"rope_parameters": None, "rope_theta": 1e3, "rope_scaling": {"type": "yarn", "factor": 4.0}},
    ),
    "qwen3": ({"model_type": "qwen3", "head_dim": 16, "attention_bias": True}, {}),
    "qwen3, layer types": (
        {"model_type": "qwen3", **WINDOWED, "layer_types": ["sliding_attention", "full_attention"]},
        {},
    ),
    "qwen3, yarn": ({"model_type": "qwen3", "rope_parameters": YARN}, {}),
    "qwen3, tuned yarn": (
        {
            "model_type": "qwen3",
            "rope_parameters": {
                **YARN,
                "attention_factor": 1.3,
                "beta_fast": 8,
                "beta_slow": 2,
                "truncate": False,
            },
        },
        {},
    ),
}


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    """A model with one layer of each kind."""
    return load_model(str(write_model(tmp_path_factory.mktemp("qwen3"), "qwen3", head_dim=8, **WINDOWED)))


@pytest.mark.parametrize("name", MODELS)
def test_logits_loss_and_gradients_match_transformers_on_one_document_at_a_time(tmp_path, name):
    arguments, edits = MODELS[name]
    file = write_model(tmp_path, **arguments) / "config.json"
    config = {**json.loads(file.read_text()), **edits}
    file.write_text(
        json.dumps({key: value for key, value in config.items() if edits.get(key, 0) is not None})
    )
    samples = [*random_samples([37, 2, 90, 11]), sample([5, 2, 7, 2, 9]), sample([5, 2, 7, 8])]

    oracle = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    logits, log_probs, expected = one_at_a_time(oracle, samples)
    model = load_model(str(tmp_path))
    assert_same(model.logits(pack(samples)), logits)
    for packed in (pack(samples), pack(samples, share_prefixes=True), pad(samples)):
        assert_same(model.log_probs(packed), log_probs)
        assert_same(update(model, [packed]), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("device", ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def test_changing_one_document_changes_no_other(tiny_model, device, dtype):
    model = load_model(str(tiny_model), dtype, device)
    a, b, c, d = random_samples([20, 25, 20, 41])

    def logits(*samples):
        return model.logits(pack(samples).to(device))

    assert logits(a, b, a)[20:45].equal(logits(c, b, c)[20:45])
    tolerance = 1e-5 if dtype == torch.float32 else 0.05
    torch.testing.assert_close(logits(d, b)[41:], logits(b), atol=tolerance, rtol=0)


@given(samples=prefix_trees(), capacity=st.integers(4, 80), ranks=st.integers(1, 3))
def test_sharing_prefixes_changes_neither_loss_nor_gradients(windowed, samples, capacity, ranks):
    steps = [
        pack_step(batch_of(samples), BatchConfig(pack_tokens=capacity), rank=r, ranks=ranks)
        for r in range(ranks)
    ]
    shared = update(windowed, [packed for step in steps for packed in step.packs])
    assert_same(shared, update(windowed, [pack([one]) for one in samples]))


def test_the_loss_is_the_same_in_chunks_without_gradients_and_from_log_probs(windowed, monkeypatch):
    packed = pack([*random_samples([30, 30]), *random_samples([30])], share_prefixes=True)
    expected = update(windowed, [packed])
    monkeypatch.setattr(loss, "CHUNK_LOGITS", 7 * windowed.architecture.vocab_size)
    monkeypatch.setattr(loss, "VOCABULARY_BLOCK", 80)
    assert_same(update(windowed, [packed]), expected)
    with torch.no_grad():
        assert_same(windowed(packed), expected[0])
    (-windowed.log_probs(packed).sum()).backward()
    assert_same(gradients(windowed), expected[1])


def test_the_head_and_the_last_mlp_see_only_trained_rows(windowed):
    packed = pack([sample(range(3, 53), np.arange(50) >= 47)])
    with torch.profiler.profile(record_shapes=True) as profile:
        windowed(packed)
    products = [event.input_shapes[:2] for event in profile.events() if event.name == "aten::mm"]
    assert [rows for (rows, _), _ in products[:15]] == [50] * (7 + 4) + [3] * (3 + 1)


def test_filler_gives_every_parameter_a_gradient_of_zero(windowed):
    total, found = update(windowed, [filler()])
    assert total == 0 and found.keys() == dict(windowed.named_parameters()).keys()
    assert all(gradient.count_nonzero() == 0 for gradient in found.values())


def test_recomputing_layers_changes_nothing(windowed, monkeypatch):
    packs = [pack(random_samples([30, 12]))]
    expected = update(windowed, packs)
    monkeypatch.setattr(windowed, "checkpoint_layers", 2)
    assert_same(update(windowed, packs), expected)


def test_bf16_stays_near_fp32_and_gives_fp32_gradients(tiny_model):
    packs = [pack(random_samples([60, 33, 80]))]
    expected_loss, expected = update(load_model(str(tiny_model)), packs)
    model = load_model(str(tiny_model), torch.bfloat16)
    build_optimizer(model, OptimizerConfig())
    found_loss, found = update(model, packs)
    assert found_loss.item() == pytest.approx(expected_loss.item(), rel=1e-3)
    for name, gradient in found.items():
        assert gradient.dtype == torch.float32
        assert (gradient - expected[name]).norm() < 0.03 * expected[name].norm()


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.slow
def test_compiled_layers_give_the_same_update_and_no_pack_compiles_them_again(tiny_model):
    eager, compiled = load_model(str(tiny_model)), load_model(str(tiny_model))
    compile_layers(compiled)
    update(compiled, [pack(random_samples([20, 30]))])
    with torch.compiler.set_stance("fail_on_recompile"):
        for lengths in ([32], [5, 9, 300], [4] * 12, [384], [48, 48]):
            packs = [pack(random_samples(lengths) * 2, share_prefixes=True), pack([sample([1, 2])]), filler()]
            assert_same(update(compiled, packs), update(eager, packs))
        trained = compiled.log_probs(packs[0])
        with torch.no_grad():  # DPO's reference must round exactly as the first step does.
            assert compiled.log_probs(packs[0]).equal(trained)
