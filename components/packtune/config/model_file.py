"""A model's config.json as plain data. Reading it takes neither torch nor transformers."""

import json
import re
from pathlib import Path
from typing import Any

from packtune.errors import UserError
from packtune.hub import model_folder

# The most that a size may be, by its key. These are far above any real model's, and bound time and memory.
LIMITS = {
    r"num_hidden_layers|n_layers?|num_layers|decoder_layers|depth": 1024,
    r"num_attention_heads|num_key_value_heads|n_heads?": 2**12,
    r"hidden_size|head_dim|n_embd|d_model": 2**18,
    r"intermediate_size|moe_intermediate_size|n_positions": 2**20,
    r"vocab_size": 2**23,
}


def read_json(path: str, name: str) -> dict[str, Any] | None:
    """The JSON file `name` of a model's folder or hub id, if it has one."""
    return read_json_file(model_folder(path, [name]) / name)


def read_json_file(file: Path) -> dict[str, Any] | None:
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else None
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{file} is not a JSON object: {error}. Mend it, or download it again.") from None


def read_config(path: str) -> dict[str, Any]:
    """The config.json of a hub id or folder, once its sizes are known to make sense."""
    if (config := read_json(path, "config.json")) is None:
        raise UserError(f"{path} has no config.json. Set model.path to a Hugging Face model's folder or id.")
    for section in (config, *(value for value in config.values() if isinstance(value, dict))):
        for key, value in section.items():
            most = next((most for keys, most in LIMITS.items() if re.fullmatch(keys, key)), None)
            # A tower or an MLP may be switched off with a size of 0.
            least = int(section is text_section(config) and "intermediate" not in key)
            listed = isinstance(value, list) and key != "vocab_size"  # by layer
            if most and value is not None and not listed and not _is_within(value, least, most):
                raise UserError(
                    f"{path}: {key} in config.json must be from {least} to {most:,}, not {value!r}."
                )
            if isinstance(value, int) and value > 2**16 and re.search("(experts|layers)$", key):
                raise UserError(f"{path}: {key} in config.json must be at most {2**16:,}, not {value}.")
            if re.fullmatch("hybrid_override_pattern|layers_block_type", key) and len(str(value)) > 2**15:
                raise UserError(f"{path}: {key} in config.json lists too many layers.")
    pad, size = text_section(config).get("pad_token_id"), stated_vocab_size(config)
    if size and pad is not None and not _is_within(pad, -size, size - 1):
        raise UserError(f"{path}: pad_token_id in config.json is {pad!r}, but the model has {size:,} tokens.")
    return config


def read_generation_config(path: str, config: dict[str, Any]) -> dict[str, Any]:
    """generation_config.json, or the tokens that `config` names. Its eos_token_id is always a list."""
    generation = read_json(path, "generation_config.json")
    if generation is None:
        both = text_section(config) | config
        generation = {
            key: both[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in both
        }
    stops = generation.get("eos_token_id")
    stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
    if not all(type(stop) is int for stop in stops):
        raise UserError(f"{path}: eos_token_id in generation_config.json must be ids, not {stops}.")
    generation.pop("_from_model_config", None)  # With it, transformers may prefer config.json's stop token.
    return generation | {"eos_token_id": stops}


def _is_within(value: Any, least: int, most: int) -> bool:
    return type(value) is int and least <= value <= most


def text_section(config: dict[str, Any]) -> dict[str, Any]:
    """The part of a config that describes the language model. For a multimodal model it is not the whole."""
    inner = config.get("text_config")
    return inner if isinstance(inner, dict) else config


def stated_context(config: dict[str, Any]) -> int | None:
    stated = map(text_section(config).get, ("max_position_embeddings", "n_positions", "max_seq_len"))
    return next((tokens for tokens in stated if isinstance(tokens, int) and tokens > 1), None)


def stated_vocab_size(config: dict[str, Any]) -> int | None:
    return text_section(config).get("vocab_size")
