"""Every family with a recurrent layer, against transformers on one sample at a time."""

from functools import cache, partial

import numpy as np
import pytest
import torch
from families import small_model
from hypothesis import given, settings
from model.helpers import one_at_a_time, update
from tiny import prefix_trees, random_samples, sample

from packtune.kernels.recurrent import layout
from packtune.model.attention import CURRENT_PACK
from packtune.model.cost import scheduling_cost
from packtune.model.mixers import MIXERS, mixer_for
from packtune.model.packed import compile_layers
from packtune.model.weights import load_model
from packtune.packing.pack import filler, pack, pad

MODELS = {  # name: the model type, and settings that are not its usual ones
    **{name: (name, {}) for name in ("qwen3_5", "qwen3_5_moe", "qwen3_next", "olmo_hybrid")},
    **{name: (name, {}) for name in ("nemotron_h", "granitemoehybrid", "falcon_h1", "bamba")},
    **{name: (name, {}) for name in ("lfm2", "lfm2_moe", "lfm3")},
    "falcon_h1 with a norm": ("falcon_h1", {"mamba_rms_norm": True, "projectors_bias": True}),
    # These sizes take the numba scan.
    "wide qwen3_5_text": ("qwen3_5_text", {"linear_key_head_dim": 32, "linear_value_head_dim": 64}),
    "wide nemotron_h": ("nemotron_h", {"mamba_head_dim": 32, "ssm_state_size": 32}),
}
ONE_OF_EACH = ["qwen3_5", "falcon_h1", "lfm2"]
TRUNK = np.random.default_rng(0).integers(3, 380, 100).tolist()
# They fork inside a chunk, and twice more inside the convolution's window.
FORKS = [TRUNK, [*TRUNK[:71], 5, 6, 7], [*TRUNK[:71], 5, 8, 9, 9], [*TRUNK[:70], 4, 4], [TRUNK[0], 3, 3]]
SAMPLES = [*map(sample, FORKS), *random_samples([2, 11])]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @cache
    def build(name):
        (model_type, options), folder = MODELS[name], tmp_path_factory.mktemp("mixers")
        oracle = small_model(model_type, **options)
        for key, weight in oracle.state_dict().items():
            if key.endswith("A_log"):  # Slow decays, so that a prefix's state matters to its branches.
                weight.uniform_(-5, 0)
            weight.copy_(weight.bfloat16())  # A bf16 model then has the very same weights.
        oracle.save_pretrained(folder)
        return load_model(str(folder)), oracle, str(folder)

    return build


def named(loss, gradients):
    return {"loss": loss} | gradients


def together(model, packed):
    return named(*update(model, [packed]))


def alone(oracle, samples):
    return named(*one_at_a_time(oracle, samples)[2])


def assert_near(found, expected, tolerance=1e-4):
    largest = max(x.norm() for name, x in expected.items() if name != "loss")
    for name, x in expected.items():
        assert (found[name] - x).norm() <= tolerance * (x.norm() + 1e-3 * largest), name


@pytest.mark.parametrize("name", MODELS)
def test_loss_and_gradients_are_transformers_with_shared_prefixes_and_with_padding(models, name):
    model, oracle, _ = models(name)
    assert scheduling_cost(model.architecture).can_share
    expected = alone(oracle, SAMPLES)
    for packed in (pack(SAMPLES, share_prefixes=True), pad(SAMPLES)):
        assert_near(together(model, packed), expected)


def test_these_models_have_every_mixer(models):
    assert MIXERS.keys() <= {type(module).__name__ for name in MODELS for module in models(name)[1].modules()}


@pytest.mark.parametrize("name", ONE_OF_EACH)
@settings(max_examples=4)
@given(samples=prefix_trees(most_samples=5))
def test_random_trees_give_transformers_gradients(models, name, samples):
    model, oracle, _ = models(name)
    assert_near(together(model, pack(samples, share_prefixes=True)), alone(oracle, samples))


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "wide qwen3_5_text"])
def test_changing_a_sample_or_a_branch_changes_no_bit_of_another(models, name):
    model, logits = models(name)[0], []
    for other in (8, 9):
        sequences = [[other] * 20, [*TRUNK[:30], other, other], TRUNK[:50], [other] * 19]
        logits.append(model.logits(pack(list(map(sample, sequences)), share_prefixes=True)))
    changed = logits[0].ne(logits[1]).any(dim=1).nonzero().flatten().tolist()
    assert changed == [*range(20), 50, 51, *range(72, 91)]


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_bf16_is_as_near_to_fp32_as_in_transformers(models, name):
    (_, oracle, folder), samples = models(name), random_samples([150, 40], seed=1)
    exact, narrow = alone(oracle, samples), load_model(folder, torch.bfloat16)
    theirs = alone(type(oracle).from_pretrained(folder, dtype=torch.bfloat16), samples)
    ours = together(narrow, pack(samples))
    errors = [sum((found[key] - x).norm() / x.norm() for key, x in exact.items()) for found in (ours, theirs)]
    assert errors[0] < 1.3 * errors[1]
    assert all(x.dtype == torch.float32 for key, x in narrow.named_parameters() if key.endswith("A_log"))


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_layer_keeps_about_the_memory_that_it_is_estimated_to(models, name):
    model, kept = models(name)[0], {}
    layer, tokens = model.architecture.layers[0], 1000
    mixer = model.get_submodule(layer.mixers[0])
    weights = {x.data_ptr() for x in mixer.parameters()}

    def keep(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    token = CURRENT_PACK.set(pack(random_samples([tokens // 10] * 10)))
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        output = mixer(torch.zeros(1, tokens, 64, requires_grad=True))
    CURRENT_PACK.reset(token)
    values = sum(size for place, size in kept.items() if place not in weights) / tokens / output.itemsize
    inputs = 64 + mixer.out_proj.in_features  # of the linear layers, which the trace counts
    assert values - inputs == pytest.approx(1.5 * mixer_for(mixer).cost(mixer)[1], rel=0.25)


def test_a_packs_layout_is_worked_out_once_for_all_layers(models, monkeypatch):
    model, calls, rows_before = models("qwen3_5")[0], [], layout.rows_before
    monkeypatch.setattr(layout, "rows_before", lambda *given: calls.append(given[1]) or rows_before(*given))
    monkeypatch.setattr(model, "checkpoint_layers", 4)
    together(model, pack(SAMPLES, share_prefixes=True))
    assert calls == [3, 1]  # the convolution's and the scan's


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2"])  # test_hybrid.py has Mamba-2
@pytest.mark.slow_after(1)
def test_compiled_layers_give_the_same_gradients_and_no_pack_compiles_them_again(models, name, monkeypatch):
    # This backend traces as the default one does, and spares the C++ compiler.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    torch.compiler.reset()
    model, _, folder = models(name)
    compiled = load_model(folder)
    plain = list(compiled.layer_forwards)
    compile_layers(compiled)
    compiled.layer_forwards[1:] = plain[1:]  # The first layer has the mixer, and tracing is slow.
    together(compiled, pack(random_samples([20, 31])))
    with torch.compiler.set_stance("fail_on_recompile"):
        together(compiled, filler())
        for packed in (pack(SAMPLES, True), pack(random_samples([4] * 16)), pack([sample([1, 2, 3])])):
            assert_near(together(compiled, packed), together(model, packed))
    torch.compiler.reset()
