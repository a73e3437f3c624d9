"""Settings for the optimizer, the loop and what it leaves behind."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass
class OptimizerConfig:
    lr: float = 2e-5
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    eps: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float | None = 1.0
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup: float = 0.03  # below 1, a share of the run; from 1, a number of steps


@dataclass
class TrainConfig:
    epochs: int = 1
    steps: int | None = None
    seed: int = 0
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    compile: bool | None = None  # unset: on where it pays
    deterministic: bool = False
    activation_checkpointing: bool = False
    eval_every: int | None = None


@dataclass
class ParallelConfig:
    replicas: int = 1


@dataclass
class CheckpointConfig:
    every: int | None = None
    keep: int = 2


@dataclass
class LogConfig:
    tensorboard: bool = False
    wandb_project: str | None = None
