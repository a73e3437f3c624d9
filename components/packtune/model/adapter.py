"""What LoRA has trained, in peft's format and merged into the base model's weights."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from packtune.errors import UserError
from packtune.hub import is_hub_id
from packtune.model.config import ADAPTABLE, LINEAR_LAYERS, LoraConfig
from packtune.model.names import transformers_name
from packtune.model.nf4 import NF4Matrix, dequantize
from packtune.model.spec import DecoderSpec
from packtune.model.weights import Weights

BASE_MODEL = "base_model_name_or_path"


def adapted_layers(cfg: LoraConfig, spec: DecoderSpec) -> list[str]:
    """The targets that the model has. The default list stands for all that can be adapted."""
    present = [name for name in ADAPTABLE if any(name in spec.matrices(kind) for kind in spec.kinds)]
    targets = [name for name in present if name in cfg.target_modules]
    if cfg.target_modules == list(LINEAR_LAYERS):
        return present
    if not targets:
        raise UserError(
            f"The model has none of {cfg.target_modules}. Set lora.target_modules from {present}."
        )
    return targets


def adapter_config(cfg: LoraConfig, base: str, spec: DecoderSpec, tokens: Sequence[int]) -> dict[str, Any]:
    """peft's adapter_config.json."""
    embedding = transformers_name("embed_tokens") if spec.pattern else "embed_tokens"
    tables = [embedding] if spec.tied_embeddings else [embedding, "lm_head"]
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        BASE_MODEL: lasting_path(base),
        "r": cfg.rank,
        "lora_alpha": cfg.alpha,
        "lora_dropout": cfg.dropout,
        "target_modules": adapted_layers(cfg, spec),
        "trainable_token_indices": {table: list(tokens) for table in tables} if tokens else None,
    }


def lasting_path(model: str) -> str:
    """A name for the model that does not depend on the working directory."""
    return model if is_hub_id(model) else str(Path(model).expanduser().resolve())


def trained_tokens(config: Mapping[str, Any]) -> list[int]:
    return list(next(iter((config["trainable_token_indices"] or {}).values()), []))


def peft_tensors(trained: dict[str, Tensor], base: Weights, config: dict[str, Any]) -> dict[str, Tensor]:
    """The `trained` weights under peft's names. Whatever it calls them, peft wants tokens' rows whole."""
    tensors = {}
    for name, weight in trained.items():
        module, _, kind = name.rpartition(".")
        if kind == "row_changes":
            rows = base[f"{module}.weight"]()[trained_tokens(config)]
            is_listed = module.endswith(tuple(config["trainable_token_indices"]))
            table = module if is_listed else transformers_name(module)
            tensors[f"base_model.model.{table}.token_adapter.trainable_tokens_delta"] = rows + weight
        else:
            tensors[f"base_model.model.{name}.weight"] = weight
    return tensors


def merge(
    name: str, weight: Tensor, trained: Mapping[str, Tensor], config: Mapping[str, Any], quantized: bool
) -> Tensor:
    """The base model's `weight` of that name, in fp32, as the trained model applied it."""
    module = name.removesuffix(".weight")
    if quantized and module.endswith("_proj"):
        weight = dequantize(NF4Matrix(weight).parts, len(weight))
    weight = weight.to(torch.float32, copy=True)
    if f"{module}.lora_A" in trained:
        a, b = (trained[f"{module}.lora_{letter}"].to(weight) for letter in "AB")
        weight.addmm_(b, a, alpha=config["lora_alpha"] / config["r"])
    if f"{module}.row_changes" in trained:
        weight[trained_tokens(config)] += trained[f"{module}.row_changes"].to(weight)
    return weight
