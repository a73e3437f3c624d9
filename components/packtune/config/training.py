"""Settings for the optimizer, the loop and what it leaves behind."""

from dataclasses import dataclass, field
from typing import Literal

from packtune.errors import LARGEST, UserError, require_positive

Backend = Literal["auto", "flash-attn-4", "flash-attn-3", "flash-attn-2", "varlen_attn", "per-document"]


def _require_up_to(section: str, most: float, **values: float) -> None:
    for name, value in values.items():
        if not 0 <= value <= most:
            raise UserError(f"{section}.{name} must be 0 or more and at most {most:,}, not {value}.")


@dataclass
class OptimizerConfig:
    lr: float = 2e-5
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    eps: float = 1e-8
    weight_decay: float = 0.0  # never applied to norms and biases
    max_grad_norm: float | None = 1.0  # null: no clipping
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup: float = 0.03  # below 1, a share of the run; from 1, a number of steps
    state: Literal["full", "8bit"] = "full"  # full: the moments have their weight's type

    def __post_init__(self) -> None:
        require_positive("optimizer", lr=self.lr, eps=self.eps, max_grad_norm=self.max_grad_norm)
        _require_up_to("optimizer", LARGEST, weight_decay=self.weight_decay, warmup=self.warmup)
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise UserError(f"optimizer.betas must be two numbers from 0 to below 1, not {self.betas}.")


@dataclass
class OptionalRateConfig(OptimizerConfig):
    lr: float | None = None  # type: ignore[assignment]  # unset: the recipe's, for all weights or for adapters


@dataclass
class PreferenceConfig:
    loss: Literal["sigmoid", "ipo", "simpo", "orpo"] = "sigmoid"
    beta: float = 0.1
    label_smoothing: float = 0.0  # the share of pairs that are taken to be the wrong way round
    margin: float = 0.5  # by which SimPO wants the chosen answer to lead
    cross_entropy: float = 0.0  # this many times the chosen answer's mean cross-entropy is added

    def __post_init__(self) -> None:
        require_positive("dpo", beta=self.beta)
        _require_up_to("dpo", LARGEST, margin=self.margin, cross_entropy=self.cross_entropy)
        _require_up_to("dpo", 0.5, label_smoothing=self.label_smoothing)
        if self.label_smoothing and self.loss in ("ipo", "orpo"):
            raise UserError(f"dpo.loss={self.loss} has no label smoothing. Unset dpo.label_smoothing.")

    @property
    def has_reference(self) -> bool:
        return self.loss not in ("simpo", "orpo")


@dataclass
class DivergenceConfig:
    kl: Literal["forward", "reverse"] = "forward"  # KL(teacher, student), or KL(student, teacher)
    temperature: float = 1.0
    cross_entropy: float = 0.0  # its share of the loss; the KL has the rest

    def __post_init__(self) -> None:
        require_positive("distill", 100, temperature=self.temperature)
        _require_up_to("distill", 1, cross_entropy=self.cross_entropy)


@dataclass
class TrainConfig:
    epochs: int = 1
    steps: int | None = None  # when set, decides the run's length
    seed: int = 0
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    bf16_weights: bool = False  # keep the trained weights in bf16, and round their updates stochastically
    float8: bool = False  # for the layers' matrix products
    compile: bool | None = None  # unset: on where it pays
    fused: bool = True  # on a GPU: single kernels for norms, RoPE, gates, the softmax, NF4 and AdamW
    attention: Backend = "auto"  # the one to try first
    memory_gb: float | None = None  # each rank's, in place of the device's own figure
    deterministic: bool = False
    activation_checkpointing: bool | None = None  # unset: as few layers as memory demands
    eval_every: int | None = None  # steps; the start and the end are always evaluated

    def __post_init__(self) -> None:
        require_positive("train", 10**6, epochs=self.epochs)
        require_positive("train", steps=self.steps, eval_every=self.eval_every, memory_gb=self.memory_gb)
        if not 0 <= self.seed < 2**32:
            raise UserError(f"train.seed must be from 0 to {2**32 - 1}, not {self.seed}.")


@dataclass
class ParallelConfig:
    replicas: int = 1  # copies of the model, each sharded over ranks / replicas
    reduce_once: bool | None = None  # hold whole gradients until the last microbatch; unset: if they fit

    def __post_init__(self) -> None:
        require_positive("parallel", replicas=self.replicas)


@dataclass
class CheckpointConfig:
    every: int | None = None  # steps
    minutes: float | None = 15.0  # longest time without a checkpoint
    keep: int = 2

    def __post_init__(self) -> None:
        require_positive("checkpoint", every=self.every, minutes=self.minutes, keep=self.keep)


@dataclass
class ExportConfig:
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = "auto"  # auto: the base model's


@dataclass
class LogConfig:
    tensorboard: bool = False
    wandb_project: str | None = None
