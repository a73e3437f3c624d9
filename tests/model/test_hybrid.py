import json
import math
import shutil
import sys
from functools import partial

import pytest
import torch
from hybrids import HYBRID, write_hybrid
from hypothesis import given, settings
from hypothesis import strategies as st
from model.helpers import (
    architecture_of,
    assert_same,
    count_flops,
    gradients,
    one_at_a_time,
    random_model,
    update,
)
from model.test_weights import save_model
from safetensors.torch import load_file, save_file
from tiny import batch_of, random_samples, sample
from transformers import AutoModelForCausalLM

from packtune.config.batch import BatchConfig
from packtune.kernels.recurrent import CHUNK, scan
from packtune.model import PackedModel, load_model
from packtune.model.cost import scheduling_cost, step_flops
from packtune.model.packed import compile_layers
from packtune.packing.pack import filler, pack, pad
from packtune.packing.step import pack_step

# name: (arguments for transformers, edits to the config.json that it writes; None removes a key)
MODELS = {
    "as transformers writes it": ({}, {}),
    "as NVIDIA writes it": (
        {"hybrid_override_pattern": "M-*M", "residual_in_fp32": True},
        {"layers_block_type": None, "hybrid_override_pattern": "M-*M", "time_step_limit": [0.0, math.inf]},
    ),
    "older names": (
        {"hybrid_override_pattern": "M-*", "conv_kernel": 2, "use_conv_bias": False, "n_groups": 4},
        {"layers_block_type": ["mamba", "mlp", "attention"], "time_step_limit": None}
        | {"conv_kernel": None, "use_conv_bias": None, "n_groups": None}
        | {"mamba_d_conv": 2, "mamba_conv_bias": False, "mamba_n_groups": 4},
    ),
    "biases, one group, limits, sharded": (
        {"use_bias": True, "mlp_bias": True, "n_groups": 1, "time_step_limit": [0.01, 0.05]}
        | {"layer_norm_epsilon": 1e-2, "max_shard_size": "30KB"},
        {},
    ),
    "experts": (
        {"hybrid_override_pattern": "ME*E", "n_routed_experts": 4, "moe_intermediate_size": 16}
        | {"moe_shared_expert_intermediate_size": 24, "moe_latent_size": 16},
        {},
    ),
    "no Mamba": ({"hybrid_override_pattern": "*-*"}, {}),
}
LENGTHS = st.lists(st.integers(1, 5) | st.integers(1, 3 * CHUNK), min_size=1, max_size=6)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(write_hybrid(tmp_path_factory.mktemp("hybrid")))


@pytest.fixture(scope="module")
def model(folder):
    return load_model(folder)


@pytest.mark.parametrize("name", MODELS)
def test_logits_loss_and_gradients_match_transformers_on_one_document_at_a_time(tmp_path, name):
    arguments, edits = MODELS[name]
    file = write_hybrid(tmp_path, **arguments) / "config.json"
    config = {**json.loads(file.read_text()), **edits}
    file.write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
    samples = [*random_samples([37, 2, 1, 3, 21, 200, 11]), sample([5, 0, 7, 0, 9])]

    oracle = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    logits, _, expected = one_at_a_time(oracle, samples)
    model = load_model(str(tmp_path))
    assert_same(model.logits(pack(samples)), logits)
    for packed in (pack(samples), pad(samples)):
        assert_same(update(model, [packed]), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@settings(max_examples=10)
@given(before=LENGTHS, length=st.integers(1, 3 * CHUNK), after=LENGTHS)
def test_documents_change_no_bit_of_each_other_and_pass_no_gradient(folder, dtype, before, length, after):
    model, own = load_model(folder, dtype), slice(sum(before), sum(before) + length)
    embedded, logits = [], []
    model.network.get_input_embeddings().register_forward_hook(lambda _, __, output: embedded.append(output))
    for seed in (1, 2):
        samples = [*random_samples(before, seed), *random_samples([length]), *random_samples(after, seed)]
        logits.append(model.logits(pack(samples))[own])
    assert logits[0].equal(logits[1])
    (gradient,) = torch.autograd.grad(logits[0].sum(), embedded[0])
    assert gradient.count_nonzero() == gradient[0, own].count_nonzero() > 0


def test_a_hybrid_shares_prefixes_and_can_be_split(model):
    samples, cost = [sample([1] * 40 + [2]), sample([1] * 40 + [3])], scheduling_cost(model.architecture)
    assert pack_step(batch_of(samples), BatchConfig(pack_tokens=512), cost).computed_tokens == 42
    assert cost.heads == HYBRID["num_attention_heads"]


def test_filler_gives_zeros_and_recomputing_changes_nothing(model, monkeypatch):
    total, found = update(model, [filler()])
    assert total == 0 and all(gradient.count_nonzero() == 0 for gradient in found.values())
    packs = [pack(random_samples([90, 12]))]
    expected = update(model, packs)
    monkeypatch.setattr(model, "checkpoint_layers", len(model.decoder_layers))
    assert_same(update(model, packs), expected)


def test_bf16_stays_as_near_to_fp32_as_it_does_in_transformers(folder, tmp_path):
    # Weights that bf16 holds exactly, since packtune and transformers round others in different ways.
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(tmp_path)
    folder, model = str(tmp_path), load_model(str(tmp_path))
    ids = random_samples([400])[0].input_ids
    packs, row = [pack([sample(ids)])], torch.tensor(ids).long()[None]
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    oracle(row, labels=row, use_cache=False, num_items_in_batch=1).loss.backward()
    theirs = gradients(oracle)
    exact, ours = (update(each, packs)[1] for each in (model, load_model(folder, torch.bfloat16)))

    def mean_error(found):
        return sum((found[name] - exact[name]).norm() / exact[name].norm() for name in exact) / len(exact)

    assert mean_error(ours) < 1.2 * mean_error(theirs) < 0.1


def run_on_meta(architecture, dtype, lengths):
    """The first layer's input and output."""
    model = PackedModel(architecture, dtype)
    x = torch.empty(1, sum(lengths), architecture.hidden_size, device="meta", dtype=dtype, requires_grad=True)
    with model._computing(pack(random_samples(lengths)).to("meta"), None):
        return x, model.decoder_layers[0](x)


def test_a_mamba_layer_never_reads_a_tensors_values_on_the_host(model):
    x, output = run_on_meta(model.architecture, torch.float32, [70, 30])
    output.sum().backward()
    assert x.grad.shape == x.shape


def test_memory_is_linear_whatever_the_documents_and_near_its_estimate():
    shape = {"hidden_size": 128, "mamba_head_dim": 64, "ssm_state_size": 64, "hybrid_override_pattern": "M"}
    hybrid = architecture_of({**HYBRID, **shape})

    def kept_bytes(lengths):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.untyped_storage()), id):
            run_on_meta(hybrid, torch.bfloat16, lengths)
        return sum(storage.nbytes() for storage in set(kept))

    assert kept_bytes([2] * 2048) == kept_bytes([4096]) >= kept_bytes([16384]) / 4
    assert kept_bytes([4096]) == pytest.approx(4096 * hybrid.layers[0].eager_bytes, rel=0.2)


@pytest.mark.parametrize("pattern", ["M*-", "-M*", "*-M"])
def test_flops_are_the_products_really_made(pattern, monkeypatch):
    monkeypatch.setattr(
        "packtune.kernels.linear.ONEDNN_TYPES", []
    )  # The counter knows only torch's products.
    monkeypatch.setattr(
        "packtune.model.attention.varlen_attention", lambda q, k, v, *_: q + k.sum() + v.sum()
    )
    hybrid = architecture_of({**HYBRID, "hybrid_override_pattern": pattern})
    model, lengths = random_model(hybrid), [2 * CHUNK]
    step = pack_step(batch_of(random_samples(lengths)), BatchConfig(pack_tokens=512), scheduling_cost(hybrid))
    monkeypatch.setattr(sys.modules[scan.__module__], "checkpoint", lambda run, *inputs, **_: run(*inputs))
    with count_flops() as counter:
        model(step.packs[0]).backward()
    attention = 12 * sum(n * n / 2 for n in lengths) * HYBRID["num_attention_heads"] * HYBRID["head_dim"]
    convolutions = sum(n for op, n in counter.get_flop_counts()["Global"].items() if "convolution" in str(op))
    # The first chunk reads no state, and the last writes none.
    skipped = 12 * CHUNK * HYBRID["mamba_num_heads"] * HYBRID["mamba_head_dim"] * HYBRID["ssm_state_size"]
    assert step_flops(hybrid, step) == counter.get_total_flops() + attention + skipped - convolutions
    assert hybrid.parameters == sum(weight.numel() for weight in model.parameters())


@pytest.mark.parametrize("prefix", ["backbone.", "model."])
def test_either_prefix_is_read_and_written_back(tmp_path, folder, prefix):
    base = shutil.copytree(folder, tmp_path / "base")
    tensors = {name: value.bfloat16() for name, value in load_file(base / "model.safetensors").items()}
    assert {"backbone.embeddings.weight", "backbone.layers.0.mixer.A_log"} < tensors.keys()
    tensors = {name.replace("backbone.", prefix): value for name, value in tensors.items()}
    save_file(tensors, base / "model.safetensors")
    model = load_model(str(base))
    save_model(model, str(base), tmp_path / "out")
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), tensors, atol=0, rtol=0)


@pytest.mark.slow
def test_compiled_layers_give_the_same_update_and_no_pack_compiles_them_again(folder, model, monkeypatch):
    # This backend traces as the default one does, and spares the C++ compiler.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    torch.compiler.reset()
    compiled = load_model(folder)
    compile_layers(compiled)
    update(compiled, [pack(random_samples([20, 30]))])
    with torch.compiler.set_stance("fail_on_recompile"):
        for lengths in ([32], [5, 9, 300], [4] * 64, [128, 64]):
            packs = [pack(random_samples(lengths)), pack([sample([1, 2])]), filler()]
            assert_same(update(compiled, packs), update(model, packs))
    torch.compiler.reset()
