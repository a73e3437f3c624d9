"""Fit a run into memory: choose its packs and what it recomputes, and back off if that was too hopeful."""

import gc
import os
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import torch

from packtune.errors import UserError
from packtune.model.config import LoraConfig
from packtune.model.decoder import Decoder
from packtune.packing.config import BatchConfig
from packtune.packing.step import Step
from packtune.packing.steps import Batch
from packtune.training.footprint import Footprint
from packtune.training.world import World

T = TypeVar("T")

# A pass has a cost for each weight, and computes shared prefixes anew. Below the first of these sizes that
# is worse than recomputing layers, and beyond the second there is little left to gain.
GPU_PACK_TOKENS, CPU_PACK_TOKENS = (2048, 32768), (512, 8192)
# Of the memory beside the state. A CPU's is shared with other programs, and running out of it is fatal.
GPU_SHARE, CPU_SHARE = 0.8, 0.5
CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
REMEDY_SHARE = 0.95  # of all memory: advice that fits only on paper is no help


def memory_per_rank(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # A container's limit, or "max".
        memory = min(memory, int(CGROUP_LIMIT.read_text()))
    return memory // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def fit_passes(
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
    state, layers = footprint.state(), footprint.spec.layers
    budget = state + (memory - state) * (GPU_SHARE if footprint.on_gpu else CPU_SHARE)
    fewest, enough = GPU_PACK_TOKENS if footprint.on_gpu else CPU_PACK_TOKENS
    counts = range(layers + 1) if checkpointing is None else [layers * checkpointing]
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


def require_memory(
    footprint: Footprint, memory: int, longest: int, splits: bool, checkpointing: bool, adaptable: bool = True
) -> None:
    """Refuse a run that cannot hold its `longest` sample by itself, and name the settings that could."""

    def need(tried: Footprint, length: int, checkpointing: bool = True) -> float:
        part = -(-length // tried.ranks) if splits else length
        return tried.peak(part, tried.spec.layers * checkpointing)

    def fits(tried: Footprint, length: int) -> bool:
        return need(tried, length) <= REMEDY_SHARE * memory

    if (needed := need(footprint, longest, checkpointing)) <= memory:
        return
    undone = [] if checkpointing else ["train.activation_checkpointing=true"]
    if footprint.ranks > 1 and (footprint.replicas > 1 or footprint.reduce_once):
        undone.append("parallel.replicas=1 parallel.reduce_once=false")
    lean = replace(footprint, replicas=1, reduce_once=False)
    if fits(lean, longest):
        advice = f"It would fit with {' '.join(undone)}."
    elif remedies := _remedies(lean, longest, fits, adaptable):
        also = f"{' '.join(undone)} and " if undone else ""
        advice = "\n  ".join([f"It would fit with {also}one of:", *remedies])
    else:
        advice = "Take a smaller model."
    raise UserError(
        f"This run needs about {needed / 1e9:,.1f} GB on each rank, and there are {memory / 1e9:,.1f} GB. "
        f"Weights, gradients and optimizer state take {footprint.state() / 1e9:,.1f} GB, and the longest "
        f"sample has {longest:,} tokens. {advice}"
    )


def _remedies(
    footprint: Footprint, longest: int, fits: Callable[[Footprint, int], bool], adaptable: bool
) -> list[str]:
    """Changes that are each enough. They come in pairs where no single one will do."""

    def more_gpus(tried: Footprint) -> list[str]:
        counts = (tried.ranks << doublings for doublings in range(1, 8) if tried.on_gpu)
        return [f"{n} such GPUs (--nproc)" for n in counts if fits(replace(tried, ranks=n), longest)][:1]

    def shorter(tried: Footprint) -> list[str]:
        lengths = (2**power for power in range(longest.bit_length() - 1, 8, -1))
        return [f"data.max_length={n} data.truncate=true" for n in lengths if fits(tried, n)][:1]

    def paired_with(second: Callable[[Footprint], list[str]]) -> list[str]:
        return [f"{change}, and {other}" for change, tried in changes.items() for other in second(tried)]

    changes: dict[str, Footprint] = {}
    lora = footprint.lora or LoraConfig()
    if not footprint.lora:
        eight_bit = changes["optimizer.state=8bit"] = replace(footprint, eight_bit=True)
        changes["optimizer.state=8bit train.bf16_weights=true"] = replace(eight_bit, bf16_weights=True)
    if adaptable:  # A 4-bit base is whole on every rank, so on many ranks it takes more than a sharded one.
        plain = "lora.quantize=null" if lora.quantize else "the recipe lora_sft"
        changes[plain] = replace(footprint, lora=replace(lora, quantize=None))
        changes["lora_sft with lora.quantize=nf4"] = replace(footprint, lora=replace(lora, quantize="nf4"))
    changes = {change: tried for change, tried in changes.items() if tried != footprint}
    here = [change for change, tried in changes.items() if fits(tried, longest)] + shorter(footprint)
    return (here or paired_with(shorter)) + more_gpus(footprint) or paired_with(more_gpus)


@dataclass
class Backoff:
    """On one device, makes a step's passes again in less memory when it runs out. The update is the same.

    `repack` must read the pack size from `cfg`, which is lowered for good. Several ranks cannot do this,
    since the others are by then inside a collective.
    """

    model: Decoder
    cfg: BatchConfig
    repack: Callable[[Batch], Step]
    world: World

    def run(self, passes: Callable[[Step], T], step: Step) -> tuple[Step, T]:
        """The step as it was packed in the end, and what `passes` made of it."""
        while True:
            if step.pack_tokens != self.cfg.pack_tokens:  # Prefetched steps have the old size too.
                step = self.repack(step.batch)
            try:
                return step, passes(step)
            except torch.OutOfMemoryError:
                if self.world.size > 1 or not (change := self._shrink(step)):
                    raise
            self.world.say(f"Out of memory. Going on with {change}.")
            self.model.zero_grad()
            gc.collect()  # Not inside `except`, where the traceback still holds the activations.
            torch.cuda.empty_cache()

    def _shrink(self, step: Step) -> str | None:
        largest = min(max(len(pack.input_ids) for pack in step.packs), step.pack_tokens or 0)
        longest = max(end for _, end in step.spans)
        model, layers = self.model, self.model.spec.layers
        fewest = GPU_PACK_TOKENS[0] if model.checkpoint_layers < layers else 0
        if largest > max(longest, fewest):
            self.cfg.pack_tokens = max(longest, fewest, largest * 2 // 3)
            return f"packs of up to {self.cfg.pack_tokens:,} tokens"
        if model.checkpoint_layers < layers:
            model.checkpoint_layers += (layers - model.checkpoint_layers + 1) // 2
            return f"{model.checkpoint_layers} of {layers} layers checkpointed"
        return None
