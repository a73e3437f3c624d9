"""Settings for the model."""

from dataclasses import dataclass
from typing import Literal

from omegaconf import MISSING


@dataclass
class ModelConfig:
    path: str = MISSING  # hub id or folder
    init: Literal["pretrained", "random"] = "pretrained"
