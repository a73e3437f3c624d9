"""Fit a run into memory: choose its packs and what it recomputes, and back off if that was too hopeful."""

import gc
import os
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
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


def memory_per_rank(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return memory // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def fit_passes(
    footprint: Footprint, memory: int, longest: int, most: int, checkpointing: bool | None
) -> tuple[int, int]:
    """The tokens in a pack, from `longest` up to `most`, and the fewest layers to checkpoint."""
    state, layers = footprint.state(), footprint.spec.layers
    budget = state + (memory - state) * (GPU_SHARE if footprint.on_gpu else CPU_SHARE)
    fewest, enough = GPU_PACK_TOKENS if footprint.on_gpu else CPU_PACK_TOKENS
    choices = range(layers + 1) if checkpointing is None else [layers * checkpointing]
    wanted = max(longest, min(fewest, most))
    checkpointed = next((count for count in choices if footprint.peak(wanted, count) <= budget), choices[-1])
    sizes = range(256, enough + 1, 256)
    fitting = bisect_right(sizes, budget, key=lambda tokens: footprint.peak(tokens, checkpointed))
    return max(longest, sizes[max(fitting - 1, 0)]), checkpointed


def require_memory(
    footprint: Footprint, memory: int, longest: int, splits: bool, checkpointing: bool
) -> None:
    """Refuse a run that cannot hold its `longest` sample by itself, and name the settings that could."""

    def need(tried: Footprint, length: int = longest, checkpointing: bool = True) -> float:
        part = -(-length // tried.ranks) if splits else length
        return tried.peak(part, tried.spec.layers * checkpointing)

    if (needed := need(footprint, longest, checkpointing)) <= memory:
        return
    eight_bit = replace(footprint, eight_bit=True)
    lora = footprint.lora or LoraConfig()
    changes = {
        "train.activation_checkpointing=true": footprint,
        "parallel.replicas=1 parallel.reduce_once=false": replace(footprint, replicas=1, reduce_once=False),
        "optimizer.state=8bit": eight_bit,
        "optimizer.state=8bit train.bf16_weights=true": replace(eight_bit, bf16_weights=True),
        "the recipe lora_sft": replace(footprint, lora=lora),
        "lora_sft with lora.quantize=nf4": replace(footprint, lora=replace(lora, quantize="nf4")),
    }
    remedies = [change for change, tried in changes.items() if need(tried) <= memory]
    if remedies[:1] == [next(iter(changes))]:
        del remedies[1:]  # The others only seem to help, since they are all reckoned with it.
    more = (footprint.ranks << doublings for doublings in range(1, 8) if footprint.on_gpu)
    if ranks := next((n for n in more if need(replace(footprint, ranks=n, replicas=1)) <= memory), None):
        remedies.append(f"{ranks} such GPUs (--nproc)")
    shorter = (2**power for power in range(longest.bit_length() - 1, 6, -1))
    if length := next((n for n in shorter if need(footprint, n, checkpointing) <= memory), None):
        remedies.append(f"data.max_length={length}")
    raise UserError(
        f"This run needs about {needed / 1e9:,.1f} GB on each rank, and there are {memory / 1e9:,.1f} GB. "
        f"Weights, gradients and optimizer state take {footprint.state() / 1e9:,.1f} GB, and the longest "
        f"sample has {longest:,} tokens. "
        + ("\n  ".join(["It would fit with one of:", *remedies]) if remedies else "Take a smaller model.")
    )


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
        if largest > longest:
            self.cfg.pack_tokens = max(longest, largest * 2 // 3)
            return f"packs of up to {self.cfg.pack_tokens:,} tokens"
        if model.checkpoint_layers < layers:
            model.checkpoint_layers += (layers - model.checkpoint_layers + 1) // 2
            return f"{model.checkpoint_layers} of {layers} layers checkpointed"
        return None
