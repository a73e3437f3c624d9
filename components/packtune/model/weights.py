"""Weights in and out of Hugging Face folders, one tensor at a time, so that no rank holds the whole model."""

import json
import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from packtune.errors import UserError
from packtune.hub import model_folder
from packtune.model.decoder import Decoder
from packtune.model.names import decoder_name, file_name
from packtune.model.spec import DecoderSpec, read_config, read_spec

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
NUMBER_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
SHARD_BYTES = 2 * 2**30


def empty_decoder(spec: DecoderSpec, dtype: torch.dtype) -> Decoder:
    """A decoder that has no memory yet: shard it, give it a device with `to_empty`, then fill it."""
    with torch.device("meta"):
        return Decoder(spec, dtype)


def load_model(path: str, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu") -> Decoder:
    """The pretrained model of a hub id or folder, on one device."""
    model = empty_decoder(read_spec(path), dtype).to_empty(device=device)
    load_weights(model, path)
    return model


@torch.no_grad()
def load_weights(model: Decoder, path: str) -> None:
    """Fill the parameters from safetensors. Of a sharded parameter, only this rank's rows are read."""
    for name, read in open_weights(model.spec, path).items():
        fill(model.get_parameter(name), read())


def weight_shapes(spec: DecoderSpec) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in empty_decoder(spec, torch.float32).named_parameters()}


def open_weights(spec: DecoderSpec, path: str) -> dict[str, Callable[[], Any]]:
    """For each weight, a function that opens it, to be read as it is indexed.

    Where `spec` has a larger vocabulary than `path`, each new token's row is the mean of the others.
    """
    files = _tensor_files(model_folder(path, ["model*.safetensors", INDEX]))
    if not files:
        raise UserError(
            f"{path} has no {SINGLE}. Other formats can run code when loaded: save the model again with "
            "transformers' save_pretrained. To train from scratch, set model.init=random."
        )
    # Each tensor is opened on its own, so that the pages it was read from are let go at once.
    tensors = {decoder_name(name): partial(_slice, file, name) for name, file in files.items()}
    if spec.tied_embeddings and HEAD in tensors:
        head = tensors.pop(HEAD)
        if not head()[:].equal(tensors.setdefault(EMBEDDING, head)()[:]):
            raise UserError(
                f"{path}: {HEAD} differs from the embedding. Set tie_word_embeddings to false in config.json."
            )
    new_tokens = max(0, spec.vocab_size - read_spec(path).vocab_size)
    shapes = weight_shapes(replace(spec, vocab_size=spec.vocab_size - new_tokens))
    # Old Llama checkpoints store RoPE's frequencies, which follow from the config.
    stored = {name for name in tensors if not name.endswith("rotary_emb.inv_freq")}
    for fault, names in (
        ("lack", shapes.keys() - stored),
        ("have the unknown", stored - shapes.keys()),
    ):
        if names:
            raise UserError(
                f"{path}: the weights do not match config.json. They {fault} tensors {sorted(names)[:4]}."
            )
    for name, shape in shapes.items():
        tensor = tensors[name]()
        if tuple(tensor.get_shape()) != shape or tensor.get_dtype() not in NUMBER_TYPES:
            found = f"{tensor.get_dtype()} {tensor.get_shape()}"
            raise UserError(
                f"{path}: {name} is {found}, but config.json implies floats of shape {list(shape)}."
            )
        if new_tokens and name in (EMBEDDING, HEAD):
            tensors[name] = partial(_with_mean_rows, tensors[name], new_tokens)
    return {name: tensors[name] for name in shapes}


def _with_mean_rows(read: Callable[[], Any], count: int) -> Tensor:
    table = read()[:]
    return torch.cat([table, table.mean(dim=0).expand(count, -1)])


@torch.no_grad()
def init_weights(model: Decoder, seed: int) -> None:
    """Random weights that depend on the seed and each parameter's name, and not on devices or ranks."""
    for name, parameter in model.named_parameters():
        fill(parameter, _initial(name, torch.empty(parameter.shape), model.spec, named_generator(seed, name)))


def _initial(name: str, whole: Tensor, spec: DecoderSpec, random: torch.Generator) -> Tensor:
    if mamba := spec.mamba:
        if name.endswith("A_log"):
            return whole.uniform_(1, 16, generator=random).log()
        if name.endswith("dt_bias"):
            least, most, floor = mamba.init_dt
            dt = whole.uniform_(math.log(least), math.log(most), generator=random).exp().clamp(min=floor)
            return dt.expm1().log()  # which softplus undoes
        if name.endswith("conv1d.weight"):
            return whole.uniform_(-1, 1, generator=random) / math.sqrt(mamba.conv_width)
        if name.endswith("out_proj.weight") and mamba.init_rescaled:
            return whole.uniform_(-1, 1, generator=random) / math.sqrt(mamba.size * spec.layers)
    if whole.ndim > 1:
        return whole.normal_(std=spec.init_std, generator=random)
    return whole.fill_(name.endswith(("norm.weight", ".D")))


def named_generator(seed: int, name: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))


def fill(parameter: Tensor, whole: Any) -> None:
    """Copy this rank's rows of `whole`."""
    first, local = local_rows(parameter)
    if len(local):
        local.copy_(whole[first : first + len(local)])


def local_rows(parameter: Any) -> tuple[int, Tensor]:
    """Where this rank's rows start, and the rows. FSDP cuts equal runs of rows, the last ones shorter."""
    first, local = 0, parameter
    for axis, placement in enumerate(getattr(parameter, "placements", ())):
        if placement.is_shard():
            mesh = parameter.device_mesh
            first, local = (
                mesh.get_local_rank(axis) * -(-len(parameter) // mesh.size(axis)),
                parameter.to_local(),
            )
    return first, local


def _open(file: Path) -> Any:
    try:
        return safe_open(file, framework="pt")
    except (OSError, SafetensorError) as error:
        raise UserError(f"{file} is missing or damaged ({error}). Download or copy it again.") from None


def _slice(file: Path, name: str) -> Any:
    """A stored tensor, read only as it is indexed."""
    return _open(file).get_slice(name)


def _tensor_files(folder: Path) -> dict[str, Path]:
    """The file that holds each tensor."""
    if (folder / SINGLE).exists():
        return dict.fromkeys(_open(folder / SINGLE).keys(), folder / SINGLE)
    if (folder / INDEX).exists():
        return {
            name: folder / file
            for name, file in json.loads((folder / INDEX).read_bytes())["weight_map"].items()
        }
    return {}


def base_configs(base: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The base model's config.json, with its weights' true number type, and its generation settings."""
    folder = model_folder(base, ["config.json", "generation_config.json"])
    config = read_config(base)
    number_type = config.get("dtype") or config.get("torch_dtype") or "float32"
    for name, file in _tensor_files(folder).items():
        if decoder_name(name) == EMBEDDING and file.exists():
            number_type = NUMBER_TYPES.get(_slice(file, name).get_dtype(), number_type)
    config.update({key: number_type for key in ("dtype", "torch_dtype") if key == "dtype" or key in config})
    if (folder / "generation_config.json").exists():
        return config, json.loads((folder / "generation_config.json").read_bytes())
    return config, {key: value for key, value in config.items() if key.endswith("_token_id")}


def save_model(
    shapes: Mapping[str, torch.Size],
    read: Callable[[str], Tensor],
    base: str,
    folder: Path,
    stop_ids: Iterable[int],
) -> None:
    """Write a Hugging Face model into `folder`, in the number type of `base`, set to stop at `stop_ids`.

    `read` gives a whole tensor by name.
    """
    config, generation = base_configs(base)
    config["vocab_size"] = shapes[EMBEDDING][0]
    config.pop("auto_map", None)  # It names Python files, which are not copied.
    stored_name = file_name if config["model_type"] == "nemotron_h" else str
    dtype: torch.dtype = getattr(torch, config["dtype"])
    shards: list[list[str]] = [[]]
    used = 0
    for name, shape in shapes.items():
        if shards[-1] and used + shape.numel() * dtype.itemsize > SHARD_BYTES:
            shards.append([])
            used = 0
        shards[-1].append(name)
        used += shape.numel() * dtype.itemsize

    folder.mkdir(parents=True, exist_ok=True)
    weight_map = {}
    for number, names in enumerate(shards, start=1):
        file = SINGLE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {stored_name(name): read(name).detach().to("cpu", dtype).contiguous() for name in names}
        save_file(tensors, folder / file, metadata={"format": "pt"})
        weight_map.update(dict.fromkeys(tensors, file))

    stops = generation.get("eos_token_id")
    stops = [] if stops is None else stops if isinstance(stops, list) else [stops]
    generation["eos_token_id"] = list(dict.fromkeys([*stops, *stop_ids])) or None
    generation.pop("_from_model_config", None)  # With it, transformers may prefer config.json's stop token.
    documents = {"config.json": config, "generation_config.json": generation}
    if len(shards) > 1:
        total = sum(shape.numel() for shape in shapes.values()) * dtype.itemsize
        documents[INDEX] = {"metadata": {"total_size": total}, "weight_map": weight_map}
    for file, content in documents.items():
        (folder / file).write_text(json.dumps(content, indent=2) + "\n")
