"""The estimate of memory against what a step really takes, and what is done with it."""

import gc
import json
import re
import tempfile
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from training.jobs import assert_same_run, read_metrics, refuse, succeed

from packtune.config import Config, ConfigWithLora
from packtune.config.batch import BatchConfig
from packtune.config.model import LoraConfig, ModelConfig, TeacherConfig
from packtune.config.training import DivergenceConfig, OptimizerConfig, PreferenceConfig, TrainConfig
from packtune.data import Location, Row
from packtune.errors import UserError
from packtune.kernels.attention import FALLBACK, attention_backend
from packtune.model import PackedModel, read_architecture, scheduling_cost
from packtune.objectives import cross_entropy, distillation, preference
from packtune.packing import Cost, pack, pack_step
from packtune.packing.prefixes import usual_prefix
from packtune.training import Backoff, build, build_optimizer
from packtune.training.plan import choose
from packtune.training.plan.footprint import Footprint
from packtune.training.plan.memory import Measured, fit_packs, memory_per_rank, shortfall
from packtune.training.ranks.world import World
from packtune.training.setup import Setup

SIZES = "vocab_size hidden_size intermediate_size num_attention_heads num_key_value_heads num_hidden_layers"


def architecture(*sizes, **config):
    config = {"model_type": "llama", **dict(zip(SIZES.split(), sizes, strict=True)), **config}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return read_architecture(folder)


MAMBA = {"model_type": "nemotron_h", "hybrid_override_pattern": "M-M*M-", "head_dim": 16, "n_groups": 2}
MAMBA |= {"mamba_num_heads": 4, "mamba_head_dim": 32, "ssm_state_size": 32, "tie_word_embeddings": False}
SMALL = architecture(4096, 128, 384, 4, 2, 6, tie_word_embeddings=True, max_position_embeddings=4096)
HALF_B = architecture(151936, 896, 4864, 14, 2, 24, tie_word_embeddings=True)
EIGHT_B = architecture(128256, 4096, 14336, 32, 8, 32)
H100 = 85 * 10**9
CPU = World(torch.device("cpu"))
ON_CPU = Footprint(SMALL, torch.bfloat16, on_gpu=False, flash=False, compiled=False)


def on_this_cpu(architecture, **changes):
    footprint = replace(ON_CPU, architecture=architecture, **changes)
    backend = attention_backend(CPU.device, footprint.dtype, architecture.attention[0].head_size)
    return replace(footprint, flash=backend != FALLBACK)


def on_gpu(architecture, **options):
    return Footprint(architecture, torch.bfloat16, on_gpu=True, flash=True, compiled=True, **options)


def fill(model, seed):
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.02)


def assemble(footprint, checkpoint_layers, architecture, lora):
    cfg = ConfigWithLora(lora=lora) if lora else Config()
    cfg.model, cfg.train.bf16_weights = ModelConfig("", "random"), footprint.bf16_weights
    plan = choose.Plan(footprint.dtype, cfg.batch, Cost(), checkpoint_layers, footprint.compiled, False)
    return build.assemble_model(Setup(cfg, CPU, architecture, None, None, None), plan, [])


def measured_peak(footprint, lengths, checkpoint_layers):
    """The most bytes that torch's allocator has out, from building a model to its second backward."""
    samples, objective = tiny.random_samples(lengths), cross_entropy
    if footprint.keeps_probs or footprint.teacher:  # The estimate is for a pack that is all answers.
        samples = [tiny.sample(ids) for ids, _ in samples]
    packed = pack(samples)
    if footprint.keeps_probs:
        packed = replace(packed, whole_rows=(Row(Location("made-up", 1), samples=tuple(samples), chosen=1),))
        objective = preference(PreferenceConfig(), None)
    gc.collect()  # Freeing an earlier model during the profile would count as negative memory.
    with patch.object(build, "init_weights", fill), torch.profiler.profile(profile_memory=True) as profile:
        model = assemble(footprint, checkpoint_layers, footprint.architecture, footprint.lora)
        if footprint.teacher:
            objective = distillation(DivergenceConfig(), assemble(footprint, 0, *footprint.teacher))
        state = "8bit" if footprint.eight_bit else "full"
        optimizer = build_optimizer(model, OptimizerConfig(state=state), False)
        objective(model, packed)[0].backward()
        optimizer.step()
        objective(model, packed)[0].backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


@pytest.mark.parametrize(
    ("config", "changes", "checkpoint_layers"),
    [
        ({}, {}, 0),
        ({}, {}, 3),
        ({}, {}, 6),
        ({}, {"dtype": torch.float32}, 0),
        ({}, {"lora": LoraConfig()}, 0),
        ({"model_type": "qwen3", "head_dim": 32}, {}, 0),
        (MAMBA, {}, 0),
    ],
)
@pytest.mark.slow_after(2)
def test_the_estimate_is_near_the_real_peak_and_not_far_below(config, changes, checkpoint_layers):
    footprint = on_this_cpu(architecture(1024, 64, 192, 4, 2, 6, **config), **changes)
    measured = measured_peak(footprint, [1024], checkpoint_layers)
    assert 0.9 < footprint.peak(1024, checkpoint_layers) / measured < 1.6


@pytest.fixture
def small_chunks(monkeypatch):
    """A pack's logits are then several chunks, and a chunk several slices, as with a real vocabulary."""
    monkeypatch.setattr("packtune.kernels.cross_entropy.CHUNK_LOGITS", 2**19)
    monkeypatch.setattr("packtune.training.plan.footprint.CHUNK_LOGITS", 2**19)
    monkeypatch.setattr("packtune.kernels.divergence.SLICE_LOGITS", 2**15)
    monkeypatch.setattr(build, "check_model", Mock())  # Its logits would be more than such a chunk.


@pytest.mark.parametrize(
    ("lora", "checkpoint_layers", "kept"), [(None, 0, True), (None, 1, False), (LoraConfig(), 0, False)]
)
def test_a_pairs_softmax_is_counted_where_it_is_kept(small_chunks, lora, checkpoint_layers, kept):
    footprint = on_this_cpu(architecture(16384, 16, 48, 1, 1, 2), lora=lora, keeps_probs=True)
    measured = measured_peak(footprint, [256, 256], checkpoint_layers)
    assert 0.9 < footprint.peak(512, checkpoint_layers) / measured < 1.6
    assert (replace(footprint, keeps_probs=False).peak(512, checkpoint_layers) < 0.6 * measured) == kept


@pytest.mark.parametrize(
    ("sizes", "tokens"),
    [((1024, 256, 1024, 4, 2, 4), 16), ((1024, 64, 4096, 4, 2, 2), 512), ((8192, 16, 48, 1, 1, 2), 126)],
    ids=["its weights", "one of its layers", "its logits"],
)
def test_a_teacher_is_counted_whichever_part_of_it_is_largest(small_chunks, sizes, tokens):
    teacher = architecture(*sizes), TeacherConfig().frozen
    student = on_this_cpu(architecture(sizes[0], 16, 48, 1, 1, 2), lora=LoraConfig())
    footprint = replace(student, teacher=teacher)
    measured = measured_peak(footprint, [tokens], 0)
    assert 0.9 < footprint.peak(tokens, 0) / measured < 1.6
    assert student.peak(tokens, 0) < 0.9 * measured


def test_working_weights_and_masters_take_no_more_than_estimated_or_than_fp32_weights():
    """With few tokens the state is most of the peak, so a further copy of the weights would show."""
    footprint = replace(ON_CPU, architecture=architecture(8192, 256, 1024, 4, 2, 8))
    measured = measured_peak(footprint, [16], 0)
    assert footprint.state < measured <= footprint.peak(16, 0) < 1.2 * footprint.state
    assert measured < 1.02 * measured_peak(replace(footprint, dtype=torch.float32), [16], 0)


@given(st.integers(16, 200), st.integers(2, 40_000), st.sampled_from([None, LoraConfig()]))
def test_packs_fit_and_no_layer_is_checkpointed_without_need(gigabytes, longest, lora):
    footprint, memory = on_gpu(HALF_B, lora=lora), gigabytes * 10**9
    tokens, layers = fit_packs(footprint, memory, longest, 10**6, None)
    assert longest <= tokens <= max(longest, 32768)
    assert footprint.peak(tokens, layers) < memory or (tokens, layers) == (longest, 24)
    assert not layers or footprint.peak(max(longest, 2048), layers - 1) > 0.8 * memory


def test_the_settings_have_the_last_word_on_checkpointing():
    assert fit_packs(on_gpu(HALF_B), H100, 1000, 10**6, None) == (32768, 0)
    assert fit_packs(on_gpu(HALF_B), H100, 1000, 10**6, True)[1] == 24
    assert 0 < fit_packs(on_gpu(HALF_B), H100, 100_000, 10**6, None)[1] < 24
    assert fit_packs(on_gpu(HALF_B), H100, 100_000, 10**6, False) == (100_000, 0)


def test_a_pack_size_that_is_set_is_kept_unless_it_cannot_fit():
    footprint = on_gpu(HALF_B)
    assert fit_packs(footprint, H100, 1000, 10**6, None, given=8) == (8, 0)
    tokens, layers = fit_packs(footprint, H100, 1000, 10**6, None, given=100_000)
    assert tokens == 100_000 and layers
    for step_tokens in (5000, 10**7):
        tokens, layers = fit_packs(footprint, H100, 1000, step_tokens, None, given=10**7)
        assert tokens > 32768 and not layers and footprint.peak(tokens, layers) < H100


@pytest.mark.parametrize("ranks", [1, 8])
def test_packs_leave_room_beside_a_long_shared_prompt(ranks):
    footprint, memory = on_gpu(EIGHT_B, lora=LoraConfig(), ranks=ranks), 40 * 10**9
    samples = [tiny.sample([7] * 8000 + [number] * 100) for number in range(10, 74)]
    longest, prefix = -(-8100 // ranks), usual_prefix(samples, ranks)
    tokens, layers = fit_packs(footprint, memory, longest, 64 * 8100 // ranks, None, prefix)
    cfg, cost = BatchConfig(pack_tokens=tokens), scheduling_cost(EIGHT_B)
    step = pack_step(tiny.batch_of(samples), cfg, cost, 0, ranks)
    assert footprint.peak(tokens, layers) < memory
    assert step.valid_tokens > 7 * step.computed_tokens


def test_no_room_is_left_for_a_prefix_that_would_save_little():
    assert not usual_prefix([tiny.sample([7] * 800 + [number]) for number in range(8)], ranks=8)
    assert not usual_prefix([tiny.sample([7] * 50 + [number] * 100) for number in range(8)], ranks=1)


def test_a_run_makes_room_beside_its_shared_prompt(tiny_model, tmp_path):
    rows = (json.dumps({"input_ids": [7] * 480 + [number] * 4}) for number in range(10, 26))
    (data := tmp_path / "ids.jsonl").write_text("\n".join(rows))
    settings = [f"model.path={tiny_model}", f"data.train={data}", "train.precision=fp32"]
    succeed(*settings, f"output_dir={tmp_path / 'run'}", before=with_memory(21 * 10**6), ranks=2)
    [line] = read_metrics(tmp_path / "run")
    assert line["valid_tokens"] > 2 * line["computed_tokens"]


def test_a_short_run_is_compiled_if_only_that_makes_it_fit(monkeypatch):
    cfg, data = Config(batch=BatchConfig(tokens=4000, share_prefixes=False)), Mock(longest_sample=4000)
    cfg.train.precision, setup = "bf16", Setup(cfg, CPU, SMALL, None, data, None)
    monkeypatch.setattr(choose, "has_compiler", lambda _: True)
    monkeypatch.setattr(choose, "attention_backend", lambda *_: FALLBACK)  # as on any CPU
    for spare in (1, -1):
        monkeypatch.setattr(choose, "memory_per_rank", Mock(return_value=ON_CPU.peak(4000, 6) + spare))
        choose.check_fit(setup)
        assert choose.make_plan(setup, steps=1).compile == (spare < 0)


def refusal(footprint, memory, longest, checkpointing=True, adaptable=True):
    message = shortfall(footprint, memory, longest, True, checkpointing, adaptable)
    return message.split("tokens. ")[1].split("\n  ")


def test_a_run_that_cannot_fit_is_told_what_would():
    assert refusal(on_gpu(EIGHT_B), H100, 1024) == [
        "It would fit with one of:",
        "optimizer.state=8bit train.bf16_weights=true",
        "the recipe lora_sft",
        "lora_sft with lora.quantize=nf4",
        "2 such GPUs (--nproc)",
    ]
    assert not shortfall(on_gpu(EIGHT_B, eight_bit=True, bf16_weights=True), H100, 1024, True, True)
    adapted = on_gpu(EIGHT_B, lora=LoraConfig())
    assert "data.max_length=8192 data.truncate=true" in refusal(adapted, 24 * 10**9, 100_000)
    assert refusal(adapted, H100, 30_000, False) == ["It would fit with train.activation_checkpointing=true."]
    assert "smaller model" in refusal(on_gpu(EIGHT_B, lora=LoraConfig(quantize="nf4")), 10**9, 1024)[0]


def test_a_remedy_names_all_that_it_needs_and_nothing_that_the_run_cannot_use():
    full = on_gpu(EIGHT_B)
    assert "checkpointing=true and one of" in refusal(full, H100, 30_000, checkpointing=False)[0]
    assert "replicas=1" in refusal(replace(full, ranks=8, replicas=8), 40 * 10**9, 1024)[1]
    assert "Combine LoRA, shorter samples" in refusal(replace(full, on_gpu=False), 24 * 10**9, 100_000)[0]
    assert "lora" not in "".join(refusal(full, H100, 1024, adaptable=False))


@pytest.mark.parametrize("limit", ["max", "1000000"])
def test_a_containers_limit_counts(monkeypatch, tmp_path, limit):
    (file := tmp_path / "memory.max").write_text(f"{limit}\n")
    monkeypatch.setattr("packtune.training.plan.memory.CGROUP_LIMIT", file)
    found = memory_per_rank(torch.device("cpu"))
    assert found > 10**9 if limit == "max" else found == 10**6


def with_memory(size):
    return f"from packtune.training.plan import choose; choose.memory_per_rank = lambda _: {size}"


def test_a_run_is_refused_before_it_makes_a_folder(settings, tmp_path):
    output = refuse(*settings, f"output_dir={tmp_path / 'run'}", before=with_memory(10**5))
    assert "needs about" in output and not (tmp_path / "run").exists()


def test_the_estimate_can_be_overridden_and_never_refuses_a_finished_run(settings, unbroken, tmp_path):
    scarce = with_memory(10**5)
    succeed(*settings, f"output_dir={tmp_path}", "train.memory_gb=8", before=scarce)
    assert_same_run(tmp_path, unbroken)
    assert "already finished" in succeed(*settings, f"output_dir={tmp_path}", before=scarce)


@pytest.fixture
def gpu_run(monkeypatch):
    """Plans LoRA on 8B parameters for a card of 40 GB."""
    monkeypatch.setattr(choose, "_footprint", lambda setup, compiled: on_gpu(EIGHT_B, lora=setup.lora))
    monkeypatch.setattr(choose, "memory_per_rank", lambda _: 40 * 10**9)

    def make(longest=1000, schema=ConfigWithLora, **train):
        cfg = schema(
            batch=BatchConfig(tokens=10**5, share_prefixes=False), train=TrainConfig(compile=False, **train)
        )
        return Setup(cfg, CPU, EIGHT_B, None, Mock(longest_sample=longest), None)

    return make


def test_a_gpu_tries_what_only_the_estimate_speaks_against(gpu_run, capsys):
    choose.check_fit(gpu_run(longest=200_000))
    assert re.search("(?s)needs about.*data.max_length.*will try", capsys.readouterr().out)
    with pytest.raises(UserError, match=r"raise train\.memory_gb"):  # Its state alone is 128 GB.
        choose.check_fit(gpu_run(schema=Config))


def test_the_first_steps_peak_corrects_the_plan(gpu_run):
    setup = gpu_run()
    plan, footprint = choose.make_plan(setup, 10), on_gpu(EIGHT_B, lora=setup.lora)
    planned, state = plan.batch.pack_tokens, footprint.state

    def corrected(ratio, tokens=planned, capacity=40e9, extra=0, plan=plan):
        held = state - 0.3e9  # The moments are yet to come.
        peak = held + ratio * (footprint.peak(tokens, 0) - state) + extra
        step = Mock(packs=[Mock(input_ids=range(tokens))] * 2)
        return choose.correct_plan(setup, plan, step, Measured(held, peak, held, capacity))

    assert corrected(1) is corrected(1.05) is corrected(0.5, tokens=100) is corrected(1, 3, extra=2e8) is None
    assert corrected(0.75)[0] > planned and corrected(0.1) == corrected(0.7)
    for ratio, capacity in ((1.3, 40e9), (3, 40e9), (1, 25e9)):
        tokens, layers = corrected(ratio, capacity=capacity)
        assert 0.6 < ratio * (footprint.peak(tokens, layers) - state) / (capacity - state) <= 0.8
    assert corrected(3)[1] > 0
    assert corrected(3, plan=choose.make_plan(gpu_run(memory_gb=40), 10)) is None


def test_a_corrected_plan_changes_later_steps_and_not_the_update(settings, unbroken, tmp_path):
    """torch.cuda's figures are made up: the first step finds the device all but full."""
    before = """
import torch
from packtune.training import Backoff
init = Backoff.__init__
def as_on_a_gpu(backoff, *args):
    init(backoff, *args)
    backoff.replan = args[3]
Backoff.__init__ = as_on_a_gpu
torch.cuda.reset_peak_memory_stats, torch.cuda.mem_get_info = (lambda: None), (lambda: (0, 0))
torch.cuda.memory_allocated = torch.cuda.memory_reserved = torch.cuda.max_memory_allocated = lambda: 10**6
"""
    output = succeed(*settings, f"output_dir={tmp_path}", before=before, ranks=2)
    assert re.findall(r"Going on with packs of up to (\d+) tokens, and 2 layers", output) == ["256"]
    assert_same_run(tmp_path, unbroken)


def test_little_memory_brings_small_packs_and_checkpointing_and_the_same_update(settings, unbroken, tmp_path):
    output = succeed(*settings, f"output_dir={tmp_path}", before=with_memory(2 * 10**6))
    assert re.search(r"packs of up to 256 tokens, \d of 2 layers checkpointed", output), output
    assert_same_run(tmp_path, unbroken)


def running_out(condition):
    """A `before` under which the first layer's backward runs out of memory, when most gradients are made."""
    return f"""
from packtune.model import PackedModel
forward = PackedModel.forward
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
PackedModel.forward = scarce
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


def test_layers_are_checkpointed_before_packs_get_tiny():
    cfg = BatchConfig(pack_tokens=4500, share_prefixes=False)
    model, tried = PackedModel(SMALL), []

    def forward_backward(step):
        tried.append((step.pack_tokens, model.checkpoint_layers))
        if step.pack_tokens >= 2048:
            raise torch.OutOfMemoryError
        return []

    repack = partial(pack_step, cfg=cfg)
    step = repack(tiny.batch_of(tiny.random_samples([50] * 360)))
    Backoff(model, repack, CPU).run(forward_backward, step)
    assert tried[:-1] == [(4500, 0), (3000, 0), (2048, 0), (2048, 3), (2048, 5), (2048, 6)]


@pytest.mark.parametrize("ranks", [1, 2])
def test_when_nothing_helps_the_run_ends_with_one_message(settings, tmp_path, ranks):
    output = refuse(*settings, f"output_dir={tmp_path}", ranks=ranks, before=running_out("True"))
    assert "ran out of memory" in output and "2 GiB" in output
