"""The estimate of memory against what a step really takes, and what is done with it."""

import re
from dataclasses import replace
from itertools import accumulate

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from training.jobs import assert_same_run, read_metrics, refuse, succeed

from packtune.errors import UserError
from packtune.model.config import LoraConfig
from packtune.model.decoder import compile_layers
from packtune.model.lora import LoraDecoder
from packtune.model.spec import DecoderSpec, MambaSpec
from packtune.model.weights import empty_decoder
from packtune.packing.pack import pack
from packtune.training.config import OptimizerConfig, TrainConfig
from packtune.training.footprint import Footprint
from packtune.training.memory import fit_passes, require_memory
from packtune.training.optimizer import build_optimizer
from packtune.training.precision import lower_precision

SMALL = DecoderSpec(4096, 128, 384, 4, 2, 32, (None,) * 6, 4096, tied_embeddings=True)
MAMBA = MambaSpec(8, 32, 32, 2, 4, True, False, (0.0, None), (1e-3, 0.1, 1e-4), True)
HALF_B = DecoderSpec(151936, 896, 4864, 14, 2, 64, (None,) * 24, 32768, tied_embeddings=True)
EIGHT_B = DecoderSpec(128256, 4096, 14336, 32, 8, 128, (None,) * 32, 131072)
H100 = 85 * 10**9
ON_CPU = Footprint(SMALL, torch.bfloat16, on_gpu=False, flash=False, compiled=False)


def on_gpu(spec, **options):
    return Footprint(spec, torch.bfloat16, on_gpu=True, flash=True, compiled=True, **options)


def measured_peak(footprint, lengths, checkpoint_layers):
    """The most bytes that torch's allocator has out, over a model's making and two steps of two passes."""
    spec, dtype, packed = footprint.spec, footprint.dtype, pack(tiny.random_samples(lengths))
    with torch.profiler.profile(profile_memory=True) as profile:
        model = LoraDecoder(spec, dtype, footprint.lora) if footprint.lora else empty_decoder(spec, dtype)
        lower_precision(model, TrainConfig(bf16_weights=footprint.bf16_weights), [], None)
        model.checkpoint_layers = checkpoint_layers
        if footprint.compiled:
            compile_layers(model)
        for weight in model.to_empty(device="cpu").parameters():
            torch.nn.init.normal_(weight, std=0.02)
        optimizer = build_optimizer(
            model, OptimizerConfig(state="8bit" if footprint.eight_bit else "full"), False
        )
        model(packed).backward()
        optimizer.step()
        model(packed).backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


@pytest.mark.parametrize(
    ("changes", "checkpoint_layers"),
    [
        ({}, 0),
        ({}, 3),
        ({}, 6),
        ({"dtype": torch.float32}, 0),
        ({"lora": LoraConfig()}, 0),
        ({"spec": replace(SMALL, qk_norm=True, head_size=64)}, 0),
        ({"spec": replace(SMALL, pattern="M-M*M-", mamba=MAMBA)}, 0),
    ],
)
def test_the_estimate_is_near_the_real_peak_and_not_far_below(changes, checkpoint_layers):
    footprint = replace(ON_CPU, **changes)
    ratio = footprint.peak(2048, checkpoint_layers) / measured_peak(
        footprint, [1024, 1024], checkpoint_layers
    )
    assert 0.9 < ratio < 1.6


@given(st.integers(16, 200), st.integers(2, 40_000), st.sampled_from([None, LoraConfig()]))
def test_packs_fit_and_no_layer_is_checkpointed_without_need(gigabytes, longest, lora):
    footprint, memory = on_gpu(HALF_B, lora=lora), gigabytes * 10**9
    tokens, layers = fit_passes(footprint, memory, longest, 10**6, None)
    assert longest <= tokens <= max(longest, 32768)
    assert footprint.peak(tokens, layers) < memory or (tokens, layers) == (longest, 24)
    assert not layers or footprint.peak(max(longest, 2048), layers - 1) > 0.8 * memory


def test_the_settings_have_the_last_word_on_checkpointing():
    assert fit_passes(on_gpu(HALF_B), H100, 1000, 10**6, None) == (32768, 0)
    assert fit_passes(on_gpu(HALF_B), H100, 1000, 10**6, True)[1] == 24
    assert 0 < fit_passes(on_gpu(HALF_B), H100, 100_000, 10**6, None)[1] < 24
    assert fit_passes(on_gpu(HALF_B), H100, 100_000, 10**6, False) == (100_000, 0)


def remedies(footprint, memory, longest, checkpointing=True):
    with pytest.raises(UserError, match="needs about") as refusal:
        require_memory(footprint, memory, longest, True, checkpointing)
    return str(refusal.value).split("\n  ")[1:]


def test_a_run_that_cannot_fit_is_told_what_would():
    assert remedies(on_gpu(EIGHT_B), H100, 1024) == [
        "optimizer.state=8bit train.bf16_weights=true",
        "the recipe lora_sft",
        "lora_sft with lora.quantize=nf4",
        "2 such GPUs (--nproc)",
    ]
    require_memory(on_gpu(EIGHT_B, eight_bit=True, bf16_weights=True), H100, 1024, True, True)
    adapted = on_gpu(EIGHT_B, lora=LoraConfig())
    assert remedies(adapted, 24 * 10**9, 100_000)[-1] == "data.max_length=8192"
    assert remedies(adapted, H100, 30_000, checkpointing=False)[0] == "train.activation_checkpointing=true"
    assert not remedies(on_gpu(EIGHT_B, lora=LoraConfig(quantize="nf4")), 10**9, 1024)


def with_memory(size):
    return f"from packtune.training import runtime; runtime.memory_per_rank = lambda _: {size}"


def test_a_run_is_refused_before_it_makes_a_folder(settings, tmp_path):
    output = refuse(*settings, f"output_dir={tmp_path / 'run'}", before=with_memory(10**5))
    assert "needs about" in output and not (tmp_path / "run").exists()


def test_little_memory_brings_small_packs_and_checkpointing_and_the_same_update(settings, unbroken, tmp_path):
    output = succeed(*settings, f"output_dir={tmp_path}", before=with_memory(2 * 10**6))
    assert re.search(r"packs of up to 256 tokens, \d of 2 layers checkpointed", output), output
    assert_same_run(tmp_path, unbroken)


def running_out(condition):
    """A `before` under which the first layer's backward runs out of memory, when most gradients are made."""
    return f"""
from packtune.model.decoder import Decoder
forward = Decoder.forward
def scarce(model, pack):
    def allocate(gradient):
        if {condition}:
            raise torch.OutOfMemoryError("Tried to allocate 2 GiB.")
    hook = model.model.embed_tokens.register_forward_hook(
        lambda _, __, output: output.requires_grad and output.register_hook(allocate) and None or None
    )
    loss = forward(model, pack)
    hook.remove()
    return loss
Decoder.forward = scarce
"""


def test_running_out_of_memory_redoes_the_step_and_changes_nothing(settings, unbroken, tmp_path):
    condition = (
        "len(pack.documents.query_lengths) > 1 and len(pack.input_ids) > 150 or not model.checkpoint_layers"
    )
    output = succeed(*settings, f"output_dir={tmp_path}", before=running_out(condition))
    assert "Going on with packs of up to" in output and output.count("1 of 2 layers checkpointed") == 1
    assert_same_run(tmp_path, unbroken)
    for line, before in zip(read_metrics(tmp_path)[:2], read_metrics(unbroken), strict=False):
        assert line["microbatches"] > before["microbatches"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_when_nothing_helps_the_run_ends_with_one_message(settings, tmp_path, ranks):
    output = refuse(*settings, f"output_dir={tmp_path}", ranks=ranks, before=running_out("True"))
    assert "ran out of memory" in output and "2 GiB" in output
