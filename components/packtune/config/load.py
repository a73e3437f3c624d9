"""Build a typed config in layers: the dataclasses' defaults, then a YAML file, then `key=value` overrides."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, Union, cast, get_args, get_origin, get_type_hints

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from packtune.config import Config, ConfigWithLora, DistillConfig, DpoConfig, PretrainConfig
from packtune.config.adapter_file import base_model
from packtune.config.data import source_class
from packtune.config.other_names import RECIPE_OF, advice
from packtune.config.text import MAX_DEPTH, TOO_DEEP, dump_yaml, parse_override, read_yaml
from packtune.errors import UserError
from packtune.shipped import did_you_mean, find_file, shipped_data, user_path

Setting = tuple[str, Any]  # a dotted key and its value

MAX_FAULTS = 60  # that are listed at once; another trainer's config has dozens
SOURCE_KEYS = ("data.train", "data.eval")
PATH_KEY = re.compile(r".*(\.path|_dir|\.chat_template|\.adapter|\.branch_from)")
# Keys that exclude each other. Setting a key unsets the others, unless the same layer gives them too.
HELD_OUT = {"data.eval": None, "data.eval_share": 0.0, "data.split": None}
REPLACES: dict[str, dict[str, Any]] = {
    "batch.size": {"batch.tokens": None},
    "batch.tokens": {"batch.size": None},
    "train.epochs": {"train.steps": None},
    **dict.fromkeys(HELD_OUT, HELD_OUT),
}
TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text (in quotes, if it holds brackets or a colon)",
    list: "a list such as [a, b]",
    dict: "a mapping such as {a: b}",
    NoneType: "null",
}


def load_config[C](
    schema: type[C], config: str | None, overrides: Sequence[str] = (), trains: bool = True
) -> C:
    """An instance of the dataclass `schema`. `config` is a path or a shipped name."""
    cfg, types = OmegaConf.structured(schema), key_types(schema)
    if config is not None:
        file = find_file(config, "config")
        layer = flatten(read_yaml(file), types, origin=f"{file}: ")
        if twice := [key for key, count in Counter(key for key, _ in layer).items() if count > 1]:
            raise UserError(f"{file}: {twice[0]} is given twice. Remove one.")
        apply_layer(cfg, types, layer)
    apply_layer(cfg, types, flatten(map(parse_override, overrides), types, origin=""))

    if "model.path" in OmegaConf.missing_keys(cfg) and (adapter := plain_value(cfg, "lora.adapter")):
        update(cfg, "model.path", base_model(user_path(adapter)))
    required = [*OmegaConf.missing_keys(cfg)]
    if trains and "data.train" in types and not cfg.data.train:
        required.append("data.train")
    if required:
        example = " ".join(f"{key}=..." for key in required)
        raise UserError(f"Not set: {', '.join(required)}. Add to the config, or to the command: {example}")
    for key in types:
        if key in SOURCE_KEYS:
            update(cfg, key, typed_sources(plain_value(cfg, key), key))
        elif PATH_KEY.fullmatch(key) and isinstance(path := plain_value(cfg, key), str):
            update(cfg, key, shipped_data(path) if key.endswith(".path") else user_path(path))
    return cast(C, OmegaConf.to_object(cfg))


def implied_recipe(config: str | None, overrides: Sequence[str]) -> str:
    """The shipped recipe that these settings are for, by their sections."""
    keys = [key for key, _ in read_yaml(find_file(config, "config"))] if config is not None else []
    given = {first_word(key) for key in (*keys, *overrides)}
    return next((recipe for key, recipe in RECIPE_OF.items() if key in given), "full_sft")


def load_shipped_config(config: str | None, overrides: Sequence[str] = (), trains: bool = True) -> Config:
    """Load a config for a tool, as that of the recipe which its sections imply."""
    own = {"pretrain": PretrainConfig, "lora_sft": ConfigWithLora, "dpo": DpoConfig, "distill": DistillConfig}
    return load_config(own.get(implied_recipe(config, overrides), Config), config, overrides, trains)


def first_word(key: object) -> str:
    return re.split(r"[\W_]", str(key))[0]


def config_yaml(cfg: Any) -> str:
    """Every setting of `cfg`, as YAML from which `load_config` builds an equal config."""
    return dump_yaml(asdict(cfg))


def key_types(schema: type) -> dict[str, Any]:
    """The declared type of each setting, by dotted key."""
    hints = get_type_hints(schema)
    types: dict[str, Any] = {}
    for name in (field.name for field in fields(schema)):
        if is_dataclass(hints[name]):
            types |= {f"{name}.{key}": hint for key, hint in key_types(hints[name]).items()}
        else:
            types[name] = hints[name]
    return types


def flatten(settings: Iterable[Setting], types: dict[str, Any], origin: str) -> list[Setting]:
    """Turn sections into dotted keys. All keys that are not in `types` are refused in one message."""
    left, flat, faults = list(settings)[::-1], [], list[str]()
    while left and len(faults) < MAX_FAULTS:
        key, value = left.pop()
        section = [known for known in types if known.startswith(f"{key}.")]
        if len(re.findall(r"[.\[]", str(key))) > MAX_DEPTH:
            faults.append(f"{key} {TOO_DEEP}")
        elif key in types or is_container(types.get(parent_key(str(key), types))):
            flat.append((key, value))
        elif "\xa0" in f"{key}{value if isinstance(value, str) else ''}":  # as pasted from a web page
            faults.append(f"{key!r} has a non-breaking space in or after it. Type a plain space.")
        elif (recipe := RECIPE_OF.get(first_word(key))) and first_word(key) not in map(first_word, types):
            faults.append(f"{key} is not a setting of this recipe. Run {recipe}, or remove it.")
        elif not section:
            faults.append(f"{key} is not a setting. {advice(str(key), types)}")
        elif isinstance(value, dict):
            left += [(f"{key}.{name}", inner) for name, inner in reversed(value.items())]
        elif value is not None:
            faults.append(f"{key} is a section. Set one of its keys: {', '.join(section)}.")
    if faults:
        raise UserError(origin + "\n  ".join(faults))
    return flat


def parent_key(key: str, types: dict[str, Any]) -> str:
    """The setting that a key such as `data.train.0.weight` reaches into."""
    return next((known for known in types if key.startswith((f"{known}.", f"{known}["))), key)


def apply_layer(cfg: DictConfig, types: dict[str, Any], layer: list[Setting]) -> None:
    given = {parent_key(key, types) for key, value in layer if value is not None}
    # A run's config.yaml repeats model.path as tokenizer.path. A new model should bring its own tokenizer.
    tokenizer = plain_value(cfg, "tokenizer.path")
    if "model.path" in given and tokenizer and tokenizer == plain_value(cfg, "model.path"):
        update(cfg, "tokenizer.path", None)
    for key, value in layer:
        parent = parent_key(key, types)
        if key != parent and parent in SOURCE_KEYS and isinstance(path := OmegaConf.select(cfg, parent), str):
            update(cfg, parent, {"path": path})  # for data.train=FILE data.train.system_prompt=TEXT
        assign(cfg, key, value, types[parent], label=key)
    for key in given & REPLACES.keys():
        for other, unset in REPLACES[key].items():
            if other not in given and plain_value(cfg, key) and plain_value(cfg, other):
                update(cfg, other, unset)


def assign(cfg: DictConfig, key: str, value: Any, hint: Any, label: str) -> None:
    """Set one key, converting text to the type `hint`."""
    options = alternatives(hint)
    is_ambiguous = Any in (*options, *get_args(hint)) or len(set(options) - {NoneType}) > 1
    is_ambiguous &= not key.startswith(SOURCE_KEYS)  # `typed_sources` converts those.
    try:
        update(cfg, key, map_text(guess, value) if is_ambiguous else value)
        number = plain_value(cfg, key)
        if isinstance(number, float) and not math.isfinite(number):
            raise ValueError(number)
    except (OmegaConfBaseException, ValueError, TypeError, LookupError, OverflowError) as error:
        if hint is Any:
            raise UserError(f"{label} is not an entry of that list. Entries are numbered from 0.") from error
        choices = [str(name) for each in options if get_origin(each) is Literal for name in get_args(each)]
        names = [TYPE_NAMES.get(get_origin(option) or option) for option in options]
        expected = " or ".join([*choices, *filter(None, names)]) or str(hint)
        found, guessed = json.dumps(value, ensure_ascii=False, default=str), did_you_mean(str(value), choices)
        raise UserError(f"{label} must be {expected}, not {found}.{guessed}") from error


def typed_sources(value: Any, key: str) -> Any:
    """`data.train` or `data.eval`, its text converted to `Source`'s types. `DataConfig` checks the rest."""
    if isinstance(value, list):
        return [typed_sources(entry, key) for entry in value]
    if not isinstance(value, dict):
        return shipped_data(value) if isinstance(value, str) else value
    if isinstance(value.get("path"), str):
        value["path"] = shipped_data(value["path"])
    kind = source_class(value)
    source, types, typed = OmegaConf.structured(kind), key_types(kind), dict(value)
    for name in types.keys() & value.keys():
        assign(source, name, value[name], types[name], label=f"{key}: {name}")
        typed[name] = plain_value(source, name)
    return typed


def alternatives(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def is_container(hint: Any) -> bool:
    return any(option is Any or get_origin(option) in (list, dict) for option in alternatives(hint))


def guess(text: str) -> Any:
    """The number or boolean that `text` spells, if any. For keys that allow several types."""
    try:
        return text if text.lstrip().startswith(("[", "{")) else json.loads(text)
    except ValueError:
        return text


def update(cfg: DictConfig, key: str, value: Any) -> None:
    """Set a key, escaped so that omegaconf takes `${...}` and `???` as text."""

    def escape(text: str) -> str:
        return re.sub(r"^(\\*\?\?\?)\Z", r"\\\1", re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", text))

    OmegaConf.update(cfg, key, map_text(escape, value), merge=False)


def plain_value(cfg: DictConfig, key: str) -> Any:
    value = OmegaConf.select(cfg, key)
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def map_text(function: Callable[[str], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: map_text(function, inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [map_text(function, inner) for inner in value]
    return function(value) if isinstance(value, str) else value
