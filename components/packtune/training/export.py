"""Merge a checkpoint's shards into a Hugging Face folder, a few tensors at a time."""

import json
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from packtune.data.tokenizer import Tokenizer
from packtune.errors import UserError
from packtune.hub import is_hub_id
from packtune.model.adapter import BASE_MODEL, lasting_path, merge, peft_tensors, trained_tokens
from packtune.model.spec import read_spec
from packtune.model.weights import base_configs, open_weights, save_model, weight_shapes
from packtune.training.atomic import drafting
from packtune.training.checkpoint import BASE, OPTIMIZER, read_checkpoint_state, shard_path
from packtune.training.identity import BASE_WEIGHTS, weights_digest
from packtune.training.state import RunState


def write_base(folder: Path, model_path: str, tokenizer: Tokenizer) -> None:
    """All of a Hugging Face folder but the weights, so that a checkpoint can be exported on its own."""
    folder.mkdir()
    tokenizer.save(folder)
    for name, content in zip(
        ("config.json", "generation_config.json"), base_configs(model_path), strict=True
    ):
        _write_json(folder / name, content)


def export_checkpoint(
    checkpoint: Path, folder: Path, adapter_folder: Path | None = None, base: str | None = None
) -> None:
    """Write the model to `folder`, replacing whatever is there once it is whole.

    A LoRA checkpoint is merged into the `base` model, by default the one that it names. Its adapter goes to
    `adapter_folder`, by default inside `folder`.
    """
    state = read_checkpoint_state(checkpoint)
    parts: dict[str, list[Tensor]] = {}  # each weight's runs of rows, in order, mapped but not yet read
    for rank in range(len(state.shard_bytes)):
        shard = safe_open(shard_path(checkpoint, rank), framework="pt")
        for name in shard.keys():  # noqa: SIM118
            if not name.startswith(OPTIMIZER):
                parts.setdefault(name, []).append(shard.get_tensor(name))
    if state.adapter:
        config = {**state.adapter, BASE_MODEL: lasting_path(base or state.adapter[BASE_MODEL])}
        trained = {name: torch.cat(runs).float() for name, runs in parts.items()}
        _export_lora(checkpoint, state, config, trained, folder, adapter_folder or folder / "adapter")
    else:
        shapes = {name: torch.Size([sum(map(len, runs)), *runs[0].shape[1:]]) for name, runs in parts.items()}
        _write_model(checkpoint, state, shapes, lambda name: torch.cat(parts[name]), folder)


def _export_lora(
    checkpoint: Path,
    state: RunState,
    config: dict[str, Any],
    trained: dict[str, Tensor],
    folder: Path,
    adapter_folder: Path,
) -> None:
    base, quantized = config[BASE_MODEL], bool(state.identity["lora.quantize"])
    if not (is_hub_id(base) or Path(base).is_dir()) or weights_digest(base) != state.identity[BASE_WEIGHTS]:
        raise UserError(f"{base} does not hold the weights that {checkpoint} adapts. Name them with --base.")
    spec = read_spec(base)
    spec = replace(spec, vocab_size=1 + max([spec.vocab_size - 1, *trained_tokens(config)]))
    stored, device = open_weights(spec, base), "cuda" if torch.cuda.is_available() else "cpu"

    def merged(name: str) -> Tensor:
        return merge(name, stored[name]()[:].to(device), trained, config, quantized)

    _write_model(checkpoint, state, weight_shapes(spec), merged, folder)
    with drafting(adapter_folder) as draft:
        # With a config.json, transformers would take the folder for a whole model.
        shutil.copytree(
            checkpoint / BASE, draft, ignore=shutil.ignore_patterns("config.json"), dirs_exist_ok=True
        )
        shutil.copy(folder / "generation_config.json", draft)
        save_file(
            peft_tensors(trained, stored, config), draft / "adapter_model.safetensors", {"format": "pt"}
        )
        _write_json(draft / "adapter_config.json", config)


def _write_model(
    checkpoint: Path,
    state: RunState,
    shapes: dict[str, torch.Size],
    read: Callable[[str], Tensor],
    folder: Path,
) -> None:
    with drafting(folder) as draft:
        shutil.copytree(checkpoint / BASE, draft, dirs_exist_ok=True)
        save_model(shapes, read, str(checkpoint / BASE), draft, state.stop_ids)


def _write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n")
