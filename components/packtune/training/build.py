"""Build, shard and load a run's model."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from packtune.config import ConfigWithLora
from packtune.config.model import ModelConfig
from packtune.errors import UserError
from packtune.kernels.float8 import float8_linear
from packtune.kernels.linear import int8_linear, linear
from packtune.model import PackedModel
from packtune.model.check import check_model
from packtune.model.fused import fuse_layers
from packtune.model.layers import Linear
from packtune.model.lora import add_adapters, init_adapters
from packtune.model.lora.peft import read_adapter
from packtune.model.packed import compile_layers
from packtune.model.weights import init_weights, load_weights, open_weights
from packtune.model.weights.masters import keep_master
from packtune.model.weights.quantized import quantized_matrices, through_quantized
from packtune.model.weights.save import export_dtypes, read_layout
from packtune.training.plan.choose import Plan
from packtune.training.ranks.sharding import shard
from packtune.training.ranks.stages import Cut
from packtune.training.run.checkpoint import load_saved_weights
from packtune.training.run.export import LAYOUT
from packtune.training.run.folder import Run
from packtune.training.setup import Setup


def build_model(run: Run) -> PackedModel:
    """The model with which `run` goes on: the base model, a random one, or that of its checkpoint."""
    model = assemble_model(run, run.plan, run.new_tokens, run.checkpoint)
    layout = read_layout(run.base / LAYOUT, run.architecture)
    model.export_dtypes = export_dtypes(run.architecture, layout, run.cfg.export.dtype)
    if kind := run.cfg.train.qat:
        dtype = model.export_dtypes[run.architecture.embedding]
        matmul = through_quantized(int8_linear if run.plan.int8 else linear, kind, dtype)
        for matrix in quantized_matrices(run.architecture):
            vars(model.get_submodule(matrix.module)).update(matmul=matmul, always_merged=True)
    return model


def build_teacher(run: Run) -> PackedModel:
    """The frozen model at `teacher.path`, sharded and computed as the student is."""
    assert run.teacher
    architecture, frozen = run.teacher
    train = replace(run.cfg.train, float8=False, qat=None)
    cfg = ConfigWithLora(model=ModelConfig(architecture.path), train=train, lora=frozen)
    return assemble_model(replace(run, cfg=cfg, architecture=architecture), run.plan, []).eval()


def assemble_model(setup: Setup, plan: Plan, new_tokens: list[int], saved: Path | None = None) -> PackedModel:
    """The model gets its memory only once it is sharded, so no rank ever holds all of it."""
    cfg, world = setup.cfg, setup.world
    model = PackedModel(setup.architecture, plan.dtype)
    if setup.lora:
        add_adapters(model, setup.lora, new_tokens)
    if cfg.train.bf16_weights:
        _store_in_bf16(model)
    cut = Cut(model, setup) if world.stages > 1 else None
    shard(model, world)
    model.materialize(world.device)
    tables = setup.architecture.tables
    for name, weight in model.named_parameters():
        # With bf16_weights only these keep one: the boost of new tokens would magnify stochastic rounding.
        boosted = new_tokens and (name in tables or name.endswith("row_changes"))
        wanted = boosted or not cfg.train.bf16_weights
        # A frozen weight keeps one too, so that it is exported with all the bits that it came with.
        frozen = name in setup.architecture.frozen and not setup.lora
        if (frozen or (wanted and weight.requires_grad)) and weight.dtype == torch.bfloat16:
            keep_master(name, weight)

    if saved and not setup.lora:
        load_saved_weights(saved, model)
    elif cfg.model.init == "random":
        init_weights(model, cfg.train.seed)
    else:
        load_weights(model, cfg.model.path)
    if setup.lora:
        init_adapters(model, cfg.train.seed)
    world.barrier()  # Loading may take longer than a collective waits.
    with cut.running(0, None, None) if cut else nullcontext():  # A stage checks its own layers.
        check_model(model)
    if saved and setup.lora:
        load_saved_weights(saved, model)
    elif setup.lora and setup.lora.adapter:
        start_adapters(setup, model, new_tokens)

    for matrix in setup.architecture.matrices if cfg.train.float8 else ():
        model.get_submodule(matrix.module).matmul = float8_linear(emulate=world.device.type == "cpu")  # type: ignore[assignment]
    for module in model.modules() if plan.int8 else ():
        if isinstance(module, Linear):
            module.matmul = int8_linear
    model.checkpoint_layers = plan.checkpoint_layers
    if plan.compile:
        compile_layers(model)
    fuse_layers(model)
    return model


def start_adapters(setup: Setup, model: PackedModel, new_tokens: list[int]) -> None:
    """Make the adapters what they were before the run's first step."""
    given: Mapping[str, torch.Tensor] = {}
    if setup.lora and (folder := setup.lora.adapter):
        base = open_weights(setup.architecture, setup.cfg.model.path)
        given = read_adapter(folder, setup.architecture, base, new_tokens)
        if left_out := given.keys() - model.trained_state().keys() - model.absent:
            raise UserError(f"{folder} has {min(left_out)}. Unset lora.target_modules and train.freeze.")
    init_adapters(model, setup.cfg.train.seed, given)


def _store_in_bf16(model: PackedModel) -> None:
    """Hold the trained matrices in bf16 even where the model computes in fp32. Their layers cast them."""
    tables = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, nn.Embedding)}
    cast = {model.architecture.head, *tables, *(m.name for m in model.architecture.matrices if not m.router)}
    for name, weight in model.named_parameters():
        if weight.requires_grad and (name in cast or name not in model.architecture.shapes):
            weight.data = weight.data.bfloat16()
