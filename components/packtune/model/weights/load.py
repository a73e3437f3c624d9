"""Fill a model's weights, one at a time, so that no rank holds the whole model."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from packtune.errors import UserError
from packtune.hub import SINGLE, weight_files
from packtune.kernels.nf4 import NF4Matrix
from packtune.model.architecture import Architecture, first_names
from packtune.model.check import check_model
from packtune.model.packed import PackedModel
from packtune.model.probe import read_architecture
from packtune.model.weights.layout import Group, group_keys
from packtune.model.weights.masters import fill
from packtune.model.weights.stored import Stored, stored_tensors

Weights = dict[str, Callable[[], Tensor]]  # Each function maps a tensor, which is read only as it is used.
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
# Buffers that older releases of transformers saved, and layers for multi-token prediction.
LEFT_OVER = r"inv_freq$|position_ids$|attn\.(masked_)?bias$|(^|\.)mtp"


def load_model(path: str, dtype: torch.dtype = torch.float32, device: Any = "cpu") -> PackedModel:
    """The pretrained model of a hub id or folder, on one device. Its weights are in `dtype`."""
    model = PackedModel(read_architecture(path), dtype).materialize(device)
    load_weights(model, path)
    check_model(model)
    return model


def base_tensors(architecture: Architecture, path: str) -> dict[str, Stored]:
    if not (files := weight_files(path)):
        raise UserError(
            f"{path} has no {SINGLE}. Other formats can run code when loaded: save the model again with "
            "transformers' save_pretrained. To train from scratch, set model.init=random."
        )
    return stored_tensors(files, architecture.config)


def weight_groups(architecture: Architecture, stored: Mapping[str, Stored]) -> list[Group]:
    """The groups of `stored`. A tied weight has one name in them, whichever of its names the files use."""
    first = first_names(architecture.network)
    groups = group_keys(architecture.network, stored)
    for group in groups:
        group.names = [first.get(name, name) for name in group.names]
    return groups


def open_weights(architecture: Architecture, path: str) -> Weights:
    """The text model's weights at `path`, once they are known to fit its config.

    Where the vocabulary has grown, each new token's row is the mean of the others.
    """
    stored, weights = base_tensors(architecture, path), Weights()

    def read(group: Group, name: str) -> Tensor:
        weight = group.to_weights(lambda key: stored[key].read())[name]  # type: ignore[misc]
        if architecture.new_tokens and name in architecture.tables:
            return torch.cat([weight, weight.mean(dim=0).expand(architecture.new_tokens, -1)])
        return weight

    for group in weight_groups(architecture, stored):
        if (name := group.names[0]) not in architecture.shapes:
            _refuse_unknown(architecture, path, name)
        elif name in weights and not weights[name]().equal(read(group, name)):
            raise UserError(f"{path}: the head is not the embedding. Set tie_word_embeddings to false.")
        else:
            _check_sizes(architecture, path, group, [stored[key] for key in group.keys])
            weights |= {name: partial(read, group, name) for name in group.names}
    if missing := sorted(architecture.shapes.keys() - weights.keys()):
        raise UserError(f"{path}: the weights do not match config.json. They lack tensors {missing[:4]}.")
    return weights


def _refuse_unknown(architecture: Architecture, path: str, name: str) -> None:
    """Towers and layers for multi-token prediction pass through, but config.json must describe all others."""
    layers, network = architecture.layers[0].name.rpartition(".")[0], architecture.network
    ignored = "|".join([LEFT_OVER, *(network._keys_to_ignore_on_load_unexpected or ())])
    if layer := re.match(rf"{layers}\.(\d+)", name):
        extra = int(layer[1]) >= len(network.get_submodule(layers))
        passes = extra and re.search("nextn|mtp", str(architecture.config)) is not None
    else:
        passes = architecture.settings.get_text_config() is not architecture.settings
    if not (passes or re.search(ignored, name) or name in network.state_dict()):
        raise UserError(f"{path}: the weights do not match config.json. They have the unknown tensor {name}.")


def _check_sizes(architecture: Architecture, path: str, group: Group, tensors: list[Stored]) -> None:
    name, (shape, dtype, _) = group.names[0], tensors[0]
    expected = list(architecture.shapes[name])
    if name in architecture.tables:
        expected[0] -= architecture.new_tokens
    fits = list(shape) == expected
    if group.converter:
        values = sum(architecture.shapes[each].numel() for each in group.names)
        fits = sum(x.shape.numel() for x in tensors) == values
    floats = architecture.network.get_parameter_or_buffer(name).is_floating_point()
    if not fits or (floats and dtype not in FLOATS):
        raise UserError(f"{path}: {name} is {dtype} {list(shape)}, but should be floats {expected}.")


def load_weights(model: PackedModel, source: str | Weights) -> None:
    """Fill the weights, from a path or as they are given. Where it can, a rank reads only its own shard."""
    weights, device = model.weights(), model.head.weight.device
    modules: list[Any] = list(model.modules())
    quantized = {module.matrix.name: module for module in modules if hasattr(module, "matrix")}
    given = open_weights(model.architecture, source) if isinstance(source, str) else source
    for name, read in given.items():
        if name in weights:
            fill(name, weights[name], read())
        elif name not in model.absent:  # QLoRA gave it no memory. Every rank holds it whole, in NF4.
            quantized[name].quantized = NF4Matrix(read().to(device))
