"""An estimate of the most memory that a rank's training takes, from the model's architecture alone."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from packtune.config.model import LoraConfig
from packtune.kernels.cross_entropy import CHUNK_LOGITS, GPU_CHUNK_LOGITS
from packtune.kernels.tiled_attention import KEPT_KEYS
from packtune.model.architecture import Architecture, Layer
from packtune.model.lora import adapted_matrices, adapted_tables

NF4_BYTES = 0.53  # of a weight, with its share of the scales


@dataclass(frozen=True)
class Footprint:
    """All that decides the memory, except the pack size and the layers to checkpoint, which are fitted."""

    architecture: Architecture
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
    fused: bool = False
    teacher: tuple[Architecture, LoraConfig] | None = None
    keeps_probs: bool = False  # as a preference loss does, unless layers are checkpointed
    qat: bool = False
    stages: int = 1  # each of `ranks` ranks
    piped_tokens: int = 0  # in a step. A pipeline's first stage holds their embeddings and those gradients.

    @property
    def layers(self) -> int:
        return len(self.architecture.layers)

    def peak(self, tokens: int, checkpoint_layers: int) -> float:
        """The bytes for packs of so many `tokens`, with the first `checkpoint_layers` run twice."""
        each = [self._layer(layer, tokens) for layer in self.architecture.layers]
        inputs = checkpoint_layers * tokens * self.architecture.hidden_size * self.dtype.itemsize
        # Backward holds gradients as large as one layer's activations, and those too if it recomputes them.
        working = max(each) * (2 if checkpoint_layers else 1)
        # The first of P stages holds up to 3P - 1 chunks, each a 2P-th of the layers.
        activations = (inputs + sum(each[checkpoint_layers:])) * (3 - 1 / self.stages) / 2
        activations += max(working, self._loss(tokens))
        trains_head = not self.lora or self.architecture.head in self._adapted_tables
        if self.keeps_probs and trains_head and not checkpoint_layers:
            activations += tokens * self.architecture.vocab_size * self.dtype.itemsize
        if teacher := self._teacher:  # It runs first, one layer at a time, and leaves its last states.
            layer = max(teacher._layer(layer, tokens) for layer in teacher.architecture.layers)
            activations = max(activations + teacher._loss(tokens) / 2, layer + teacher._transient)
        return self.state + activations + self._transient

    @cached_property
    def _teacher(self) -> "Footprint | None":
        if not self.teacher:
            return None
        return replace(
            self, architecture=self.teacher[0], lora=self.teacher[1], reduce_once=False, teacher=None
        )

    @cached_property
    def resident(self) -> float:
        """The weights, their gradients and the optimizer's moments."""
        weight, parameters = 2 if self.bf16_weights else 4, self.architecture.parameters
        sharded = self._trained * (weight + 4 + (2 if self.eight_bit else 2 * weight))
        sharded += (parameters - self._quantized) * self.dtype.itemsize if self.lora else 4 * self._frozen
        teacher = self._teacher.resident if self._teacher else 0
        return (self._quantized * NF4_BYTES + sharded / (self.ranks // self.replicas)) * self._share + teacher

    @cached_property
    def _share(self) -> float:
        """Of the weights, the last stage's: the tables, and its part of the layers."""
        in_layers = sum(matrix.size for matrix in self.architecture.matrices) / self.architecture.parameters
        return 1 - in_layers * (1 - 1 / self.stages)

    @cached_property
    def state(self) -> float:
        """Those, what FSDP gathers, and a pipeline's embedded tokens."""
        parameters = self.architecture.parameters
        whole = 2.0 * self.piped_tokens * self.architecture.hidden_size * self.dtype.itemsize
        if self.ranks > 1:  # The embedding and head stay gathered. So do two layers, or with reduce_once all.
            entries = parameters - sum(matrix.size for matrix in self.architecture.matrices)
            tables = entries * (self.dtype.itemsize + (0 if self.lora else 4))
            held = 1 / self.stages if self.reduce_once or self.stages > 1 else min(1, 2 / self.layers)
            whole += tables + (self.gathered - tables) * held
        return self.resident + whole + (self._teacher.state - self._teacher.resident if self._teacher else 0)

    @property
    def gathered(self) -> int:
        """The whole weights as they are computed with, and their whole gradients."""
        return (self.architecture.parameters - self._quantized) * self.dtype.itemsize + 4 * self._trained

    @cached_property
    def _quantized(self) -> int:
        return sum(m.size for m in self.architecture.quantizable) if self.lora and self.lora.quantize else 0

    @cached_property
    def _trained(self) -> int:
        if not self.lora:
            return self.architecture.parameters - self._frozen
        adapted = adapted_matrices(self.lora, self.architecture)
        tables = sum(sum(self.architecture.shapes[name]) for name in self._adapted_tables)
        return self.lora.rank * (tables + sum((m.inputs + m.outputs) * max(m.experts, 1) for m in adapted))

    @cached_property
    def _frozen(self) -> int:
        return sum(self.architecture.shapes[name].numel() for name in self.architecture.frozen)

    @cached_property
    def _adapted_tables(self) -> set[str]:
        return adapted_tables(self.lora, self.architecture) if self.lora else set()

    @cached_property
    def _transient(self) -> int:
        """A microbatch makes a new gradient of the head, the embedding and each matrix. QLoRA decodes one."""
        largest = max((matrix.size for matrix in self.architecture.matrices), default=0)
        head = self.architecture.vocab_size * self.architecture.hidden_size * (4 + self.dtype.itemsize)
        if self.lora:
            merges = self.lora.quantize or self.qat
            return 10 * largest * bool(merges) + head * (self.architecture.head in self._adapted_tables)
        return head + 2 * largest * self.dtype.itemsize

    def _layer(self, layer: Layer, tokens: int) -> float:
        """What one layer keeps for backward."""
        size = self.dtype.itemsize
        eager = layer.eager_bytes if size == 2 else size * layer.eager_activations
        # Per-document attention keeps padded copies of q, k and v, and its weights.
        tiled = sum(
            (each.heads + 2 * each.kv_heads) * each.head_size + each.heads * min(tokens, KEPT_KEYS) // 2
            for each in layer.attention
            if not self.flash
        )
        if self.fused and layer.activations:  # Fused kernels keep little more than compiled ones.
            eager = (eager + 2 * size * layer.activations) / 3
        activations = size * layer.activations if self.compiled and layer.activations else eager
        is_cast = self.bf16_weights and size == 4 and not self.lora  # Backward keeps the fp32 copies.
        casts = (is_cast or self.qat) * sum(matrix.size for matrix in layer.matrices)  # or the quantized
        return tokens * (activations + size * tiled) + size * casts

    def _loss(self, tokens: int) -> int:
        logits = min(tokens * self.architecture.vocab_size, GPU_CHUNK_LOGITS if self.on_gpu else CHUNK_LOGITS)
        return 2 * logits * self.dtype.itemsize + 16 * tokens * self.architecture.hidden_size
