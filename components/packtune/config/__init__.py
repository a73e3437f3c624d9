"""Each recipe's config class: the whole tree of a run's settings."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, Self

from packtune.config.adapter_file import own_tokenizer, refuse_merged
from packtune.config.batch import BatchConfig
from packtune.config.data import DataConfig, TokenizerConfig
from packtune.config.model import LoraConfig, ModelConfig, OptionalLoraConfig, TeacherConfig
from packtune.config.training import (
    CheckpointConfig,
    DivergenceConfig,
    ExportConfig,
    LogConfig,
    OptimizerConfig,
    OptionalRateConfig,
    ParallelConfig,
    PreferenceConfig,
    TrainConfig,
)
from packtune.errors import UserError

PRETRAIN_LENGTH = 2048


@dataclass
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    data: DataConfig = field(default_factory=DataConfig)
    batch: BatchConfig = field(default_factory=BatchConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    export: ExportConfig = field(default_factory=ExportConfig)
    log: LogConfig = field(default_factory=LogConfig)
    output_dir: str | None = None

    default_max_length: ClassVar[int | None] = None
    teaches_tokens: ClassVar[bool] = True  # whether a template's untrained tokens get a learning-rate boost

    def __post_init__(self) -> None:
        self.tokenizer.path = self.tokenizer.path or self.model.path

    @property
    def adapters(self) -> LoraConfig | None:
        """The settings for LoRA, if the run trains adapters."""
        return None

    def for_context(self, context: int | None) -> Self:
        """A copy in which an unset `data.max_length` has its default for a model with this context."""
        default = min(filter(None, (context, self.default_max_length)), default=None)
        return replace(self, data=replace(self.data, max_length=self.data.max_length or default))


@dataclass
class PretrainConfig(Config):
    # A hundredth of a large corpus would take hours to evaluate on.
    data: DataConfig = field(default_factory=lambda: DataConfig(eval_tokens=1_000_000))
    batch: BatchConfig = field(default_factory=lambda: BatchConfig(tokens=65_536))
    optimizer: OptimizerConfig = field(
        default_factory=lambda: OptimizerConfig(lr=3e-4, betas=[0.9, 0.95], weight_decay=0.1)
    )
    recipe: Literal["pretrain"] = "pretrain"  # tells the tools, which name no recipe, to take these defaults

    default_max_length: ClassVar[int | None] = PRETRAIN_LENGTH
    teaches_tokens: ClassVar[bool] = False


@dataclass
class ConfigWithLora(Config):
    optimizer: OptimizerConfig = field(default_factory=lambda: OptimizerConfig(lr=5e-4))
    lora: LoraConfig = field(default_factory=LoraConfig)

    def __post_init__(self) -> None:
        if self.lora.adapter:
            self.tokenizer.path = self.tokenizer.path or own_tokenizer(self.lora.adapter)
            refuse_merged(self.model.path, self.lora.adapter)
        super().__post_init__()
        if self.train.qat and (self.lora.quantize or self.lora.dropout):
            raise UserError("train.qat merges adapters into the matrices. Unset lora.quantize and dropout.")
        if self.adapters and self.model.init == "random":
            raise UserError("LoRA adapts pretrained weights. Remove model.init=random, or run full_sft.")
        if self.lora.quantize and self.train.float8:
            raise UserError(
                "4-bit weights cannot be multiplied in float8. Unset train.float8 or lora.quantize."
            )
        if self.lora.dropout:  # Samples that shared a prefix would share its noise too.
            self.batch.share_prefixes = False

    @property
    def adapters(self) -> LoraConfig | None:
        return self.lora if self.lora.rank else None


@dataclass
class _ConfigWithOptionalLora(ConfigWithLora):
    optimizer: OptionalRateConfig = field(default_factory=OptionalRateConfig)
    lora: OptionalLoraConfig = field(default_factory=OptionalLoraConfig)

    default_lrs: ClassVar[tuple[float, float]] = 2e-5, 5e-4  # for all weights, and for adapters

    def __post_init__(self) -> None:
        super().__post_init__()
        self.optimizer.lr = self.optimizer.lr or self.default_lrs[bool(self.adapters)]
        self.optimizer.__post_init__()


@dataclass
class DpoConfig(_ConfigWithOptionalLora):
    data: DataConfig = field(default_factory=lambda: DataConfig(drop_long_sequences=True))
    dpo: PreferenceConfig = field(default_factory=PreferenceConfig)

    default_lrs: ClassVar[tuple[float, float]] = 1e-6, 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model.init == "random":
            raise UserError("DPO goes on from a trained model. Remove model.init=random.")
        if self.data.train_on == "all":
            raise UserError("DPO compares answers, and trains no prompt. Remove data.train_on=all.")


@dataclass
class DistillConfig(_ConfigWithOptionalLora):
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    distill: DivergenceConfig = field(default_factory=DivergenceConfig)
