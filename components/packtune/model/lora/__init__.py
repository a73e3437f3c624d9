"""LoRA and QLoRA: low-rank adapters beside a frozen model's matrices, in peft's format."""

from packtune.model.lora.adapters import (
    LowRank,
    adapted_matrices,
    adapted_tables,
    add_adapters,
    init_adapters,
)

__all__ = ["LowRank", "adapted_matrices", "adapted_tables", "add_adapters", "init_adapters"]
