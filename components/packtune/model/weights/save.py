"""Write a model's weights under the names, and in the dtypes, that its base model's files have."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from packtune.errors import UserError
from packtune.hub import INDEX, tensor_names
from packtune.kernels.quiet import quietly
from packtune.kernels.rounding import dithered
from packtune.model.architecture import Architecture, first_names
from packtune.model.weights import quantized
from packtune.model.weights.layout import Group
from packtune.model.weights.load import FLOATS, Weights, weight_groups
from packtune.model.weights.stored import Layout, Stored, stored_tensors

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
SHARD_BYTES = 2 * 2**30


def write_layout(file: Path, architecture: Architecture, stored: Layout, passthrough: bool) -> None:
    """Record the base model's tensors. With `passthrough`, copy those that training leaves as they are."""
    trained = {name for name, _ in architecture.network.named_parameters()} & architecture.shapes.keys()
    groups = [group for group in weight_groups(architecture, stored) if group.names[0] not in trained]
    keys = [key for group in groups for key in group.keys if passthrough]
    layout = {key: [list(x.shape), str(x.dtype).removeprefix("torch.")] for key, x in stored.items()}
    save_file({key: stored[key].load() for key in keys}, file, {"layout": json.dumps(layout)})


@quietly()
def read_layout(file: Path, architecture: Architecture) -> dict[str, Stored]:
    """What `write_layout` recorded. Without the file, what transformers' `save_pretrained` would write."""
    from transformers.core_model_loading import revert_weight_conversion

    if file.exists():
        layout = json.loads(safe_open(file, framework="pt").metadata()["layout"]).items()
        listed = {key: Stored(torch.Size(shape), getattr(torch, name), None) for key, (shape, name) in layout}
        return listed | stored_tensors(dict.fromkeys(tensor_names(file), file), {})
    network, dtype = architecture.network, config_dtype(architecture.config)
    first = first_names(network)
    weights = {name: x for name, x in network.state_dict().items() if first[name] == name}
    tensors = revert_weight_conversion(network, weights).items()
    return {key: Stored(x.shape, dtype if x.is_floating_point() else x.dtype, None) for key, x in tensors}


def config_dtype(config: Mapping[str, Any]) -> torch.dtype:
    dtype = getattr(torch, str(config.get("dtype") or config.get("torch_dtype") or "float32"), None)
    if dtype not in FLOATS:
        raise UserError("Set the dtype in the model's config.json to bfloat16, float16 or float32.")
    return dtype  # type: ignore[no-any-return]


def export_dtypes(architecture: Architecture, stored: Layout, choice: str) -> dict[str, torch.dtype]:
    """The dtype in which each of the text model's weights is exported, for this `choice` of export.dtype."""
    groups = [group for group in weight_groups(architecture, stored) if group.names[0] in architecture.shapes]
    own = {name: stored[next(iter(group.keys))].dtype for group in groups for name in group.names}
    usual = own[architecture.embedding]  # What the base model holds in more bits than this stays so.
    return {name: DTYPES.get(choice, usual) if dtype == usual else dtype for name, dtype in own.items()}


def save_weights(
    folder: Path,
    architecture: Architecture,
    stored: Layout,
    trained: Weights,
    dtypes: dict[str, torch.dtype],
    qat: str | None = None,
) -> None:
    """Write `stored` as safetensors, a file at a time, with the `trained` weights in place of their own."""
    from huggingface_hub import split_state_dict_into_shards_factory

    coded = {matrix.name for matrix in quantized.quantized_matrices(architecture)} if qat else set()

    def tensors(group: Group) -> dict[str, Tensor]:
        name = group.names[0]
        if name in trained:
            weights = {key: exported(key, trained[key](), dtypes[key]) for key in group.names}
            if qat and name in coded:  # transformers finds these only under the model's own names.
                return {key: quantized.quantize(x, qat) for key, x in weights.items()}
            files = group.to_files(weights, stored)
            # transformers reads stacked experts either way round, but other programs want the base model's.
            files |= {key: x.mT for key, x in files.items() if x.ndim == 3 and x.shape != stored[key].shape}
            return {key: x.clone(memory_format=torch.contiguous_format) for key, x in files.items()}
        copies = {key: stored[key].load() for key in group.keys}
        if all(x.dtype == dtypes.get(name, x.dtype) for x in copies.values()):
            return copies
        return {key: exported(name, x, dtypes[name]) for key, x in copies.items()}

    def size(group: Group) -> int:
        parts = [stored[key] for key in group.keys]
        return sum(x.shape.numel() * dtypes.get(group.names[0], x.dtype).itemsize for x in parts)

    groups = {next(iter(group.keys)): group for group in weight_groups(architecture, stored)}
    options = {"filename_pattern": "model{suffix}.safetensors", "max_shard_size": SHARD_BYTES}
    split = split_state_dict_into_shards_factory(groups, get_storage_size=size, **options)  # type: ignore[arg-type]
    files: dict[str, str] = {}
    for file, keys in split.filename_to_tensors.items():
        content = {key: x for first in keys for key, x in tensors(groups[first]).items()}
        content, metadata = quantized.flatten(content, coded) if qat else (content, {})
        save_file(content, folder / file, {"format": "pt"} | metadata)
        files |= dict.fromkeys(content, file)
    if split.is_sharded:
        write_json(folder / INDEX, {"metadata": split.metadata, "weight_map": files})


def exported(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight` in `dtype`, rounded without bias. Raises UserError unless it is finite."""
    rounded = dithered(weight := weight.detach(), dtype, name)
    if not all(bound.isfinite() for each in {weight, rounded} for bound in each.aminmax()):
        cause = f"too large for {dtype}. Choose another dtype" if weight.isfinite().all() else "not finite"
        raise UserError(f"Nothing was exported: {name} is {cause}.")
    return rounded.cpu()


def write_json(file: Path, content: Mapping[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n")
