"""Settings for the model."""

import math
from dataclasses import dataclass, field
from typing import Literal

from omegaconf import MISSING

from packtune.config.adapter_file import adapter_settings
from packtune.errors import UserError, require_positive

ALL_LINEAR = "all-linear"
LLAMA_LINEAR = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
TABLES = {"embed_tokens", "lm_head"}  # stand for the embedding and the head, whatever a model calls them


@dataclass
class ModelConfig:
    path: str = MISSING  # hub id or folder
    init: Literal["pretrained", "random"] = "pretrained"


@dataclass
class LoraConfig:
    rank: int = 16
    alpha: float = 32.0  # an adapter's output is scaled by alpha / rank
    dropout: float = 0.0
    target_modules: list[str] = field(default_factory=lambda: [ALL_LINEAR])
    quantize: Literal["nf4"] | None = None
    rslora: bool = False  # scale by alpha / sqrt(rank) instead
    adapter: str | None = None  # a peft folder to go on from, which brings its rank, scale and targets

    def __post_init__(self) -> None:
        for key, own in adapter_settings(self.adapter).items() if self.adapter else ():
            if (given := getattr(self, key)) in (None, getattr(LoraConfig(), key)):
                setattr(self, key, own)
            elif given != own and key != "target_modules":
                raise UserError(f"lora.{key} is {given}, but {self.adapter} has {own}. Remove lora.{key}.")
        require_positive("lora", 2**14, rank=self.rank)
        require_positive("lora", alpha=self.alpha)
        if not 0 <= self.dropout < 1:
            raise UserError(f"lora.dropout must be from 0 to below 1, not {self.dropout}.")
        if not self.target_modules:
            raise UserError(f"lora.target_modules must name some linear layers, or be [{ALL_LINEAR}].")
        # Llama's seven stand for all, since people name them whatever the model calls its own.
        names, tables = set(self.target_modules) - TABLES, set(self.target_modules) & TABLES
        names = {ALL_LINEAR} if ALL_LINEAR in names or names == LLAMA_LINEAR else names
        self.target_modules = sorted(names | tables)

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)


@dataclass
class OptionalLoraConfig(LoraConfig):
    rank: int | None = None  # type: ignore[assignment]  # unset: all weights are trained

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.rank and vars(self) != vars(LoraConfig()) | {"rank": None}:
            raise UserError("A lora key is set, but lora.rank is not. Set it to train adapters.")


@dataclass
class TeacherConfig:
    path: str = MISSING  # hub id or folder
    quantize: Literal["nf4"] | None = None

    @property
    def frozen(self) -> LoraConfig:
        """A teacher is held as LoRA holds its base model, with no adapter."""
        lora = LoraConfig(quantize=self.quantize)
        lora.target_modules = []
        return lora
