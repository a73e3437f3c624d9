"""Merge a checkpoint's shards into a Hugging Face folder, a few tensors at a time."""

import json
import shutil
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from packtune.data.tokenizer import Tokenizer
from packtune.model.weights import base_configs, save_model
from packtune.training.atomic import drafting
from packtune.training.checkpoint import BASE, OPTIMIZER, read_checkpoint_state, shard_path


def write_base(folder: Path, model_path: str, tokenizer: Tokenizer) -> None:
    """All of a Hugging Face folder but the weights, so that a checkpoint can be exported on its own."""
    folder.mkdir()
    tokenizer.save(folder)
    for name, content in zip(
        ("config.json", "generation_config.json"), base_configs(model_path), strict=True
    ):
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")


def export_checkpoint(checkpoint: Path, folder: Path) -> None:
    """Write the model to `folder`, replacing whatever is there once it is whole."""
    state = read_checkpoint_state(checkpoint)
    parts: dict[str, list[Tensor]] = {}  # each weight's runs of rows, in order, mapped but not yet read
    for rank in range(len(state.shard_bytes)):
        shard = safe_open(shard_path(checkpoint, rank), framework="pt")
        for name in shard.keys():  # noqa: SIM118
            if not name.startswith(OPTIMIZER):
                parts.setdefault(name, []).append(shard.get_tensor(name))
    shapes = {name: torch.Size([sum(map(len, runs)), *runs[0].shape[1:]]) for name, runs in parts.items()}
    with drafting(folder) as draft:
        shutil.copytree(checkpoint / BASE, draft, dirs_exist_ok=True)
        save_model(shapes, lambda name: torch.cat(parts[name]), str(checkpoint / BASE), draft, state.stop_ids)
