"""A peft adapter's folder as plain data. Reading it takes neither torch nor peft."""

import re
from pathlib import Path
from typing import Any

from packtune.config.model_file import read_json
from packtune.errors import UserError
from packtune.hub import tensor_names

CONFIG, WEIGHTS, BASE_MODEL = "adapter_config.json", "adapter_model.safetensors", "base_model_name_or_path"
# peft's options that change what an adapter computes, or the weights beneath it.
_VARIANT = re.compile(r"use_(?!rslora).*|(?!eva|runtime).*_config|(rank|alpha)_pattern|alora_.*|layer_repl.*")
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")


def read_adapter_config(folder: str) -> dict[str, Any]:
    """adapter_config.json, once it is known to describe plain LoRA."""
    if not (path := Path(folder).expanduser()).is_dir() or (config := read_json(folder, CONFIG)) is None:
        inner = f" Did you mean {path / 'adapter'}?" * (path / "adapter").is_dir()
        raise UserError(f"{folder} is not a folder with peft's {CONFIG}.{inner}")
    odd = [key for key, value in config.items() if value and _VARIANT.fullmatch(key)]
    odd += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _PLAIN_INITS)
    odd += ["peft_type"] * (config.get("peft_type") != "LORA")
    odd += [key for key in ("r", "lora_alpha") if type(config.get(key)) not in (int, float)]
    if odd:
        raise UserError(
            f"{folder} has {odd[0]}: {config.get(odd[0])!r}, and packtune reads only plain LoRA. "
            "Merge it with peft's merge_and_unload, and use that model."
        )
    if not (path / WEIGHTS).exists():
        raise UserError(f"{folder} has no {WEIGHTS}. Other formats can run code: save it again with peft.")
    return config


def adapter_settings(folder: str) -> dict[str, Any]:
    """The `lora` settings that the adapter was trained with. Its tensors tell what it adapts."""
    config, keys = read_adapter_config(folder), tensor_names(Path(folder).expanduser() / WEIGHTS)
    names = {match[1] for key in keys if (match := re.search(r"(\w+)\.lora_A\.", key))}
    names |= {name.rpartition(".")[2] for name in config.get("target_parameters") or ()}
    names |= {"embed_tokens" for key in keys if key.endswith("lora_embedding_A")}
    settings = {"rank": int(config["r"]), "alpha": config["lora_alpha"]}
    targets = sorted(names - {"experts", "base_layer"})
    return settings | {"rslora": bool(config.get("use_rslora")), "target_modules": targets}


def base_model(folder: str) -> str:
    if not (path := read_adapter_config(folder).get(BASE_MODEL)):
        raise UserError(f"{folder} does not say which model it adapts. Name that model too.")
    return str(path)


def own_tokenizer(folder: str) -> str | None:
    """`folder` if it holds a tokenizer, which may have another template or more tokens than the base's."""
    return folder if any(Path(folder).expanduser().glob("tokenizer.[jm]*")) else None


def refuse_merged(model: str, adapter: str) -> None:
    """A run's model/ and best/, and an export, hold their adapter already."""
    config = read_adapter_config(adapter)
    paths = model, adapter, str(config.get(BASE_MODEL))
    folder, own, base = (Path(path).expanduser().resolve() for path in paths)
    run = own.parents[1] if own.parent.name == "best" else own.parent
    is_ours = own.name == "adapter" and "inference_mode" not in config  # peft always writes that key.
    if is_ours and folder in {own.parent, run / "model", run / "best"} - {base}:
        raise UserError(f"{model} has an adapter merged in already. Give {adapter}'s base model, or none.")
