"""Load what a user names to look at: a model, a run, a checkpoint or an adapter."""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from packtune.config import adapter_file
from packtune.config.model_file import read_generation_config
from packtune.errors import UserError
from packtune.kernels.device import compute_dtype
from packtune.model import Architecture, PackedModel, read_architecture
from packtune.model.check import check_model
from packtune.model.lora import peft
from packtune.model.weights import Weights, load_weights, open_weights
from packtune.model.weights.vocabulary import grow_vocabulary
from packtune.training.run.checkpoint import STATE, find_checkpoint
from packtune.training.run.export import TEMPLATE_OPTIONS, Export, holds_model
from packtune.training.run.resume import RECORD


class Result(NamedTuple):
    architecture: Architecture
    weights: Weights
    tokenizer: str  # the folder or hub id that has it, and the stop tokens

    @property
    def stop_ids(self) -> list[int]:
        return list(read_generation_config(self.tokenizer, self.architecture.config)["eos_token_id"])

    @property
    def template_options(self) -> dict[str, Any]:
        options = read_generation_config(self.tokenizer, self.architecture.config).get(TEMPLATE_OPTIONS)
        return options if isinstance(options, dict) else {}

    def load(self, precision: str, device: torch.device) -> PackedModel:
        """With "auto", weights that are fp32 are computed with as they are."""
        is_fp32 = precision == "auto" and self.weights[self.architecture.embedding]().dtype == torch.float32
        dtype = compute_dtype("fp32" if is_fp32 else precision, device)
        model = PackedModel(self.architecture, dtype).materialize(device).requires_grad_(False)
        load_weights(model, self.weights)
        check_model(model)
        return model.eval()


def open_result(path: str, base: str | None = None) -> Result:
    """A run stands for its `model/`, or until it ends for its last checkpoint. `base` is an adapter's."""
    folder = Path(path).expanduser()
    if (folder / RECORD).exists() and holds_model(folder / "model"):
        path = str(folder / "model")
    elif (folder / RECORD).exists() or (folder / STATE).exists():
        export = Export(find_checkpoint(folder), base)
        return Result(export.architecture, export.weights(), str(export.base))
    elif (folder / adapter_file.CONFIG).exists():
        return _with_adapter(path, base or adapter_file.base_model(path))
    if base:
        raise UserError(f"--base is for an adapter, and {path} is a whole model. Leave it out.")
    architecture = read_architecture(path)
    return Result(architecture, open_weights(architecture, path), path)


def _with_adapter(folder: str, base: str) -> Result:
    adapter_file.refuse_merged(base, folder)
    tokens = peft.trained_tokens(config := adapter_file.read_adapter_config(folder))
    architecture = grow_vocabulary(read_architecture(base), 1 + max(tokens, default=0))
    weights = open_weights(architecture, base)
    trained = peft.read_adapter(folder, architecture, weights, tokens)
    merged = peft.merged_weights(architecture, weights, trained, config, quantized=False)
    return Result(architecture, weights | merged, adapter_file.own_tokenizer(folder) or base)
