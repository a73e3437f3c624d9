"""An estimate of the most memory that a rank's training takes, from the model's shape alone."""

import math
from dataclasses import dataclass

import torch

from packtune.model.adapter import adapted_layers
from packtune.model.config import LoraConfig
from packtune.model.cost import layer_cost
from packtune.model.loss import CHUNK_LOGITS, GPU_CHUNK_LOGITS
from packtune.model.spec import DecoderSpec
from packtune.model.tiled_attention import KEPT_KEYS

NF4_BYTES = 0.53  # of a weight, with its share of the scales
EAGER_BYTES = 2  # more for each activation, since without the compiler norms and gates keep their steps


@dataclass(frozen=True)
class Footprint:
    """All that decides the memory, but for the two things that are fitted to it."""

    spec: DecoderSpec
    dtype: torch.dtype
    on_gpu: bool
    flash: bool
    compiled: bool
    ranks: int = 1
    replicas: int = 1
    reduce_once: bool = False
    lora: LoraConfig | None = None
    bf16_weights: bool = False
    eight_bit: bool = False

    def peak(self, tokens: int, checkpoint_layers: int) -> float:
        """The bytes for packs of so many `tokens`, with the first `checkpoint_layers` run twice."""
        kinds = self.spec.kinds
        each = {kind: self._layer(kind, tokens) for kind in set(kinds)}
        inputs = checkpoint_layers * tokens * self.spec.hidden_size * self.dtype.itemsize
        kept = inputs + sum(each[kind] for kind in kinds[checkpoint_layers:])
        # Backward holds gradients as large as one layer's activations, and those too if it recomputes them.
        working = max(each.values()) * (2 if checkpoint_layers else 1)
        return self.state() + kept + max(working, self._loss(tokens)) + self._tables()

    def state(self) -> float:
        """The weights, their gradients and the optimizer's moments."""
        weight = 2 if self.bf16_weights else 4
        sharded = self._trained() * (weight + 4 + (2 if self.eight_bit else 2 * weight))
        whole = 0.0
        if self.lora:
            quantized = self.spec.layer_parameters if self.lora.quantize else 0
            sharded += (self.spec.parameters - quantized) * self.dtype.itemsize
            whole = quantized * NF4_BYTES
        if self.ranks > 1:  # The tables stay gathered, and so do two layers or all.
            entries = self.spec.parameters - self.spec.layer_parameters
            tables = entries * (self.dtype.itemsize + (0 if self.lora else 4))
            share = 1 if self.reduce_once else min(1, 2 / self.spec.layers)
            whole += tables + (self.gathered() - tables) * share
        return whole + sharded / (self.ranks // self.replicas)

    def gathered(self) -> int:
        """The whole weights as they are computed with, and their whole gradients."""
        quantized = self.spec.layer_parameters if self.lora and self.lora.quantize else 0
        return (self.spec.parameters - quantized) * self.dtype.itemsize + 4 * self._trained()

    def _trained(self) -> int:
        if not self.lora:
            return self.spec.parameters
        targets = adapted_layers(self.lora, self.spec)
        matrices = (item for kind in self.spec.kinds for item in self.spec.matrices(kind).items())
        return self.lora.rank * sum(sum(sizes) for name, sizes in matrices if name in targets)

    def _layer(self, kind: str, tokens: int) -> int:
        """What one layer keeps for backward."""
        cost, size = layer_cost(self.spec, kind), self.dtype.itemsize
        scores = self.spec.heads * min(tokens, KEPT_KEYS) // 2 if cost.attends and not self.flash else 0
        activations = cost.kept * (size if self.compiled else size + EAGER_BYTES) + scores * size
        casts = not self.lora and self.ranks == 1 and size != (2 if self.bf16_weights else 4)
        return tokens * activations + casts * size * sum(map(math.prod, self.spec.matrices(kind).values()))

    def _loss(self, tokens: int) -> int:
        logits = min(tokens * self.spec.vocab_size, GPU_CHUNK_LOGITS if self.on_gpu else CHUNK_LOGITS)
        return 2 * logits * self.dtype.itemsize + 16 * tokens * self.spec.hidden_size

    def _tables(self) -> int:
        """A pass makes a new gradient of the head, from a cast copy of it, and one of the embedding."""
        return (
            0 if self.lora else self.spec.vocab_size * self.spec.hidden_size * (4 + 2 * self.dtype.itemsize)
        )
