"""Find a model's files, in a folder or on the Hugging Face hub."""

import glob
import json
import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from logging import ERROR
from pathlib import Path

from safetensors import SafetensorError, safe_open

from packtune.errors import UserError

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
# What a run leaves beside its model, each known by one of its files.
NOT_MODELS = {
    "run.json": "a run's folder. Once the run has finished, its model is {}/model",
    "state.json": "a checkpoint. Make a model of it: packtune export {} DEST",
    "adapter_config.json": "a LoRA adapter. Give its base model, or the merged model/ that a run leaves",
}


def is_hub_id(path: str) -> bool:
    """Whether `path` has the form owner/name and names nothing on disk."""
    return bool(HUB_ID.fullmatch(path)) and not Path(path).exists()


def model_folder(path: str, files: Sequence[str]) -> Path:
    """The local folder for `path`. For a hub id, `files` (glob patterns) are fetched unless cached."""
    if is_hub_id(path):
        return hub_folder(path, list(files))
    folder = Path(path).expanduser()
    if folder.is_file():
        raise UserError(f"{path} is a file. Give the folder that holds the model.")
    if not folder.is_dir():
        raise UserError(f"{path}: no such file or folder. Give a folder, or a hub id like owner/name.")
    if files[0] == "config.json" and not (folder / files[0]).exists():  # An adapter does have a tokenizer.
        for file, what in NOT_MODELS.items():
            if (folder / file).exists():
                raise UserError(f"{path} is {what.format(folder)}.")
    return folder


def weight_files(path: str) -> dict[str, Path]:
    """The file that holds each tensor of a model's folder or hub id. Empty if it has no safetensors."""
    folder = model_folder(path, [SINGLE, INDEX])
    if (folder / SINGLE).exists():
        return dict.fromkeys(tensor_names(folder / SINGLE), folder / SINGLE)
    if not (index := folder / INDEX).exists():
        return {}
    try:
        files = {name: Path(file) for name, file in json.loads(index.read_bytes())["weight_map"].items()}
    except (ValueError, RecursionError) as error:
        raise UserError(f"{index} is damaged: it is not JSON ({error}). Download or copy it anew.") from None
    except (LookupError, TypeError, AttributeError):
        files = {}
    if not files:
        raise UserError(f"{index} is damaged: it needs a weight_map of file names. Download or copy it anew.")
    shards = sorted(set(files.values()))
    # Names are checked, and links are not followed: every file in the hub's cache links out of its folder.
    if outside := [shard for shard in shards if shard.is_absolute() or ".." in shard.parts]:
        raise UserError(f"{index} names {outside[0]}, which is outside its folder. Put the weights inside.")
    folder = model_folder(path, [glob.escape(str(shard)) for shard in shards])
    held = {shard: set(tensor_names(folder / shard)) for shard in shards}
    if lost := [name for name, shard in files.items() if name not in held[shard]]:
        raise UserError(f"{index} puts {lost[0]} in {files[lost[0]]}, which lacks it. Download both anew.")
    return {name: folder / shard for name, shard in files.items()}


def tensor_names(file: Path) -> list[str]:
    """The tensors in a safetensors file, once its header is known to fit its size."""
    try:
        with safe_open(file, framework="numpy") as tensors:
            return list(tensors.keys())
    except (OSError, SafetensorError) as error:
        raise UserError(f"{file} is missing or damaged ({error}). Download or copy it again.") from None


def hub_folder(repo: str, files: list[str]) -> Path:
    """A cached model costs no request and keeps its revision, so a resumed run finds it unchanged."""
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download

    absent = errors.CachedRepoTreeNotFoundError, errors.LocalEntryNotFoundError, errors.HFValidationError
    try:
        get_cached_repo_tree(repo)  # Without the list of its files, half a snapshot would pass for whole.
        return Path(snapshot_download(repo, allow_patterns=files, local_files_only=True))
    except errors.IncompleteSnapshotError as error:
        revision = Path(error.snapshot_path).name
    except absent:
        revision = None
    return download(repo, files, "model", revision)


def download(repo: str, files: list[str] | None, kind: str, revision: str | None) -> Path:
    """Fetch `files` (glob patterns, or None for all) of a "model" or "dataset", and give its local folder."""
    from huggingface_hub import logging, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with ExitStack() as quiet:
        quiet.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity(ERROR)
        is_large = kind == "dataset" or any(pattern.endswith(".safetensors") for pattern in files or ())
        if not (is_large and sys.stderr.isatty()):
            quiet.enter_context(disable_progress_bars())
        try:
            return Path(snapshot_download(repo, repo_type=kind, revision=revision, allow_patterns=files))
        except Exception as error:  # The hub's HTTP client changes between releases, and has its own errors.
            raise UserError(explain(repo, kind, error)) from error


def explain(repo: str, kind: str, error: Exception) -> str:
    from huggingface_hub import errors, is_offline_mode

    log_in = "run `hf auth login`, or set HF_TOKEN to a token from https://huggingface.co/settings/tokens"
    if isinstance(error, errors.GatedRepoError):
        page = f"https://huggingface.co/{'datasets/' if kind == 'dataset' else ''}{repo}"
        return f"{repo} is gated. Accept its terms at {page}, then {log_in}."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        remedy = f"the hub has no such {kind}. Check the spelling. If it is private, {log_in}."
    elif is_offline_mode():
        remedy = f"files of the {kind} are not in the cache. Unset HF_HUB_OFFLINE to download them."
    else:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        remedy = f"the download from the hub failed ({cause}). Check the network, then run again."
    if kind == "dataset":
        return f"hf://datasets/{repo} could not be fetched: {remedy}"
    if (owner := Path(repo).parent).is_dir():  # more likely a slip in a local path
        return f"{repo}: no such file or folder in {owner.resolve()}. Check the spelling."
    return f"{repo}: no such folder, and {remedy}"
