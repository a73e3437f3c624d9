"""What LoRA has trained, in peft's format and merged into the base model's weights."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from packtune.hub import is_hub_id
from packtune.model.config import LoraConfig
from packtune.model.nf4 import NF4Matrix, dequantize
from packtune.model.spec import DecoderSpec

BASE_MODEL = "base_model_name_or_path"


def adapter_config(cfg: LoraConfig, base: str, spec: DecoderSpec, tokens: Sequence[int]) -> dict[str, Any]:
    """peft's adapter_config.json."""
    tables = ["embed_tokens"] if spec.tied_embeddings else ["embed_tokens", "lm_head"]
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        BASE_MODEL: lasting_path(base),
        "r": cfg.rank,
        "lora_alpha": cfg.alpha,
        "lora_dropout": cfg.dropout,
        "target_modules": cfg.target_modules,
        "trainable_token_indices": {table: list(tokens) for table in tables} if tokens else None,
    }


def lasting_path(model: str) -> str:
    """A name for the model that does not depend on the working directory."""
    return model if is_hub_id(model) else str(Path(model).expanduser().resolve())


def trained_tokens(config: Mapping[str, Any]) -> list[int]:
    return list((config["trainable_token_indices"] or {}).get("embed_tokens", []))


def peft_tensors(
    trained: Mapping[str, Tensor], base: Mapping[str, Callable[[], Any]], config: Mapping[str, Any]
) -> dict[str, Tensor]:
    """The `trained` weights under peft's names. Whatever it calls them, peft wants tokens' rows whole."""
    tensors = {}
    for name, weight in trained.items():
        module, _, kind = name.rpartition(".")
        if kind == "row_changes":
            rows = base[f"{module}.weight"]()[:][trained_tokens(config)]
            tensors[f"base_model.model.{module}.token_adapter.trainable_tokens_delta"] = rows + weight
        else:
            tensors[f"base_model.model.{name}.weight"] = weight
    return tensors


def merge(
    name: str, weight: Tensor, trained: Mapping[str, Tensor], config: Mapping[str, Any], quantized: bool
) -> Tensor:
    """The base model's `weight` of that name, in fp32, as the trained model applied it."""
    module, weight = name.removesuffix(".weight"), weight.float()
    if quantized and module.endswith("_proj"):
        weight = dequantize(NF4Matrix(weight).parts, len(weight))
    if f"{module}.lora_A" in trained:
        a, b = (trained[f"{module}.lora_{letter}"].to(weight) for letter in "AB")
        return weight.addmm(b, a, alpha=config["lora_alpha"] / config["r"])
    if f"{module}.row_changes" in trained:
        weight = weight.clone()
        weight[trained_tokens(config)] += trained[f"{module}.row_changes"].to(weight)
    return weight
