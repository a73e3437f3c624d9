"""Choose what the settings leave open, once, into a frozen plan."""

import math
import os
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from packtune.config.batch import BatchConfig
from packtune.errors import UserError
from packtune.kernels.attention import FALLBACK, attention_backend
from packtune.kernels.check import SWITCHES
from packtune.kernels.cpu import has_cpu_kernels
from packtune.kernels.device import compute_dtype, device_name, has_compiler, survive_compile_errors
from packtune.kernels.gpu import fused
from packtune.model import scheduling_cost
from packtune.packing import Cost, Step, StepRows
from packtune.packing.prefixes import usual_prefix
from packtune.packing.step import shares_prefixes
from packtune.training.plan.footprint import Footprint
from packtune.training.plan.memory import (
    CPU_PACK_TOKENS,
    GPU_PACK_TOKENS,
    GPU_SHARE,
    Measured,
    fit_packs,
    memory_per_rank,
    shortfall,
)
from packtune.training.setup import Setup

# Compiling takes about as long as it saves on this many activations. On a CPU that is 100,000 tokens of
# SmolLM2-135M. The GPU's is an estimate: ten minutes of an H100, since uncompiled layers are fused.
COMPILING_PAYS_FROM = {"cpu": 2.5e10, "cuda": 3e13}
LEAST_RATIO = 0.7  # of measured to estimated memory that is believed


@dataclass(frozen=True)
class Plan:
    """These choices change speed and memory, and never the update beyond rounding."""

    dtype: torch.dtype
    batch: BatchConfig  # with the pack size filled in
    cost: Cost
    checkpoint_layers: int
    compile: bool
    reduce_once: bool
    int8: bool = False  # for the backward of linear layers
    # What `fit_packs` was given after the memory, if the plan may be corrected.
    needs: tuple[Any, ...] = field(default=(), kw_only=True)


def check_fit(setup: Setup) -> None:
    """Refuse a run that would not fit even with the smallest packs. A GPU tries, if the state alone fits."""
    _set_switches(setup)
    train, device, memory = setup.cfg.train, setup.world.device, _memory(setup)
    footprint = _footprint(setup, compiled=train.compile is not False and has_compiler(device))
    checkpointing, adaptable = train.activation_checkpointing is not False, setup.cfg.model.init != "random"
    longest, splits = setup.longest_piece()
    if message := shortfall(footprint, memory, longest, splits, checkpointing, adaptable):
        if not footprint.on_gpu or footprint.resident > memory:
            raise UserError(f"{message}\nThis is an estimate. To try anyway, raise train.memory_gb.")
        setup.world.say(f"{message}\nThis is an estimate, so the run will try all the same.")


def _memory(setup: Setup) -> int:
    return int((setup.cfg.train.memory_gb or 0) * 1e9) or memory_per_rank(setup.world.device)


def _set_switches(setup: Setup) -> None:
    train = setup.cfg.train
    SWITCHES.attention, SWITCHES.fused = train.attention, train.fused
    torch.set_float32_matmul_precision("highest")  # fp32 means fp32, not TF32.
    torch.backends.cudnn.allow_tf32 = False
    if train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if train.compile is not False:
        survive_compile_errors()


def make_plan(setup: Setup, steps: int, steps_done: int = 0) -> Plan:
    """The plan, the same on every rank. It also sets the process-wide switches, and says what is in use."""
    _set_switches(setup)
    # To repeat bit for bit, a resumed run must choose as it did at its start.
    plan = setup.world.gather(_choose(setup, steps - (0 if setup.cfg.train.deterministic else steps_done)))[0]
    if steps_done < steps:
        setup.world.say("\n".join(_describe(plan, setup)))
    return plan


def _rank_tokens(setup: Setup) -> int:
    """About how many tokens pass through a rank in a step."""
    batch, data = setup.cfg.batch, setup.data
    step_tokens = batch.tokens or data.row_tokens.mean() * min(batch.size or 1, len(data))
    return math.ceil(step_tokens / setup.world.dp_size)


def _choose(setup: Setup, steps_left: int) -> Plan:
    cfg, data, world, layers = setup.cfg, setup.data, setup.world, setup.architecture.layers
    rank_tokens, memory = _rank_tokens(setup), _memory(setup)
    piece, splits = setup.longest_piece()
    longest = math.ceil(piece / (world.size if splits else 1))
    checkpointing, on_gpu = cfg.train.activation_checkpointing, world.device.type == "cuda"
    cost = scheduling_cost(setup.architecture, setup.longest_sample)
    if world.stages > 1:  # More packs leave the stages less idle, until they are too small to be quick.
        rounds = rank_tokens // (world.stages * (GPU_PACK_TOKENS if on_gpu else CPU_PACK_TOKENS)[0])
        cost = cost._replace(heads=0, stages=world.stages, packs=world.stages * min(max(rounds, 1), 4))

    def holds_longest(footprint: Footprint, share: float = 1.0) -> bool:
        return footprint.peak(longest, 0 if checkpointing is False else len(layers)) <= share * memory

    if (compiled := cfg.train.compile) is None:
        activations = steps_left * rank_tokens * sum(layer.activations for layer in layers) / world.stages
        # The compiler fuses float8's casts. It also keeps fewer activations, which `check_fit` counted on.
        pays = activations > COMPILING_PAYS_FROM[world.device.type] or (cfg.train.float8 and on_gpu)
        compiled = (pays or not holds_longest(_footprint(setup, False))) and has_compiler(world.device)

    footprint = _footprint(setup, compiled)
    if cfg.parallel.reduce_once is None:
        once = replace(footprint, reduce_once=True)
        if once.gathered <= memory / 4 and once.state <= memory / 2 and holds_longest(once, GPU_SHARE):
            footprint = once
    prefix = 0
    if shares_prefixes(cfg.batch, cost):
        first = next(iter(StepRows(data, cfg.batch)))
        prefix = usual_prefix([sample for row in first.rows for sample in row.samples], world.dp_size)
    needs = longest, rank_tokens, checkpointing, prefix, cfg.batch.pack_tokens
    tokens, checkpointed = fit_packs(footprint, memory, *needs)
    batch = replace(cfg.batch, pack_tokens=tokens)
    int8 = cfg.train.precision == "auto" and not cfg.train.float8 and not on_gpu and has_cpu_kernels()
    kept = () if cfg.train.deterministic or cfg.train.memory_gb else needs
    return Plan(footprint.dtype, batch, cost, checkpointed, compiled, footprint.reduce_once, int8, needs=kept)


def correct_plan(setup: Setup, plan: Plan, step: Step, seen: Measured) -> tuple[int, int] | None:
    """The pack size and the layers to checkpoint, given what a first `step` took. None to keep the plan's."""
    if not plan.needs:
        return None
    footprint = replace(_footprint(setup, plan.compile), reduce_once=plan.reduce_once)
    tokens, state = max(len(pack.input_ids) for pack in step.packs), footprint.state
    estimate = footprint.peak(tokens, plan.checkpoint_layers) - state
    # Later steps also hold the moments, and gradients from their start. Unless this step had several
    # microbatches, its peak may have come before its gradients or after.
    held = seen.after, seen.after if len(step.packs) > 1 else seen.before
    low, high = (seen.peak + max(footprint.resident - x, 0) - state for x in held)
    taken, room, planned = max(low, min(high, estimate)), seen.capacity - state, _memory(setup) - state
    if 4 * estimate > room:
        room /= max(taken / estimate, LEAST_RATIO)
    else:  # Small packs say little about large ones.
        room -= max(taken - estimate, 0)
    if abs((room := min(setup.world.gather(room))) - planned) < 0.1 * abs(planned):
        room = planned
    corrected = setup.world.gather(fit_packs(footprint, int(state + room), *plan.needs))[0]
    return None if corrected == (plan.batch.pack_tokens, plan.checkpoint_layers) else corrected


def _backends(setup: Setup, dtype: torch.dtype) -> list[str]:
    """The attention kernels that the model's layers get."""
    kinds = {(each.head_size, each.softcap, each.sinks) for each in setup.architecture.attention}
    return sorted({attention_backend(setup.world.device, dtype, *kind) for kind in kinds}) or [FALLBACK]


def _footprint(setup: Setup, compiled: bool) -> Footprint:
    cfg, world = setup.cfg, setup.world
    dtype = compute_dtype(cfg.train.precision, world.device)
    on_gpu, flash = world.device.type == "cuda", FALLBACK not in _backends(setup, dtype)
    sharding = world.dp_size, world.replicas, bool(cfg.parallel.reduce_once)
    state = setup.lora, cfg.train.bf16_weights, cfg.optimizer.state == "8bit"
    extras = fused.usable(world.device), setup.teacher, setup.has_pairs
    footprint = Footprint(setup.architecture, dtype, on_gpu, flash, compiled, *sharding, *state, *extras)
    piped = _rank_tokens(setup) if world.stages > 1 else 0
    return replace(footprint, qat=bool(cfg.train.qat), stages=world.stages, piped_tokens=piped)


def _describe(plan: Plan, setup: Setup) -> list[str]:
    world, architecture = setup.world, setup.architecture
    ranks = f"{world.size} ranks{f' in {world.stages} stages' * (world.stages > 1)} on " * (world.size > 1)
    kernels = " and ".join(_backends(setup, plan.dtype)) if plan.batch.packing else "padded, dense-mask"
    checkpointed = f"{plan.checkpoint_layers} of {len(architecture.layers)} layers checkpointed, "
    kind = "compiled" if plan.compile else "fused" if fused.usable(world.device) else "not compiled"
    precision = "fp32" if plan.dtype == torch.float32 else "bf16" + " with an int8 backward" * plan.int8
    lines = [
        f"Using {ranks}{device_name(world.device)}, {precision}, "
        f"{kernels} attention, packs of up to {plan.batch.pack_tokens:,} tokens, "
        f"{checkpointed if plan.checkpoint_layers else ''}{kind}."
    ]
    if (context := architecture.context_length) and setup.data.longest_sample > context:
        lines.append(f"Some samples are longer than the model's context of {context:,} tokens.")
    if noise := architecture.dropout:
        lines.append(f"Training without the noise that config.json sets in {', '.join(noise)}.")
    if setup.cfg.train.float8 and world.device.type == "cpu":
        lines.append("A CPU only emulates float8, so train.float8 makes this run slower.")
    return lines
