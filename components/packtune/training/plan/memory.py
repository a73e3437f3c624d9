"""Fit a run into memory: choose its packs and what it recomputes."""

import os
from bisect import bisect_right
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from packtune.config.model import LoraConfig, TeacherConfig
from packtune.training.plan.footprint import Footprint

# Each microbatch reads all weights and computes shared prefixes anew. Below the first size that costs more
# than checkpointing layers would. Packs above the second size are hardly faster.
GPU_PACK_TOKENS, CPU_PACK_TOKENS = (2048, 32768), (512, 8192)
# Of the memory beside the state. A CPU's is shared with other programs, and running out of it is fatal.
GPU_SHARE, CPU_SHARE = 0.8, 0.5
CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
REMEDY_SHARE = 0.95  # of all memory; a margin, since the estimate may be low


class Measured(NamedTuple):
    """Bytes on a GPU, around a step's forward and backward passes."""

    before: float
    peak: float
    after: float
    capacity: float  # what torch holds or could have, which leaves out NCCL's and other programs'


def memory_per_rank(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # A container's limit, or "max".
        memory = min(memory, int(CGROUP_LIMIT.read_text()))
    return memory // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def fit_packs(
    footprint: Footprint,
    memory: int,
    longest: int,
    step_tokens: int,
    checkpointing: bool | None,
    prefix: int = 0,
    given: int | None = None,
) -> tuple[int, int]:
    """The tokens in a pack, and the fewest layers to checkpoint.

    A rank must hold `longest` tokens at once, and has about `step_tokens` in a step. A shared `prefix` saves
    work only in a pack with room beside it. A `given` size is kept, unless it cannot fit.
    """
    state, layers = footprint.state, footprint.layers
    budget = state + (memory - state) * (GPU_SHARE if footprint.on_gpu else CPU_SHARE)
    fewest, enough = GPU_PACK_TOKENS if footprint.on_gpu else CPU_PACK_TOKENS
    every = layers if footprint.stages > 1 else 1  # Checkpointing the first layers would spare one stage.
    counts = range(0, layers + 1, every) if checkpointing is None else [layers * checkpointing]
    least = max(longest, min(fewest, step_tokens, given or fewest))
    wishes = [least, min(given, step_tokens)] if given else [least, 5 * prefix // 4, 2 * prefix]
    possible = [size for size in wishes if size >= least and footprint.peak(size, counts[-1]) <= budget]
    wanted = max(possible, default=least)
    count = next((count for count in counts if footprint.peak(wanted, count) <= budget), counts[-1])
    if given and footprint.peak(given, count) <= memory:
        return given, count
    sizes = range(256, (given or max(enough, 4 * prefix)) + 1, 256)
    fitting = 256 * bisect_right(sizes, budget, key=lambda size: footprint.peak(size, count))
    tokens = max(256, longest, fitting, *possible)
    return min(tokens, given or tokens), count


def shortfall(
    footprint: Footprint, memory: int, longest: int, splits: bool, checkpointing: bool, adaptable: bool = True
) -> str | None:
    """If a run cannot hold its `longest` sample by itself, a message with the settings that could."""

    def need(tried: Footprint, length: int, checkpointing: bool = True) -> float:
        return tried.peak(-(-length // tried.ranks) if splits else length, tried.layers * checkpointing)

    if (needed := need(footprint, longest, checkpointing)) <= memory:
        return None
    lora, ranks = footprint.lora or LoraConfig(), footprint.ranks
    changes: dict[str, dict[str, Any]] = {
        "parallel.replicas=1 parallel.reduce_once=false": {"replicas": 1, "reduce_once": False},
        "optimizer.state=8bit": {"eight_bit": True},
        "optimizer.state=8bit train.bf16_weights=true": {"eight_bit": True, "bf16_weights": True},
    }
    own_lora = footprint.teacher or footprint.keeps_probs  # Their recipes take the lora keys themselves.
    if footprint.teacher:
        changes["teacher.quantize=nf4"] = {
            "teacher": (footprint.teacher[0], TeacherConfig(quantize="nf4").frozen)
        }
    if adaptable:  # A 4-bit base is whole on every rank, so on many ranks it takes more than a sharded one.
        adapters = f"lora.rank={lora.rank}" if own_lora else "lora_sft"
        unquantized = "lora.quantize=null" if lora.quantize else "the recipe " * (not own_lora) + adapters
        changes[unquantized] = {"lora": replace(lora, quantize=None)}
        changes[f"{adapters} with lora.quantize=nf4"] = {"lora": replace(lora, quantize="nf4")}
    most = REMEDY_SHARE * memory
    remedies = [change for change, to in changes.items() if need(replace(footprint, **to), longest) <= most]
    lengths = [2**n for n in range(9, longest.bit_length()) if need(footprint, 2**n) <= most]
    remedies += [f"data.max_length={n} data.truncate=true" for n in lengths[-1:]]
    gpus = [ranks << n for n in range(1, 8) if need(replace(footprint, ranks=ranks << n), longest) <= most]
    remedies += [f"{n} such GPUs (--nproc)" for n in gpus[:1] if footprint.on_gpu]
    also = "" if checkpointing else "train.activation_checkpointing=true and "
    advice = "\n  ".join([f"It would fit with {also}one of:", *remedies])
    if need(footprint, longest) <= most:
        advice = "It would fit with train.activation_checkpointing=true."
    elif not remedies:
        advice = "No one setting will do. Combine LoRA, shorter samples and more GPUs, or a smaller model."
    return (
        f"This run needs about {needed / 1e9:,.1f} GB on each rank, and there are {memory / 1e9:,.1f} GB. "
        f"Weights, gradients and optimizer state take {footprint.state / 1e9:,.1f} GB, and the longest "
        f"sample has {longest:,} tokens. {advice}"
    )
