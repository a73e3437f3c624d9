"""The whole tree of a run's settings. Each section stands beside the code that reads it."""

from dataclasses import dataclass, field

from packtune.data.config import DataConfig, TokenizerConfig
from packtune.model.config import ModelConfig
from packtune.packing.config import BatchConfig
from packtune.training.config import CheckpointConfig, LogConfig, OptimizerConfig, ParallelConfig, TrainConfig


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
    log: LogConfig = field(default_factory=LogConfig)
    output_dir: str | None = None

    def __post_init__(self) -> None:
        self.tokenizer.path = self.tokenizer.path or self.model.path
