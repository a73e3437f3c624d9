"""Whole steps at real shapes on the meta device, which takes a GPU's branches but holds no values.

So whatever reads a value or has a shape that depends on one fails here, where a GPU would silently wait.
"""

from importlib import import_module

import pytest
import torch
from gpu.bench import launches, stand_ins
from model.helpers import architecture_of
from tiny import random_samples, sample
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from packtune.config.model import LoraConfig
from packtune.config.training import OptimizerConfig
from packtune.kernels import attention, linear
from packtune.kernels.float8 import float8_linear
from packtune.kernels.gpu import fused
from packtune.kernels.nf4 import NF4Matrix
from packtune.kernels.recurrent import scan
from packtune.model import PackedModel, scheduling_cost
from packtune.model.fused import fuse_layers
from packtune.model.lora import LowRank, add_adapters
from packtune.model.packed import compile_layers
from packtune.model.weights.masters import keep_master
from packtune.packing.pack import filler, pack
from packtune.training.optimizer.update import build_optimizer, clip_gradients
from packtune.training.ranks.gradients import reduce_step
from packtune.training.ranks.world import World

META = torch.device("meta")
WORLD = World(META)
SHAPE = {"vocab_size": 151936, "hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 14, "num_key_value_heads": 2, "head_dim": 64, "tie_word_embeddings": True}
QWEN = SHAPE | {
    "model_type": "qwen2",
    "use_sliding_window": True,
    "sliding_window": 512,
    "max_window_layers": 1,
}
HYBRID = SHAPE | {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M*-",
    "mamba_num_heads": 28,
    "n_groups": 2,
}
DELTA_NET = SHAPE | {"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"]}
EXPERTS = SHAPE | {
    "model_type": "qwen3_moe",
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
}
NARROW = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
}  # where each weight takes many calls
SMALL = QWEN | NARROW


class OnMeta(torch.Generator):
    device = META


class Waits(TorchDispatchMode):
    """Notes what would make the host wait for a GPU, and answers reads with ones."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if function is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            self.seen.append("read")
            return 1
        if function is torch.ops.aten._to_copy.default and kwargs.get("device") not in (None, args[0].device):
            if args[0].is_meta:
                self.seen.append("read")
                return torch.ones(args[0].shape, dtype=args[0].dtype)
            self.seen.append("upload")
        elif any(x.is_meta for x in tensors) and any(x.is_cpu and x.ndim for x in tensors):
            self.seen.append(f"{function} mixes devices")
        return function(*args, **kwargs)


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    """Settle the start-up checks, which need values, and lend the meta device what it lacks."""
    addmm = torch.addmm

    def first_that_works(mode, device, dtype, head_size, softcap, sinks):
        return "triton" if head_size > 256 or softcap or sinks else "torch varlen_attn"

    monkeypatch.setattr(attention, "_first_that_works", first_that_works)
    monkeypatch.setattr(import_module("torch.optim.adam"), "_device_dtype_check_for_fused", lambda *_: None)
    monkeypatch.setattr(import_module(scan.__module__), "fla_works", lambda *_: False)
    monkeypatch.setattr(fused, "_passes_check", lambda _: True)
    monkeypatch.setattr(fused, "launch", lambda *_, **__: None)
    monkeypatch.setattr(linear, "_adds_in_fp32", lambda *_: True)

    def add_in_fp32(total, a, b, out_dtype, out):
        assert total.dtype == out_dtype and a.dtype == b.dtype and total.is_contiguous()
        return addmm(total, a.float(), b.float(), out=out)

    def optimizer_on_meta(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(torch, "Generator", lambda _: OnMeta())
            return build_optimizer(*arguments)

    monkeypatch.setattr(torch, "addmm", add_in_fp32)
    return optimizer_on_meta


def packs_of(lengths, share):
    samples = random_samples(lengths)
    branch = sample([*samples[-1].input_ids[:-1], 1, 2, 3])
    return [pack([*samples, branch], share).to(META), filler().to(META)]


def make_model(config, dtype=torch.bfloat16, lora=None, checkpoint_layers=0, float8=False, masters=True):
    model = PackedModel(architecture_of(config), dtype)
    if lora:
        add_adapters(model, lora, [5, 7])
    model.materialize(META).checkpoint_layers = checkpoint_layers
    for layer in model.modules():
        if isinstance(layer, LowRank) and lora.quantize:
            layer.quantized = NF4Matrix(torch.randn(model.architecture.shapes[layer.matrix.name]))
            layer.quantized.parts = [part.to(META) for part in layer.quantized.parts]
    for matrix in model.architecture.matrices if float8 else ():
        model.get_submodule(matrix.module).matmul = float8_linear(emulate=False)
    for name, weight in model.named_parameters():
        if masters and weight.requires_grad and weight.dtype == torch.bfloat16:
            keep_master(name, weight)
    return model


CASES = {
    "full": (QWEN, {}, "full"),
    "checkpointed": (QWEN, {"checkpoint_layers": 2}, "full"),
    "float8": (QWEN, {"float8": True}, "full"),
    "LoRA": (QWEN, {"lora": LoraConfig(dropout=0.1)}, "full"),
    "QLoRA": (SMALL, {"lora": LoraConfig(quantize="nf4")}, "full"),
    "hybrid": (HYBRID, {}, "full"),
    "delta net": (DELTA_NET, {}, "full"),
    "bf16 weights and 8-bit state": (SMALL | {"num_hidden_layers": 1}, {"masters": False}, "8bit"),
    "experts": (EXPERTS, {}, "full"),
    "QLoRA on experts": (EXPERTS | NARROW, {"lora": LoraConfig(quantize="nf4")}, "full"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_step_waits_for_the_device_once(name, as_on_a_gpu):
    config, options, state = CASES[name]
    model = make_model(config, **options)
    fuse_layers(model)
    optimizer = as_on_a_gpu(model, OptimizerConfig(state=state), False)
    packs = packs_of([3000, 40, 5000], share=scheduling_cost(model.architecture).can_share)
    for _ in range(2):  # The first makes the optimizer's state.
        with Waits() as waits:
            losses = [model(each) for each in packs]
            sum(losses).backward()
            reduce_step([{"loss": loss.detach()} for loss in losses], 100, optimizer, (False, False), WORLD)
            clip_gradients(optimizer, 2.0, 1.0)
            optimizer.step()
            optimizer.zero_grad()
    assert waits.seen == ["read"]


@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        ({"model_type": "qwen2"}, torch.float32),
        ({"model_type": "gemma2", "hidden_size": 112}, torch.bfloat16),
        ({"model_type": "gpt_oss", "num_local_experts": 4}, torch.bfloat16),
        ({"model_type": "qwen3", "head_dim": 512}, torch.bfloat16),
    ],
    ids=["fp32", "soft caps", "sinks", "head size 512"],
)
def test_without_a_flash_kernel_a_pass_waits_no_more_often_for_having_more_layers(config, dtype):
    def waits_of(layers):
        model = make_model(
            SHAPE | NARROW | config | {"num_hidden_layers": layers}, dtype, checkpoint_layers=1
        )
        packed = packs_of([30, 40], share=True)[0]
        with Waits() as waits:
            model(packed).backward()
        return waits.seen

    assert waits_of(1) == waits_of(3)


@pytest.mark.parametrize("name", ["checkpointed", "LoRA"])
@pytest.mark.slow
def test_the_graphs_of_the_first_packs_serve_packs_of_every_size(name, monkeypatch):
    """Inductor needs a real device, so this sees the guards of tracing only."""
    traced, compile_ = [], torch.compile

    def counting(graph, inputs, **_):
        traced.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: compile_(*args, **kwargs, backend=counting))
    torch.compiler.reset()
    model = make_model(CASES[name][0], **CASES[name][1])
    compile_layers(model)
    fuse_layers(model)
    counts = []
    for lengths in ([300, 20], [2], [445], [2000, 2096], [16000, 700, 16000]):
        for packed in (*packs_of(lengths, share=True), pack([sample([1, 2])]).to(META)):
            model(packed).backward()
        counts.append(len(traced))
    torch.compiler.reset()
    assert len(set(counts)) == 1 and 0 < counts[0] <= 9


@pytest.mark.parametrize("name", ["0.5B", "0.6B"])
def test_fusing_halves_a_steps_launches_and_bytes(name):
    config = stand_ins.CONFIGS[name] | {"num_hidden_layers": 6, "vocab_size": 32768}
    with_fusing, without = (
        launches.count_step(config, 8192, x).values() for x in ([], ["train.fused=false"])
    )
    for measure in ("launches", "bytes"):
        after, before = (sum(getattr(x, measure).total() for x in parts) for parts in (with_fusing, without))
        assert after < before / 2


def test_all_but_the_last_rows_of_an_odd_vocabulary_go_through_aligned_matmuls():
    config = stand_ins.CONFIGS["0.5B"] | {"num_hidden_layers": 1, "vocab_size": 49155}
    launched = launches.count_step(config, 256, [])["microbatch"].triton
    assert [args[0].shape[1] for name, args, _ in launched if name == "softmax"] == [49088, 67]
