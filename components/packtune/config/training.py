"""Settings for the optimizer, the loop and what it leaves behind."""

import re
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Literal

from packtune.errors import LARGEST, UserError, require_positive

Backend = Literal[
    "auto", "flash-attn-4", "flash-attn-3", "flash-attn-2", "varlen_attn", "triton", "per-document"
]
Period = int | str | None  # a number of steps, or of epochs, as in "epoch" and "0.25epoch"


def epochs_in(period: str) -> Fraction:
    """0 if the text gives no number of epochs."""
    match = re.fullmatch(r"(\d{0,9}\.?\d{1,9})? ?epochs?", period)
    return Fraction(match[1] or 1) if match else Fraction(0)


def _require_period(section: str, **periods: Period) -> None:
    for name, period in periods.items():
        if not isinstance(period, str):
            require_positive(section, **{name: period})
        elif not epochs_in(period):
            raise UserError(f"{section}.{name} must be steps, epoch, or such as 0.25epoch, not {period!r}.")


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
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"  # wsd: warm-up, stable, decay
    warmup: float = 0.03  # below 1, a share of the run; from 1, a number of steps
    decay: float = 0.2  # the length of wsd's last phase, likewise
    min_lr: float = 0.0  # what the schedule decays to
    state: Literal["full", "8bit"] = "full"  # full: the moments have their weight's type

    def __post_init__(self) -> None:
        require_positive("optimizer", lr=self.lr, eps=self.eps, max_grad_norm=self.max_grad_norm)
        _require_up_to("optimizer", LARGEST, weight_decay=self.weight_decay, warmup=self.warmup)
        _require_up_to("optimizer", self.lr or LARGEST, min_lr=self.min_lr)
        require_positive("optimizer", decay=self.decay)
        if self.decay != OptimizerConfig.decay and self.schedule != "wsd":
            raise UserError("optimizer.decay is for optimizer.schedule=wsd. Set that, or remove it.")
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
    epochs: float = 1
    steps: int | None = None  # when set, decides the run's length
    seed: int = 0
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    bf16_weights: bool = False  # keep the trained weights in bf16, and round their updates stochastically
    float8: bool = False  # for the layers' matmuls
    qat: Literal["int4", "int8"] | None = None  # train through quantized matrices, and export those
    freeze: list[str] = field(default_factory=list)  # globs for the weights that stay as they are
    branch_from: str | None = None  # another run's checkpoint, whose weights and optimizer state to take
    compile: bool | None = None  # unset: on where it pays
    fused: bool = True  # on a GPU: single kernels for norms, RoPE, gates, the softmax, NF4 and AdamW
    attention: Backend = "auto"  # the one to try first
    memory_gb: float | None = None  # each rank's, in place of the device's own figure
    deterministic: bool = False
    activation_checkpointing: bool | None = None  # unset: as few layers as memory demands
    eval_every: Period = None  # the start and the end are always evaluated
    patience: int | None = None  # evaluations without a new best, after which the run ends

    def __post_init__(self) -> None:
        require_positive("train", 10**6, epochs=self.epochs)
        require_positive("train", steps=self.steps, patience=self.patience, memory_gb=self.memory_gb)
        _require_period("train", eval_every=self.eval_every)
        if self.patience and not self.eval_every:
            raise UserError("train.patience counts evaluations. Set train.eval_every too.")
        if self.qat and self.float8:
            raise UserError("train.qat and train.float8 each round the matrices their own way. Unset one.")
        if not 0 <= self.seed < 2**32:
            raise UserError(f"train.seed must be from 0 to {2**32 - 1}, not {self.seed}.")


@dataclass
class ParallelConfig:
    replicas: int = 1  # copies of the model, each sharded over ranks / replicas
    reduce_once: bool | None = None  # hold whole gradients until the last microbatch; unset: if they fit
    stages: int = 1  # ranks in one pipeline

    def __post_init__(self) -> None:
        require_positive("parallel", replicas=self.replicas, stages=self.stages)

    def require_ranks(self, ranks: int) -> None:
        if ranks % (self.replicas * self.stages):
            sizes = {"replicas": self.replicas, "stages": self.stages}
            given = [f"parallel.{key} is {n}" for key, n in sizes.items() if n > 1]
            what = "Their product" if given[1:] else "It"
            raise UserError(f"{' and '.join(given)}. {what} must divide the number of ranks, {ranks}.")


@dataclass
class CheckpointConfig:
    every: Period = None
    minutes: float | None = 15.0  # longest time without a checkpoint
    keep: int = 2

    def __post_init__(self) -> None:
        require_positive("checkpoint", minutes=self.minutes, keep=self.keep)
        _require_period("checkpoint", every=self.every)


@dataclass
class ExportConfig:
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = "auto"  # auto: the base model's


@dataclass
class LogConfig:
    tensorboard: bool = False
    wandb_project: str | None = None
    samples: int = 0  # held-out prompts to answer at each evaluation

    def __post_init__(self) -> None:
        _require_up_to("log", 1000, samples=self.samples)
