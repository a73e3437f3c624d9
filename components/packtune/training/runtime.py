"""How a run computes: the choices made for the device, and the process-wide switches that they need."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from packtune.config import Config
from packtune.data.dataset import Dataset
from packtune.errors import UserError
from packtune.model.attention import attention_backend
from packtune.model.cost import scheduling_cost
from packtune.model.spec import DecoderSpec
from packtune.model.tuning import (
    compilation_pays,
    compute_dtype,
    default_pack_tokens,
    has_compiler,
    memory_per_rank,
)
from packtune.training.meter import device_name
from packtune.training.state import RunState
from packtune.training.world import World


@dataclass(frozen=True)
class Runtime:
    dtype: torch.dtype
    pack_tokens: int
    compile: bool
    reduce_once: bool

    @property
    def precision(self) -> str:
        return "bf16" if self.dtype == torch.bfloat16 else "fp32"


def require_known_tokens(spec: DecoderSpec, datasets: Iterable[Dataset | None]) -> None:
    largest = max(data.max_token_id for data in datasets if data)
    if largest >= spec.vocab_size:
        raise UserError(
            f"The data holds token id {largest}, but the model knows only {spec.vocab_size} tokens. "
            "Set tokenizer.path to the model's own tokenizer, and make any ready input_ids with it."
        )


def start_runtime(cfg: Config, spec: DecoderSpec, data: Dataset, state: RunState, world: World) -> Runtime:
    """Choose what the settings leave open, the same on every rank, and say what is in use."""
    torch.set_float32_matmul_precision("highest")  # fp32 means fp32, not TF32.
    if cfg.train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    dtype = compute_dtype(cfg.train.precision, world.device)
    # To repeat bit for bit, a resumed run must choose as it did at its start.
    steps_left = state.steps - (0 if cfg.train.deterministic else state.step)
    step_tokens = cfg.batch.tokens or data.row_tokens.mean() * min(cfg.batch.size or 1, len(data))
    pays = compilation_pays(spec, world.device, int(steps_left * step_tokens / world.size))
    if cfg.train.float8 and world.device.type == "cuda":
        pays = has_compiler(world.device)  # It fuses the casts.
    fits = spec.parameters * (dtype.itemsize + 4) <= memory_per_rank(world.device) / 4
    splits = cfg.batch.packing and not scheduling_cost(spec).recurrent
    # Memory must hold a rank's part of the longest sample anyway.
    longest = math.ceil(data.longest_sample / (world.size if splits else 1))
    pack_tokens = max(default_pack_tokens(spec, world.device, dtype), longest)
    runtime = Runtime(
        dtype=dtype,
        pack_tokens=cfg.batch.pack_tokens or pack_tokens,
        compile=pays if cfg.train.compile is None else cfg.train.compile,
        reduce_once=fits if cfg.parallel.reduce_once is None else cfg.parallel.reduce_once,
    )
    runtime = world.gather(runtime)[0]
    attention = attention_backend(world.device, dtype, spec.head_size)
    world.say(_describe(runtime, attention if cfg.batch.packing else "padded, dense-mask", world))
    if world.size > 1 and scheduling_cost(spec).recurrent:
        world.say("A model with Mamba layers cannot split a sample across ranks, so each must fit on one.")
    if data.longest_sample > spec.context_length:
        world.say(f"Some samples are longer than the model's context of {spec.context_length:,} tokens.")
    if cfg.train.float8 and world.device.type == "cpu":
        world.say("A CPU only emulates float8, so train.float8 makes this run slower.")
    return runtime


def seed_step(seed: int, step: int, world: World) -> None:
    """Make torch's random numbers depend on the seed, the step and the rank alone, so that they resume."""
    mixed = hash((seed, step, world.rank)) % 2**63
    torch.default_generator.manual_seed(mixed)
    if world.device.type == "cuda":
        torch.cuda.manual_seed(mixed)


def _describe(runtime: Runtime, attention: str, world: World) -> str:
    ranks = f"{world.size} ranks on " if world.size > 1 else ""
    return (
        f"Using {ranks}{device_name(world.device)}, {runtime.precision}, {attention} attention, "
        f"packs of up to {runtime.pack_tokens:,} tokens, {'compiled' if runtime.compile else 'not compiled'}."
    )
