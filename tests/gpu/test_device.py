from functools import partial
from importlib import import_module

import pytest
import torch
from families import small_model as small_family
from gpu.test_dry_run import DELTA_NET, NARROW, QWEN, SMALL
from hybrids import HYBRID
from model.helpers import architecture_of, one_at_a_time, random_model
from plain_attention import branching_documents, reference, results
from tiny import batch_of, random_samples, sample
from torch.nn import functional
from training.jobs import assert_same_run, read_metrics

from packtune.config.batch import BatchConfig
from packtune.config.model import LoraConfig
from packtune.config.training import OptimizerConfig
from packtune.kernels import cross_entropy, linear
from packtune.kernels.attention import FLASH_RELEASES, FUSED_CPU, KERNELS, attention_backend
from packtune.kernels.gpu import fused
from packtune.model import PackedModel, attention, load_model
from packtune.model.fused import fuse_layers
from packtune.model.lora import add_adapters
from packtune.model.packed import compile_layers
from packtune.model.weights.masters import keep_master
from packtune.packing.pack import filler, pack, pad
from packtune.packing.step import pack_step
from packtune.training.optimizer.update import build_optimizer
from packtune.training.plan.backoff import Backoff
from packtune.training.plan.footprint import Footprint
from packtune.training.ranks.world import World

pytestmark = pytest.mark.slow

GPU = torch.cuda.is_available()
BF16 = torch.bfloat16
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


@pytest.fixture(params=[name for name in KERNELS if name != FUSED_CPU])
def backend(request, monkeypatch):
    """Each installed backend in turn, forced into use whatever its start-up check says."""
    if request.param != "per-document" and not GPU:
        pytest.skip("needs a GPU")
    if request.param in FLASH_RELEASES:
        module = FLASH_RELEASES[request.param][0]
        try:
            import_module(module).flash_attn_varlen_func  # noqa: B018
        except (ImportError, AttributeError):
            pytest.skip("not installed")
    monkeypatch.setattr(attention, "attention_backend", lambda *_: request.param)
    return request.param


def update(model, packs):
    """The loss and all gradients, on the CPU."""
    model.zero_grad()
    total = 0
    for each in packs:
        loss = model(each.to(model.head.weight.device))
        loss.backward()
        total += loss.detach()
    return [total.cpu(), *(weight.grad.float().cpu() for weight in model.parameters())]


def assert_near(found, expected, tolerance):
    """A tensor that is all but zero, as a key's bias can be, is held to the size of the others."""
    floor = torch.stack([x.norm() for x in expected]).median() / 10
    for one, wanted in zip(found, expected, strict=True):
        assert (one - wanted).norm() < tolerance * max(wanted.norm(), floor)


def branching_samples():
    samples = random_samples([33, 2, 150])
    return [*samples, sample([*samples[-1].input_ids[:70], *[1] * 45])]


@needs_gpu
def test_the_start_up_checks_pass(device):
    assert linear._adds_in_fp32(device, BF16) and fused.usable(device)
    assert "per-document" not in [attention_backend(device, BF16, size) for size in (64, 128)]


@pytest.mark.parametrize(("window", "heads", "size"), [(None, (14, 2), 64), (50, (4, 1), 128)])
def test_each_backend_matches_the_definition(device, backend, window, heads, size):
    for documents in (branching_documents(), pack(random_samples([260, 5])).documents, filler().documents):
        found = results(KERNELS[backend], documents, window, heads, size, BF16, device)
        assert_near(found, results(reference, documents, window, heads, size), 0.02)


@pytest.mark.parametrize(
    ("size", "options"),
    [(256, {"softcap": 2.0}), (64, {"sinks": True}), (512, {"scale": 0.03}), (192, {"value_size": 128})],
    ids=["soft cap", "sinks", "head size 512", "narrow values"],
)
def test_the_backend_that_a_layer_gets_matches_the_definition(device, size, options):
    problem = branching_documents(), 50, (4, 2), size
    found = results(attention.varlen_attention, *problem, BF16, device, **options)
    assert_near(found, results(reference, *problem, **options), 0.02)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("model_type", ["gemma2", "gemma4_text", "gpt_oss", "qwen3_moe"])
def test_other_families_give_the_update_of_the_cpu(device, model_type, compiled, tmp_path):
    """Every token goes to every expert, since rounding would change which ones it picks."""
    experts = dict.fromkeys(["num_experts_per_tok", "top_k_experts"], 8)
    oracle = small_family(model_type, initializer_range=0.02, **experts)
    oracle.save_pretrained(tmp_path)
    model, packs = load_model(str(tmp_path), BF16, device), [pack(branching_samples(), share_prefixes=True)]
    if compiled:
        compile_layers(model)
    fuse_layers(model)
    found, expected = (
        torch.cat([x.flatten() for x in update(each, packs)[1:]])
        for each in (model, load_model(str(tmp_path)))
    )
    exact = one_at_a_time(oracle, branching_samples())[2][1]
    in_bf16 = oracle.from_pretrained(tmp_path, dtype=BF16, attn_implementation="eager")
    rounded = one_at_a_time(in_bf16, branching_samples())[2][1]
    theirs = torch.stack([(rounded[name] - exact[name]).norm() for name in exact]).norm()
    assert (found - expected).norm() < 1.5 * theirs  # transformers' own error in bf16


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_each_backend_gives_the_update_of_padded_fp32(device, backend, compiled, small_model, monkeypatch):
    expected = update(load_model(str(small_model)), [pad(branching_samples())])
    monkeypatch.setattr(cross_entropy, "GPU_CHUNK_LOGITS", 50 * 384)
    model = load_model(str(small_model), BF16, device)
    model.checkpoint_layers = 1
    if compiled:
        compile_layers(model)
    fuse_layers(model)
    assert_near(update(model, [pack(branching_samples(), share_prefixes=True), filler()]), expected, 0.04)


@pytest.mark.parametrize(
    "config", [HYBRID | {"hybrid_override_pattern": "M*-"}, DELTA_NET | NARROW], ids=["Mamba-2", "delta net"]
)
def test_a_hybrid_gives_the_update_of_the_cpu(device, config):
    hybrid = architecture_of(config | {"initializer_range": 0.02})
    models = random_model(hybrid), random_model(hybrid, BF16, device)
    fuse_layers(models[1])
    expected, found = (update(model, [pack(branching_samples(), share_prefixes=True)]) for model in models)
    assert_near(found, expected, 0.06)


def test_an_odd_vocabulary_gives_the_loss_of_the_definition(device):
    torch.manual_seed(0)
    inputs, targets = (torch.randn(30, 64), torch.randn(257, 64) / 8), torch.arange(0, 257, 8)[-30:]

    def gradients(loss_of, *inputs):
        loss = loss_of(*(x.requires_grad_() for x in inputs))
        return [x.float().cpu() for x in (loss.detach(), *torch.autograd.grad(loss, inputs))]

    ours = partial(cross_entropy.summed_loss, targets=targets.to(device), counts=torch.ones(30).to(device))
    found = gradients(ours, *(x.to(device, BF16) for x in inputs))
    expected = gradients(lambda h, w: functional.cross_entropy(h @ w.T, targets, reduction="sum"), *inputs)
    assert_near(found, expected, 0.02)


def test_no_pack_compiles_the_layers_again(device, small_model):
    model = load_model(str(small_model), BF16, device)
    compile_layers(model)
    update(model, [pack(branching_samples(), share_prefixes=True)])
    with torch.compiler.set_stance("fail_on_recompile"):
        for lengths in ([64], [5, 9], [500] * (9 if GPU else 1), [500] * (200 if GPU else 1)):
            update(model, [pack(random_samples(lengths)), pack([sample([1, 2])]), filler()])


def assert_same_curve(folder, expected, tolerance):
    for line, wanted in zip(read_metrics(folder), read_metrics(expected), strict=True):
        for key in ("valid_tokens", "loss", "grad_norm"):
            assert line[key] == pytest.approx(wanted[key], rel=tolerance)


@pytest.mark.parametrize("recipe", ["full_sft", "lora_sft"])
def test_a_recipe_follows_the_padded_reference_in_bf16_and_in_fp32(train, recipe, capsys):
    padded = train("padded", "batch.packing=false", "train.precision=fp32", recipe=recipe)
    assert_same_curve(
        train("fp32", "train.precision=fp32", "batch.pack_tokens=200", recipe=recipe), padded, 1e-3
    )
    assert "fp32, per-document attention" in capsys.readouterr().out
    assert_same_curve(train("bf16", "train.precision=bf16", recipe=recipe), padded, 0.03)


@pytest.mark.parametrize(
    "setting", ["train.fused=false", "train.attention=per-document", "train.memory_gb=1"]
)
def test_a_switch_changes_nothing_but_rounding(train, setting):
    assert_same_curve(
        train("set", "train.precision=bf16", setting), train("usual", "train.precision=bf16"), 0.03
    )


@pytest.mark.parametrize(
    "settings", [[], ["optimizer.state=8bit", "train.bf16_weights=true"]], ids=["default", "low precision"]
)
def test_a_deterministic_run_resumes_bit_for_bit(train, settings):
    settings = [*settings, "train.deterministic=true", "train.precision=bf16"]
    train("resumed", *settings, "train.steps=2")
    assert_same_run(train("resumed", *settings), train("unbroken", *settings), tolerance=0)


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("full_sft", []),
        ("full_sft", ["optimizer.state=8bit", "train.bf16_weights=true"]),
        ("lora_sft", ["lora.quantize=nf4", "train.activation_checkpointing=true"]),
    ],
    ids=["full", "low precision", "QLoRA"],
)
def test_a_recipe_waits_for_the_device_only_to_sum_a_step_up(train, recipe, settings, monkeypatch):
    """From the second step's sum to the fourth's, torch raises an error at any other wait."""
    sums, world_sum = [], World.sum
    set_mode = torch.cuda.set_sync_debug_mode if GPU else lambda _: None

    def summing(*arguments):
        set_mode("default")
        sums.append(world_sum(*arguments))
        set_mode("error" if len(sums) in (2, 3) else "default")
        return sums[-1]

    monkeypatch.setattr(World, "sum", summing)
    try:
        train("run", *settings, "batch.pack_tokens=200", recipe=recipe)
    finally:
        set_mode("default")
    assert len(sums) == 4


def test_running_out_of_memory_redoes_the_step(device, small_model):
    """A CPU has no limit to set, so there the error is raised for it."""
    model, cfg = load_model(str(small_model), BF16, device), BatchConfig(pack_tokens=10**6)
    batch = batch_of(random_samples([400] * (400 if GPU else 4)))

    def passes(step):
        if not GPU and len(step.packs) == 1:
            raise torch.OutOfMemoryError
        return [dict(enumerate(update(model, step.packs)))]

    whole = pack_step(batch, cfg)
    try:
        if GPU:
            torch.cuda.reset_peak_memory_stats()
        expected = update(model, whole.packs)
        if GPU:
            total = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(0.5 * torch.cuda.max_memory_allocated() / total)
        step, (found,) = Backoff(model, partial(pack_step, cfg=cfg), World(device)).run(passes, whole)
    finally:
        if GPU:
            torch.cuda.set_per_process_memory_fraction(1.0)
    assert len(step.packs) > len(whole.packs)
    assert_near(list(found.values()), expected, 0.03)


@pytest.mark.parametrize(("lora", "checkpoint_layers"), [(None, 0), (None, 6), (LoraConfig(), 0)])
def test_the_estimate_of_memory_is_near_the_real_peak(device, lora, checkpoint_layers):
    """On a CPU this only rehearses: tests/training/test_memory.py has its peaks."""
    config, lengths = (
        (QWEN | {"num_hidden_layers": 24, "use_sliding_window": False}, [1024] * 8) if GPU else (SMALL, [16])
    )
    architecture = architecture_of(config)
    before = torch.cuda.memory_allocated()
    model = PackedModel(architecture, BF16)
    if lora:
        add_adapters(model, lora)
    model.checkpoint_layers = checkpoint_layers
    fuse_layers(model.materialize(device))
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, std=0.02)
        if not lora:
            keep_master(name, weight)
    packed = pack([sample(range(length)) for length in lengths]).to(device)
    model(packed).backward()
    optimizer = build_optimizer(model, OptimizerConfig())
    optimizer.step()
    footprint = Footprint(architecture, BF16, on_gpu=True, flash=True, compiled=False, lora=lora, fused=True)
    estimate = footprint.peak(sum(lengths), checkpoint_layers)
    if not GPU:
        pytest.skip("needs a GPU")
    torch.cuda.reset_peak_memory_stats()
    model(packed).backward()
    assert 0.9 < estimate / (torch.cuda.max_memory_allocated() - before) < 1.6
