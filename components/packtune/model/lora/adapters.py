"""Freeze a model, and put trained low-rank adapters beside its linear layers and experts."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint

from packtune.config.model import ALL_LINEAR, TABLES, LoraConfig
from packtune.errors import UserError
from packtune.kernels.linear import ONEDNN_TYPES, grouped_linear, int8_linear, linear, linear_plus
from packtune.kernels.nf4 import NF4Matrix
from packtune.kernels.rounding import dithered
from packtune.model.architecture import Architecture, Matrix
from packtune.model.layers import Linear
from packtune.model.packed import PackedModel
from packtune.model.weights import named_generator
from packtune.model.weights.masters import fill

Matmul = Callable[[Tensor, Tensor], Tensor]


def adapted_matrices(cfg: LoraConfig, architecture: Architecture) -> list[Matrix]:
    adaptable = [m for m in architecture.matrices if m.adaptable and m.name not in architecture.frozen]
    names, wanted = {matrix.short_name for matrix in adaptable}, set(cfg.target_modules) - TABLES
    if ALL_LINEAR in wanted and adaptable:
        return adaptable
    if "gate_up_proj" in names and wanted >= {"gate_proj", "up_proj"}:  # The two are one fused matrix.
        wanted = wanted - ({"gate_proj", "up_proj"} - names) | {"gate_up_proj"}
    elif "gate_up_proj" not in names and wanted & names:  # Many models do without these.
        wanted -= {"gate_proj", "in_proj"} - names
    if unknown := wanted - names:
        remedy = f"Set lora.target_modules from {sorted(names | TABLES)}."
        raise UserError(f"The model has no {min(unknown)} that LoRA can adapt. {remedy}")
    return [matrix for matrix in adaptable if matrix.short_name in wanted]


def adapted_tables(cfg: LoraConfig, architecture: Architecture) -> set[str]:
    """Of the embedding's and the head's weights. If they are tied, either name gives both one adapter."""
    tables = {"embed_tokens": architecture.embedding, "lm_head": architecture.head}
    return {tables[name] for name in TABLES.intersection(cfg.target_modules)} - architecture.frozen


def adapter_module(matrix: Matrix) -> str:
    """The module that holds the matrix's `lora_A` and `lora_B`."""
    return f"{matrix.name}_lora" if matrix.experts else matrix.module


def merge(weight: Tensor, matrix: Matrix, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """`weight` with the adapter added, in fp32."""
    change = b.to(weight.device, torch.float32) @ a.to(weight.device, torch.float32)
    return weight.float().add(change.mT if matrix.transposed else change, alpha=scale)


class LowRank(nn.Module):
    """x W^T, and where W is adapted, plus scale * dropout(x) A^T B^T.

    Merging B A into W first would be quicker, but in bf16 it would round small updates away.
    """

    quantized: NF4Matrix | None = None  # in place of W
    export_dtype: torch.dtype | None = None  # while set, it computes with the very weight that is exported
    always_merged = False  # as it must be, if the matmul quantizes the weight
    lora_A: Tensor | None
    lora_B: Tensor | None

    def set_up(self, matrix: Matrix, cfg: LoraConfig, adapted: bool) -> None:
        self.matrix, self.transposed = matrix, matrix.transposed
        self.scale, self.dropout = cfg.scale, cfg.dropout
        stack = [matrix.experts] if matrix.experts else []
        for name, shape in (("lora_A", [cfg.rank, matrix.inputs]), ("lora_B", [matrix.outputs, cfg.rank])):
            weight = nn.Parameter(torch.empty(stack + shape, device="meta"))
            self.register_parameter(name, weight if adapted else None)

    def multiply(self, x: Tensor, weight: Tensor, matmul: Matmul, narrow_matmul: Matmul) -> Tensor:
        """The output for W, which is `weight` unless it is quantized. `narrow_matmul` is for the adapter."""
        a, b, merged = self.lora_A, self.lora_B, self.export_dtype or self.always_merged

        def frozen(x: Tensor) -> Tensor:
            dtype = torch.float32 if self.export_dtype else x.dtype
            whole = self.quantized.decoded(dtype) if self.quantized else weight
            if merged and a is not None and b is not None:
                whole = merge(whole, self.matrix, a, b, self.scale)
            if self.export_dtype:
                whole = dithered(whole, self.export_dtype, self.matrix.name)
            return matmul(x, (whole.mT if self.transposed else whole).to(x.dtype))

        # Backward decodes a quantized matrix again, rather than keep it.
        options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
        output: Tensor = checkpoint(frozen, x, **options) if self.quantized else frozen(x)
        if merged or a is None or b is None:
            return output
        narrow, up = self.factors(x, a, b, narrow_matmul)
        return output.addmm_(narrow, up.T) if up.ndim == 2 else output.add_(narrow_matmul(narrow, up))

    def factors(self, x: Tensor, a: Tensor, b: Tensor, matmul: Matmul) -> tuple[Tensor, Tensor]:
        """The adapter adds the first, times the transpose of the second."""
        return matmul(dropout(x, self.dropout, self.training), a.to(x.dtype)), (b * self.scale).to(x.dtype)


class LoraLinear(LowRank, Linear):
    def project(self, x: Tensor) -> Tensor:
        a, b, int8 = self.lora_A, self.lora_B, self.matmul is int8_linear
        as_stored = not (self.quantized or self.export_dtype or self.transposed)
        onednn = x.is_cpu and x.dtype in ONEDNN_TYPES and (int8 or self.matmul is linear)
        # Compiled, `multiply` would copy the frozen layer's output before it adds the adapter's.
        if as_stored and onednn and torch.compiler.is_compiling() and a is not None and b is not None:
            output: Tensor = linear_plus(x, self.weight.to(x.dtype), *self.factors(x, a, b, linear), int8)
            return output
        return self.multiply(x, self.weight, linear if self.quantized else self.matmul, nn.functional.linear)


class LoraExperts(LowRank):
    def forward(self, x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
        matmul = partial(grouped_linear, counts=counts)
        return self.multiply(x, weight, matmul, matmul)


def add_adapters(model: PackedModel, cfg: LoraConfig, tokens: Sequence[int] = ()) -> None:
    """Leave only fp32 adapters to train, and the embedding's and the head's rows for `tokens`.

    Call it before the model is given memory. Matrices that are to be held in NF4 are then given none.
    """
    architecture = model.architecture
    model.requires_grad_(False)
    adapted = adapted_matrices(cfg, architecture)
    quantized = architecture.quantizable if cfg.quantize else []
    for matrix in dict.fromkeys(adapted + quantized):
        holder: Any = model.get_submodule(matrix.module)
        if matrix.experts:
            model.set_submodule(adapter_module(matrix), module := LoraExperts())
        else:
            module, holder.__class__ = holder, LoraLinear
        module.set_up(matrix, cfg, matrix in adapted)
        if matrix in quantized:
            setattr(holder, matrix.name.rpartition(".")[2], None)
    for name in architecture.tables if tokens else ():
        width = architecture.shapes[name][1]
        table = model.get_submodule(name.removesuffix(".weight"))
        table.row_changes = nn.Parameter(torch.empty(len(tokens), width, device="meta"))
    for name in adapted_tables(cfg, architecture):
        (rows, width), table = architecture.shapes[name], model.get_submodule(name.removesuffix(".weight"))
        table.table_lora_A = nn.Parameter(torch.empty(cfg.rank, width, device="meta"))
        table.table_lora_B = nn.Parameter(torch.empty(rows, cfg.rank, device="meta"))
        table.lora_scale = cfg.scale  # type: ignore[assignment]
    for table in (model.network.get_input_embeddings(), model.head) if tokens else ():
        table.register_buffer("row_ids", torch.tensor(tokens), persistent=False)
    model.train()


def init_adapters(model: PackedModel, seed: int, given: Mapping[str, Tensor] | None = None) -> None:
    """Start those that are not `given` as peft does, with random A and all else zero, on any ranks alike."""
    for name, weight in model.named_parameters():
        if given and name in given:
            fill(name, weight, given[name])
        elif weight.requires_grad:
            bound = 1 / math.sqrt(weight.shape[-1]) if name.endswith("lora_A") else 0.0
            generator = named_generator(seed, name)
            fill(name, weight, torch.empty(weight.shape).uniform_(-bound, bound, generator=generator))
