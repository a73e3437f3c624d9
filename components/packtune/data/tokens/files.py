"""Read a tokenizer's files once, and write them for transformers and llama.cpp."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from packtune.config.model_file import read_json_file, text_section
from packtune.errors import UserError
from packtune.hub import model_folder

_NEEDED = ("tokenizer*", "special_tokens_map.json", "added_tokens.json", "*.jinja", "config.json")
# Files of other formats than tokenizer.json, which an export carries unchanged.
_CARRIED = ("tokenizer.model*", "spiece.model", "tekken.json", "vocab.json", "vocab.txt", "merges.txt")
_KEPT_SETTINGS = {"model_max_length", "padding_side", "truncation_side", "legacy"}
# A model's own tokenizer class would rebuild parts of tokenizer.json. This one takes it as it is.
_PLAIN_CLASS = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "clean_up_tokenization_spaces": False,
    "model_input_names": ["input_ids", "attention_mask"],
}
# llama.cpp stops only at `eos_token`, so an export gives that name to the token that ends a turn.
# The original EOS goes under this key, and a template that writes EOS starts by restoring it.
_DOCUMENT_EOS = "end_of_document_token"
_RESTORE_EOS = re.compile(r'\A\{% set eos_token = "[^\n]*" %\}\n')


class TokenizerFiles(NamedTuple):
    backend: tokenizers.Tokenizer
    special: dict[str, str]  # by name, such as "eos_token"
    templates: dict[str, str]  # Jinja text by name
    settings: dict[str, Any]  # as `read_settings` gives them
    carried: dict[str, bytes]  # by file name


def tokenizer_folder(path: str) -> Path:
    try:
        return model_folder(path, [*_NEEDED, *_CARRIED, "generation_config.json"])
    except UserError:  # offline, and the cache may hold only what training needs
        return model_folder(path, _NEEDED)


def read_files(path: Path, settings: dict[str, Any]) -> TokenizerFiles:
    """`path` is a folder or a SentencePiece file."""
    if path.is_file():
        carried = {"tokenizer.model": path.read_bytes()}
    else:
        carried = {f.name: f.read_bytes() for pattern in _CARRIED for f in path.glob(pattern) if f.is_file()}
    if (path / "tokenizer.json").is_file():
        backend, special = _read_tokenizer_json(path / "tokenizer.json"), dict[str, str]()
    elif "tokenizer.model" in carried:
        from packtune.data.tokens.spm import read_sentencepiece

        backend, special = read_sentencepiece(path if path.is_file() else path / "tokenizer.model", settings)
    else:
        raise UserError(f"{path} has no tokenizer.json or tokenizer.model. Set tokenizer.path.")
    special |= _add_tokens(backend, settings)
    templates = _own_templates(path, settings)
    if _DOCUMENT_EOS in special:
        special["eos_token"] = special.pop(_DOCUMENT_EOS)
        templates = {name: _RESTORE_EOS.sub("", source) for name, source in templates.items()}
    return TokenizerFiles(backend, special, templates, settings, carried)


def write_files(folder: Path, files: TokenizerFiles, stop: str) -> None:
    """Write files that give the same tokens and renders, and that name `stop` as the token to stop at."""
    backend, special, templates, settings, carried = files
    if stop != (eos := special["eos_token"]):
        special = special | {"eos_token": stop, _DOCUMENT_EOS: eos}
        restore = f"{{% set eos_token = {json.dumps(eos, ensure_ascii=False)} %}}\n"
        templates = {name: restore * ("eos_token" in source) + source for name, source in templates.items()}
    added = dict(sorted(backend.get_added_tokens_decoder().items()))
    config = special | {key: settings[key] for key in sorted(_KEPT_SETTINGS & settings.keys())} | _PLAIN_CLASS
    # llama.cpp builds a SentencePiece vocabulary from tokenizer.model and these three settings.
    config["added_tokens_decoder"] = {i: token.__getstate__() for i, token in added.items()}
    config["add_bos_token"] = bool(start_ids(backend))
    if "tokenizer.model" in carried:
        config["add_prefix_space"] = "".join(backend.encode("a", add_special_tokens=False).tokens) != "a"
    if templates:
        listed = [{"name": name, "template": source} for name, source in templates.items()]
        config["chat_template"] = templates["default"] if templates.keys() == {"default"} else listed
    size = backend.get_vocab_size(with_added_tokens=False)
    as_json = {
        "tokenizer_config.json": config,
        "special_tokens_map.json": special,
        "added_tokens.json": {token.content: i for i, token in added.items() if i >= size},
    }
    folder.mkdir(parents=True, exist_ok=True)
    texts = {name: json.dumps(value, indent=2) for name, value in as_json.items() if value}
    for name, text in (texts | {"tokenizer.json": backend.to_str(pretty=True)}).items():
        (folder / name).write_text(text, encoding="utf-8")
    for name, content in carried.items():
        (folder / name).write_bytes(content)


def read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"{file} cannot be read as UTF-8 text: {error}.") from error


def read_settings(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json, completed from older files, with the model's `vocab_size` and `stop_ids`."""

    def read(name: str) -> dict[str, Any]:
        return read_json_file(folder / name) or {}

    settings, older = read("tokenizer_config.json"), read("special_tokens_map.json")
    model = read("config.json")
    generation = text_section(model) | model
    with suppress(UserError, OSError):  # A new run has refused a bad file, and a resumed one has a copy.
        generation = read("generation_config.json") or generation
    stops = generation.get("eos_token_id")
    settings.update(vocab_size=model.get("vocab_size"), stop_ids=stops if type(stops) is list else [stops])
    if "added_tokens_decoder" in settings:
        return older | settings
    added = {i: {"content": token} for token, i in read("added_tokens.json").items()}
    return settings | older | {"added_tokens_decoder": added}


def _read_tokenizer_json(file: Path) -> tokenizers.Tokenizer:
    try:
        backend = tokenizers.Tokenizer.from_file(str(file))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{file} is not a tokenizer ({error}). Download it again.") from error
    backend.no_truncation()
    backend.no_padding()
    if isinstance(backend.model, tokenizers.models.BPE):
        backend.model.dropout = None
    return backend


def added_token(fields: dict[str, Any], **changes: Any) -> tokenizers.AddedToken:
    return tokenizers.AddedToken(**{key: value for key, value in fields.items() if key != "__type"} | changes)


def _add_tokens(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> dict[str, str]:
    """Add the tokens that only the settings list, and return the special ones that have a name."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    for _, token in sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
        if len(token) > 1 or token["content"] not in known:
            backend.add_tokens([added_token(token)])
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {str(n): token for n, token in enumerate(extra)}
    named = {key: value["content"] if isinstance(value, dict) else value for key, value in named.items()}
    named = {key: value for key, value in named.items() if value and isinstance(value, str)}
    added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([added.get(token, token) for token in named.values()])
    return {key: value for key, value in named.items() if not key.isdigit()}


def _own_templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    files = {file.stem: file for file in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").is_file():
        files["default"] = folder / "chat_template.jinja"
    listed = settings.get("chat_template") or {}
    if isinstance(listed, list):
        listed = {entry["name"]: entry["template"] for entry in listed}
    templates = {name: read_text(file) for name, file in files.items()} or listed
    return {"default": templates} if isinstance(templates, str) else templates


def start_ids(backend: tokenizers.Tokenizer) -> list[int]:
    """What the tokenizer puts before a text: its BOS, or nothing."""
    encoding = backend.encode("a")
    return list(encoding.ids[: [*encoding.special_tokens_mask, 0].index(0)])
