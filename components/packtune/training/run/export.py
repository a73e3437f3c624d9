"""Merge a checkpoint's shards into a Hugging Face folder, a few tensors at a time."""

import copy
import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from packtune.atomic import link_or_copy, updating
from packtune.config.adapter_file import BASE_MODEL, CONFIG, WEIGHTS
from packtune.config.model_file import read_generation_config, text_section
from packtune.errors import UserError
from packtune.hub import INDEX, SINGLE, model_folder
from packtune.model import Architecture, read_architecture
from packtune.model.lora import peft
from packtune.model.weights import Weights, base_tensors, open_weights, quantized, save
from packtune.model.weights.stored import Layout
from packtune.model.weights.vocabulary import grow_vocabulary
from packtune.training.run import checkpoint as files
from packtune.training.run.base_digest import BASE_WEIGHTS, base_digest, has_weights
from packtune.training.run.card import write_card
from packtune.training.run.checkpoint import BASE, STATE, SavedTensors, verify_checkpoint
from packtune.training.setup import Setup
from packtune.training.state import RunState, read_state

# In base/: the layout of the base model's tensors, with the untrained ones; its rows of LoRA's new tokens.
LAYOUT, TOKEN_ROWS = "passthrough.safetensors", "token_rows.safetensors"

TEMPLATE_OPTIONS = "chat_template_kwargs"  # in generation_config.json, for `packtune generate`
_updating_model = partial(updating, entry_points=(SINGLE, INDEX), outdated="model-?????-of-?????.safetensors")


class BaseNotFoundError(UserError):
    """A LoRA checkpoint cannot be merged, since its base model is missing or has changed."""


def holds_model(folder: Path) -> bool:
    return (folder / SINGLE).exists() or (folder / INDEX).exists()


def write_base(folder: Path, setup: Setup, adapter: dict[str, Any] | None) -> None:
    """Read, check and write all that an export needs besides the trained weights."""
    cfg, path, architecture = setup.cfg, setup.cfg.model.path, setup.architecture
    folder.mkdir()
    # A processor reads chat_template.json before any other template.
    patterns = ["*processor_config.json", *["chat_template.json"] * (not cfg.tokenizer.chat_template)]
    for file in (file for pattern in patterns for file in model_folder(path, patterns).glob(pattern)):
        shutil.copyfile(file, folder / file.name)
    setup.tokenizer.save(folder)
    save.write_json(folder / "config.json", architecture.config)
    generation = read_generation_config(path, architecture.config)
    if (options := setup.template_options()) or TEMPLATE_OPTIONS in generation:
        generation[TEMPLATE_OPTIONS] = options
    save.write_json(folder / "generation_config.json", generation)
    if cfg.model.init == "pretrained" and has_weights(path):
        save.write_layout(folder / LAYOUT, architecture, base_tensors(architecture, path), not adapter)
    else:
        save.config_dtype(architecture.config)
    if adapter and (tokens := peft.trained_tokens(adapter)):
        save_file(_token_rows(architecture, open_weights(architecture, path), tokens), folder / TOKEN_ROWS)


def export_checkpoint(checkpoint: Path, folder: Path, base: str | None = None, dtype: str = "") -> None:
    """Write the model into `folder`, by default in the run's `export.dtype`.

    A LoRA checkpoint is merged into `base`, by default the model that it names, and leaves `adapter/` too.
    """
    export = Export(checkpoint, base)
    with _updating_model(folder) as draft:
        export.write_model(draft, dtype)
        export.write_adapter(draft / "adapter")
    write_card(folder, export.state, export.run)


def export_run(checkpoint: Path, output_dir: Path, base: str) -> RunState:
    """Write a run's `model/` and any `best/`. Any `adapter/` comes first, since it needs no base model."""
    export, best = Export(checkpoint, base), output_dir / "best"
    state, written = export.state, [output_dir / "model"]
    # An earlier one may have stayed for a user's files. A later one is from before a kill.
    bests = files.list_checkpoints(output_dir, "best", state.best_step)
    is_best = bests and state.best_step == state.step
    if export.adapter:
        with updating(output_dir / "adapter", (WEIGHTS,), outdated=WEIGHTS) as draft:
            export.write_adapter(draft)
        write_card(output_dir / "adapter", state, output_dir)
    with _updating_model(output_dir / "model") as draft:
        export.write_model(draft)
        if is_best:  # The two then share their weights' files.
            with _updating_model(best) as twin:
                shutil.copytree(draft, twin, copy_function=link_or_copy, dirs_exist_ok=True)
                export.write_adapter(twin / "adapter")
            written.append(best)
    for folder in written:
        write_card(folder, state, output_dir)
    if bests and not is_best:
        export_checkpoint(bests[0], best, base)
        kept = read_state(bests[0] / STATE)
        state = replace(state, best_step=kept.step, best_loss=kept.best_loss)
    if not state.identity.get("train.qat"):  # Only its checkpoint can be exported as floats.
        files.prune(bests)
    return state


class Export:
    """A checkpoint that has passed its checksums."""

    def __init__(self, checkpoint: Path, base_model: str | None) -> None:
        self.state, self.base = verify_checkpoint(checkpoint), checkpoint / BASE
        self.run = checkpoint.absolute().parent.parent
        self.saved, architecture = SavedTensors(checkpoint), read_architecture(str(self.base))
        self.adapter = dict(self.state.adapter or {})
        if self.adapter:
            self.adapter |= {BASE_MODEL: peft.lasting_path(base_model)} if base_model else {}
            vocab_size = 1 + max(peft.trained_tokens(self.adapter), default=0)
        else:
            vocab_size = self.saved.shape(architecture.embedding)[0]
        self.architecture = grow_vocabulary(architecture, vocab_size)

    def write_model(self, folder: Path, dtype: str = "") -> None:
        """With a `dtype`, a run with train.qat gives its quantized values as floats."""
        qat = None if dtype else self.state.identity.get("train.qat")
        stored, trained, dtypes = self._parts(dtype, dequantized=not qat)
        save.save_weights(folder, self.architecture, stored, trained, dtypes, qat)
        stops = self._copy_base(folder)
        config = _exported_config(self.architecture, dtypes[self.architecture.embedding], stops)
        if qat:
            config["quantization_config"] = quantized.quantization_config(self.architecture, qat)
        save.write_json(folder / "config.json", config)

    def weights(self) -> Weights:
        """The values that `write_model` would write."""
        _, trained, dtypes = self._parts("", dequantized=True)
        weights = self._base_weights() if self.adapter else {n: partial(self.saved.read, n) for n in dtypes}
        return {
            name: partial(_exported, name, trained.get(name, read), dtypes[name])
            for name, read in weights.items()
        }

    def _parts(self, dtype: str, dequantized: bool) -> tuple[Layout, Weights, dict[str, torch.dtype]]:
        """The base model's tensors, the weights to write in place of some, and the dtypes to write."""
        architecture, identity, layout = self.architecture, self.state.identity, self.base / LAYOUT
        kind = identity.get("train.qat")
        coded = [matrix.name for matrix in quantized.quantized_matrices(architecture)] if kind else []
        if self.adapter:
            base, in_nf4 = self._base_weights(), bool(identity.get("lora.quantize"))
            stored = base_tensors(architecture, self.adapter[BASE_MODEL])
            trained = {name: base[name] for name in coded}
            trained |= peft.merged_weights(architecture, base, self._adapters(), self.adapter, in_nf4)
        else:
            stored, trained = save.read_layout(layout, architecture), {}
        own = save.export_dtypes(architecture, stored, str(identity.get("export.dtype")))
        dtypes = save.export_dtypes(architecture, stored, dtype) if dtype else own
        # Buffers are taken from the base model, since the run may have held them in fewer bits.
        buffers = dict(architecture.network.named_buffers()) if layout.exists() else {}
        for name in () if self.adapter else self.saved.weights - buffers.keys():
            is_bf16 = own.get(name) == dtypes.get(name) == torch.bfloat16
            trained[name] = partial(self.saved.read_stored if is_bf16 else self.saved.read, name)

        def values(name: str, read: Callable[[], torch.Tensor]) -> Any:
            return quantized.quantize(_exported(name, read, own[name]), str(kind)).dequantize()

        trained |= {name: partial(values, name, trained[name]) for name in coded if dequantized}
        return stored, trained, dtypes

    def write_adapter(self, folder: Path) -> None:
        if not self.adapter:
            return
        rows = {}
        if (self.base / TOKEN_ROWS).exists():
            rows = load_file(self.base / TOKEN_ROWS)
        elif tokens := peft.trained_tokens(self.adapter):  # Format 1 did not keep them.
            rows = _token_rows(self.architecture, self._base_weights(), tokens)
        self._copy_base(folder)
        save.write_json(folder / CONFIG, self.adapter)
        tensors = peft.peft_tensors(self.architecture, self._adapters(), rows)
        save_file(tensors, folder / WEIGHTS, {"format": "pt"})

    def _copy_base(self, folder: Path) -> list[int]:
        """Write the tokenizer, the processor and generation_config.json. Returns the stop tokens."""
        # With a config.json, transformers would take an adapter's folder for a whole model.
        ignored = shutil.ignore_patterns("config.json", "*.safetensors")
        shutil.copytree(self.base, folder, ignore=ignored, dirs_exist_ok=True)
        generation = read_generation_config(str(folder), self.architecture.config)
        stops = list(dict.fromkeys([*generation["eos_token_id"], *self.state.stop_ids]))
        save.write_json(folder / "generation_config.json", generation | {"eos_token_id": stops or None})
        return stops

    def _adapters(self) -> dict[str, torch.Tensor]:
        return {
            name: save.exported(name, self.saved.read(name), torch.float32) for name in self.saved.weights
        }

    def _base_weights(self) -> Weights:
        path = self.adapter[BASE_MODEL]
        try:
            if base_digest(path, self.state)[0] != self.state.identity.get(BASE_WEIGHTS):
                raise UserError(f"{path} does not hold the weights that were adapted.")
            return open_weights(self.architecture, path)
        except (UserError, OSError) as error:
            message = f"{self.base.parent} needs its base model. Name it with --base. {error}"
            raise BaseNotFoundError(message) from error


def _exported(name: str, read: Callable[[], torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    return save.exported(name, read(), dtype)


def _exported_config(architecture: Architecture, dtype: torch.dtype, stops: list[int]) -> dict[str, Any]:
    config = copy.deepcopy(architecture.config)
    config.pop("auto_map", None)  # It names Python files, which are not copied.
    config.pop("quantization_config", None)
    config["dtype"], text = str(dtype).removeprefix("torch."), text_section(config)
    for section in (config, text):
        section |= dict.fromkeys(section.keys() & {"dtype", "torch_dtype"}, config["dtype"])
        if section is text or "eos_token_id" in section:
            section["eos_token_id"] = stops[0] if len(stops) == 1 else stops or None
    text |= {"vocab_size": architecture.vocab_size} if architecture.new_tokens else {}
    return config


def _token_rows(architecture: Architecture, weights: Weights, tokens: list[int]) -> dict[str, torch.Tensor]:
    return {name: weights[name]()[tokens] for name in architecture.tables}
