"""What LoRA has trained: to and from peft's format, and merged into the base model's weights."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from packtune.config.adapter_file import BASE_MODEL, WEIGHTS, read_adapter_config
from packtune.config.model import LoraConfig
from packtune.errors import UserError
from packtune.hub import is_hub_id
from packtune.kernels.nf4 import NF4Matrix
from packtune.model.architecture import Architecture, Matrix, first_names
from packtune.model.lora.adapters import adapted_matrices, adapted_tables, adapter_module, merge
from packtune.model.weights import Weights

PREFIX, TOKEN_ROWS = "base_model.model.", "token_adapter.trainable_tokens_delta"
Tensors = Mapping[str, Tensor]


def adapter_config(cfg: LoraConfig, architecture: Architecture, tokens: Sequence[int]) -> dict[str, Any]:
    """peft's adapter_config.json."""
    adapted, network = adapted_matrices(cfg, architecture), architecture.network
    modules = [matrix.module for matrix in adapted if not matrix.experts]
    experts = [matrix.name for matrix in adapted if matrix.experts]
    # peft matches the ends of names, and short ones may match a vision tower's layers too.
    short = list(dict.fromkeys(matrix.short_name for matrix in adapted if not matrix.experts))
    matched = {name for name, _ in network.named_modules() if name.rpartition(".")[2] in short}
    tables = [name.removesuffix(".weight") for name in (architecture.embedding, architecture.head)]
    tables_adapted = [module for module, _ in _tables(architecture, adapted_tables(cfg, architecture))]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        BASE_MODEL: lasting_path(architecture.path),
        "r": cfg.rank,
        "lora_alpha": cfg.alpha,
        "lora_dropout": 0.0 if experts else cfg.dropout,  # peft refuses dropout on experts.
        "fan_in_fan_out": any(matrix.transposed and not matrix.experts for matrix in adapted),
        "target_modules": (short if matched == set(modules) and not experts else modules) + tables_adapted,
        "target_parameters": experts or None,
        "trainable_token_indices": {table: list(tokens) for table in tables} if tokens else None,
    }
    extras = {"use_rslora": cfg.rslora, "ensure_weight_tying": tables_adapted and tables[0] == tables[1]}
    return config | {key: True for key, wanted in extras.items() if wanted}


def lasting_path(model: str) -> str:
    """A name for the model that does not depend on the working directory."""
    return model if is_hub_id(model) else str(Path(model).expanduser().resolve())


def trained_tokens(config: Mapping[str, Any]) -> list[int]:
    given = config.get("trainable_token_indices") or []
    return sorted({token for each in given.values() for token in each} if isinstance(given, dict) else given)


def _tables(architecture: Architecture, weights: Collection[str]) -> list[tuple[str, str]]:
    """Each module that has one of these `weights`, with the module that packtune keeps its adapter in."""
    names = [(name, first) for name, first in first_names(architecture.network).items() if first in weights]
    return [(name.removesuffix(".weight"), first.removesuffix(".weight")) for name, first in names]


def _peft_names(architecture: Architecture, experts: Collection[str]) -> Iterator[tuple[str, str, Any]]:
    """For each A and B that the model can have: peft's name, packtune's, and the matrix or "transposed"."""
    matrices, wrapped = {matrix.name: matrix for matrix in architecture.matrices}, list[str]()
    for matrix in (matrices[name] for name in reversed(architecture.shapes) if name in matrices):
        if not matrix.experts or matrix.name in experts:
            module = matrix.module + ".base_layer" * wrapped.count(matrix.module)
            # One wrapper goes around the experts' module for each weight, the last one outermost.
            wrapped += [matrix.module] * bool(matrix.experts)
            for part in ("lora_A", "lora_B"):
                yield f"{module}.{part}.weight", f"{adapter_module(matrix)}.{part}", matrix
    for module, holder in _tables(architecture, architecture.tables):
        for part, other in ("AB", "BA"):
            if f"{module}.weight" == architecture.embedding:
                yield f"{module}.lora_embedding_{other}", f"{holder}.table_lora_{part}", "transposed"
            else:
                yield f"{module}.lora_{part}.weight", f"{holder}.table_lora_{part}", None


def peft_tensors(architecture: Architecture, trained: Tensors, base_rows: Tensors) -> dict[str, Tensor]:
    """The `trained` weights under peft's names. peft wants tokens' rows whole, so `base_rows` are added."""
    tensors = {}
    for name, rows in base_rows.items():
        table = name.removesuffix(".weight")
        tensors[f"{table}.{TOKEN_ROWS}"] = rows + trained[f"{table}.row_changes"]
    for theirs, ours, kind in _peft_names(architecture, _adapters(architecture, trained)):
        if (x := trained.get(ours)) is not None:
            if x.ndim == 3:
                x = x.flatten(0, 1) if ours.endswith("A") else x.permute(1, 2, 0).flatten(1)
            tensors[theirs] = x.T if kind == "transposed" else x
    return {PREFIX + name: x.clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}


def read_adapter(folder: str, architecture: Architecture, base: Weights, tokens: list[int]) -> Tensors:
    """The reverse of `peft_tensors`, for a peft folder. `tokens` are to include those that it has trained."""
    config, saved = read_adapter_config(folder), load_file(Path(folder).expanduser() / WEIGHTS)
    left, trained = {key.removeprefix(PREFIX): x.float() for key, x in saved.items()}, dict[str, Tensor]()
    targets = tuple(f".{name}" for name in config.get("target_parameters") or ())
    experts = [matrix.name for matrix in architecture.matrices if f".{matrix.name}".endswith(targets)]

    def refuse(fault: str) -> UserError:
        remedy = "Give the model that it was trained on, or merge it with peft and use that model."
        return UserError(f"The adapter {folder} does not fit {architecture.path}: {fault}. {remedy}")

    for theirs, ours, kind in _peft_names(architecture, experts):
        if (x := left.pop(theirs, None)) is not None:
            matrix = kind if isinstance(kind, Matrix) else Matrix("", architecture.hidden_size, -1)
            x, rank, count = x.T if kind == "transposed" else x, int(config["r"]), matrix.experts or 1
            outputs = matrix.outputs if matrix.name else architecture.vocab_size
            if x.shape != ((count * rank, matrix.inputs) if ours.endswith("A") else (outputs, count * rank)):
                raise refuse(f"its {theirs} has another size")
            if matrix.experts and ours.endswith("A"):
                x = x.view(count, rank, -1)
            elif matrix.experts:
                x = x.view(-1, rank, count).permute(2, 0, 1)
            if not trained.setdefault(ours, x).equal(x):
                raise refuse("it adapts the tied embedding and head differently")
    tables = _tables(architecture, architecture.tables)
    adapts = {any(key.startswith(f"{PREFIX}{module}.lora_") for key in saved) for module, _ in tables}
    if len(architecture.tables) == 1 and len(adapts) > 1 and not config.get("ensure_weight_tying"):
        raise refuse("it adapts only one of the tied embedding and head")
    for module, holder in tables:
        table, indices = base[f"{holder}.weight"], config.get("trainable_token_indices") or []
        if tokens:
            changes = trained.setdefault(f"{holder}.row_changes", torch.zeros_like(table()[tokens].float()))
        if (rows := left.pop(f"{module}.{TOKEN_ROWS}", None)) is not None:
            if isinstance(indices, dict):
                indices = next(ids for key, ids in indices.items() if holder.endswith(key) or key in module)
            changes[[tokens.index(token) for token in indices]] = rows - table()[indices].float()
        for key in (f"{module}.base_layer.weight", f"{module}.weight"):  # peft saves these, even unchanged.
            if key in left and left[key].bfloat16().equal(table().bfloat16()):
                del left[key]
    if left or not trained:
        raise refuse(f"packtune has no place for its {min(left, default='tensors')}")
    return trained


def _adapters(architecture: Architecture, trained: Tensors) -> dict[str, tuple[Matrix, Tensor, Tensor]]:
    """By name, each adapted matrix or table with its A and B."""
    keys = {m: f"{adapter_module(m)}.lora_" for m in architecture.matrices}
    tables = architecture.tables
    keys |= {Matrix(name, 0, 0): name.replace("weight", "table_lora_") for name in tables}
    return {m.name: (m, trained[f"{k}A"], trained[f"{k}B"]) for m, k in keys.items() if f"{k}A" in trained}


def merged_weights(
    architecture: Architecture, base: Weights, trained: Tensors, config: Mapping[str, Any], quantized: bool
) -> Weights:
    """The `base` weights that training has changed, in fp32, as the trained model applied them."""
    device, tokens = "cuda" if torch.cuda.is_available() else "cpu", trained_tokens(config)
    scale = LoraConfig(config["r"], config["lora_alpha"], rslora=bool(config.get("use_rslora"))).scale
    adapters = _adapters(architecture, trained)
    in_nf4 = {matrix.name for matrix in architecture.quantizable if quantized}
    tables = architecture.tables if tokens else set()

    def changed(name: str) -> Tensor:
        weight = NF4Matrix(base[name]().to(device)).decoded() if name in in_nf4 else base[name]().to(device)
        if name in tables:
            changes = trained[name.replace("weight", "row_changes")].to(device)
            weight = weight.float().index_add(0, torch.tensor(tokens, device=device), changes)
        return merge(weight, *adapters[name], scale) if name in adapters else weight

    return {name: partial(changed, name) for name in {*adapters, *in_nf4, *tables}}
