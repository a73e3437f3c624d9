"""Correct the plan by the first step's memory, and redo a step in less when it has run out."""

import gc
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from packtune.model import PackedModel
from packtune.packing import Step
from packtune.training.plan.memory import GPU_PACK_TOKENS, Measured
from packtune.training.ranks.pipeline import sums_of_packs
from packtune.training.ranks.world import World

Sums = dict[str, Tensor]


class Backoff:
    """The update stays the same. Several ranks cannot back off, since the others are inside a collective.

    `packer` is `pack_step`, with its `cfg` given by keyword. `replan` is the run's.
    """

    def __init__(self, model: PackedModel, packer: "partial[Step]", world: World, replan: Any = None) -> None:
        self.model, self.packer, self.world = model, packer, world
        self.replan = replan if world.device.type == "cuda" else None
        self.pack_tokens: int | None = None  # once changed, for the rest of the run

    def run(self, forward_backward: Callable[[Step], Iterable[Sums]], step: Step) -> tuple[Step, list[Sums]]:
        """The step as it was packed in the end, and what `forward_backward` gave for each microbatch."""
        if not self.replan:
            return self._run(forward_backward, step)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step, sums = self._run(forward_backward, step)
        peak, after = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
        capacity = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
        replan, self.replan = self.replan, None
        if replan and (corrected := replan(step, Measured(before, peak, after, capacity))):
            self.pack_tokens, self.model.checkpoint_layers = corrected
            self.world.say(
                f"The first step took {peak / 1e9:.1f} of {capacity / 1e9:.1f} GB. Going on with packs of up "
                f"to {corrected[0]:,} tokens, and {corrected[1]} layers checkpointed."
            )
        return step, sums

    def _run(self, forward_backward: Callable[[Step], Iterable[Sums]], step: Step) -> tuple[Step, list[Sums]]:
        while True:
            if self.pack_tokens and step.pack_tokens != self.pack_tokens:
                given = self.packer.keywords  # The prefetching thread packs later steps by these too.
                given["cfg"] = replace(given["cfg"], pack_tokens=self.pack_tokens)
                step = self.packer(step.batch)
            try:
                return step, self._compute(forward_backward, step)
            except torch.OutOfMemoryError:
                if self.world.size > 1 or not (change := self._shrink(step)):
                    raise
            self.world.say(f"Out of memory. Going on with {change}.")
            self.replan = None  # Running out says more than a peak does.
            self.model.zero_grad()
            gc.collect()  # Not inside `except`, where the traceback still holds the activations.
            torch.cuda.empty_cache()

    def _compute(self, forward_backward: Callable[[Step], Iterable[Sums]], step: Step) -> list[Sums]:
        def detached(step: Step) -> list[Sums]:
            return [{key: x.detach() for key, x in sums.items()} for sums in forward_backward(step)]

        if self.world.stages == 1:
            return detached(step)
        return sums_of_packs(lambda pack: detached(replace(step, packs=[pack]))[0], step.packs, self.world)

    def _shrink(self, step: Step) -> str | None:
        largest = min(max(len(pack.input_ids) for pack in step.packs), step.pack_tokens or 0)
        longest = max(end for _, end in step.spans)
        model, layers = self.model, len(self.model.architecture.layers)
        fewest = GPU_PACK_TOKENS[0] if model.checkpoint_layers < layers else 0
        if largest > max(longest, fewest):
            self.pack_tokens = max(longest, fewest, largest * 2 // 3)
            return f"packs of up to {self.pack_tokens:,} tokens"
        if model.checkpoint_layers < layers:
            model.checkpoint_layers += (layers - model.checkpoint_layers + 1) // 2
            return f"{model.checkpoint_layers} of {layers} layers checkpointed"
        return None
