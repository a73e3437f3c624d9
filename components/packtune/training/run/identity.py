"""What decides a run's result. It names the default output folder, and a resume must find it unchanged."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from typing import Any

from packtune.config import Config
from packtune.config.adapter_file import WEIGHTS
from packtune.data.store.describe import hash_file
from packtune.shipped import ROOT
from packtune.training.run.recipe_code import code_digest, is_shipped
from packtune.training.setup import Setup

# The run's length, its speed and its record-keeping. Every other key decides, a recipe's own included.
FREE_TO_CHANGE = re.compile(
    r"output_dir|data\.cache_dir|batch\.(pack_tokens|packing|share_prefixes)|(parallel|checkpoint|log)\..*"
    r"|train\.(steps|epochs|compile|fused|attention|memory_gb|deterministic|activation_checkpointing|eval_every)"
    r"|train\.patience"
)
# A resume compares what these lead to instead, so that files may move.
PATHS = {"model.path", "teacher.path", "tokenizer.path", "tokenizer.chat_template", "lora.adapter"}
PATHS |= {"data.train", "data.eval"}
MODEL_CONFIG, ADAPTER = "the model's config.json", "the adapter (lora.adapter)"
DATA, EVAL_DATA = "the training data (data.train)", "the evaluation data (data.eval)"


def deciding_settings(tree: Any) -> dict[str, Any]:
    """The settings of a config that decide the result, by dotted key. Given a config class, its defaults."""
    settings = {key: value for key, value in _leaves(tree, "") if not FREE_TO_CHANGE.fullmatch(key)}
    return dict(json.loads(json.dumps(settings, default=str)))


def compared_settings(cfg: Config) -> dict[str, Any]:
    return {key: value for key, value in deciding_settings(cfg).items() if key not in PATHS}


def deciding_model_config(config: dict[str, Any]) -> dict[str, Any]:
    unread = ("dtype", "torch_dtype", "transformers_version", "_name_or_path", "use_cache")
    return {key: value for key, value in config.items() if key not in unread}


def default_output_dir(cfg: Config, recipe: str) -> str:
    """`runs/MODEL-DATA-RECIPE-HASH`. The hash covers the deciding settings, the length and the user's code.

    It leaves out what an upgrade may change: settings at their defaults, and a shipped recipe's code.
    """
    defaults = deciding_settings(type(cfg))
    changed = [item for item in sorted(deciding_settings(cfg).items()) if item not in defaults.items()]
    length = f"{cfg.train.steps} steps" if cfg.train.steps else f"{cfg.train.epochs:.15g} epochs"
    code = "" if is_shipped(recipe) else code_digest(recipe)
    hashed = json.dumps([changed, length, code], sort_keys=True).replace(f'"{ROOT}/configs/', '"configs/')
    data = Path(cfg.data.train_sources()[0].path)
    words = (Path(cfg.model.path).name, data.stem.strip("*") or data.parent.name, Path(recipe).stem)
    readable = "-".join(re.sub(r"[^\w.-]+", "_", word)[-40:] for word in words if word)
    return f"runs/{readable}-{_digest(hashed.encode())[:8]}"


def identify(setup: Setup, recipe: str) -> dict[str, Any]:
    """All that decides the result but the base model's weights, under the names that a refusal shows."""
    data, eval_data = setup.data, setup.eval_data
    order = next(data.order_in_blocks(0))
    # A small change of weights may not show in the first block of a large dataset's order.
    weights = repr(data.weights).encode() if len(order) < len(data) else b""
    settings = compared_settings(setup.cfg)
    if setup.teacher:
        config = json.dumps(deciding_model_config(setup.teacher.architecture.config), sort_keys=True)
        settings["the teacher's config.json"] = _digest(config.encode())
    folder = setup.lora and setup.lora.adapter
    return settings | {
        ADAPTER: hash_file(Path(folder).expanduser() / WEIGHTS) if folder else None,
        MODEL_CONFIG: deciding_model_config(setup.architecture.config),
        "the recipe": Path(recipe).stem,
        "the tokenizer or its chat template": setup.tokenizer.fingerprint,
        DATA: _digest(data.fingerprint.encode(), order.tobytes(), weights),
        EVAL_DATA: eval_data.fingerprint if eval_data else None,
        "the checksums of the Megatron files": data.checksum + (eval_data.checksum if eval_data else ""),
    }


def differences(saved: Mapping[str, Any], now: Mapping[str, Any], cfg: Config) -> str:
    """A line for each change since `saved`. A setting that is newer than `saved` had its default."""
    before, lines = {**now, ADAPTER: None, **deciding_settings(type(cfg)), **saved}, ""
    pairs = {key: (before[key], value) for key, value in now.items()}
    old, new = pairs.pop(MODEL_CONFIG, ({}, {}))
    pairs |= {f"the model's {key}": (old.get(key), new.get(key)) for key in old | new}
    for key, pair in pairs.items():
        was, value = (json.dumps(each, sort_keys=True) for each in pair)
        if pair[0] != pair[1] and was != value:  # The first lets 1 equal 1.0, and the second NaN itself.
            lines += f"\n  {key}: was {was}, is {value}"
    return lines


def _leaves(tree: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for field in fields(tree):
        if isinstance(tree, type) and field.default_factory is not MISSING:
            value = field.default_factory()
        else:
            value = getattr(tree, field.name, None)
        if is_dataclass(value):
            yield from _leaves(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, value


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]
