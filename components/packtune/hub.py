"""Find a model's files, in a folder or on the Hugging Face hub."""

import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from logging import ERROR
from pathlib import Path

from packtune.errors import UserError

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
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


def hub_folder(repo: str, files: list[str]) -> Path:
    """A cached model costs no request and keeps its revision, so a resumed run finds it unchanged."""
    from huggingface_hub import errors, get_cached_repo_tree, logging, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    revision = None
    absent = errors.CachedRepoTreeNotFoundError, errors.LocalEntryNotFoundError, errors.HFValidationError
    with suppress(*absent):
        get_cached_repo_tree(repo)  # Without the list of its files, half a snapshot would pass for whole.
        try:
            return Path(snapshot_download(repo, allow_patterns=files, local_files_only=True))
        except errors.IncompleteSnapshotError as error:
            revision = Path(error.snapshot_path).name

    with ExitStack() as quiet:
        quiet.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity(ERROR)
        has_weights = any(pattern.endswith(".safetensors") for pattern in files)
        if not (has_weights and sys.stderr.isatty()):
            quiet.enter_context(disable_progress_bars())
        try:
            return Path(snapshot_download(repo, revision=revision, allow_patterns=files))
        except Exception as error:  # The hub's HTTP client changes between releases, and has its own.
            raise UserError(explain(repo, error)) from error


def explain(repo: str, error: Exception) -> str:
    from huggingface_hub import errors, is_offline_mode

    log_in = "run `hf auth login`, or set HF_TOKEN to a token from https://huggingface.co/settings/tokens"
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then {log_in}."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        remedy = f"and the hub has no such model. Check the spelling. If it is private, {log_in}."
    elif is_offline_mode():
        remedy = "and the model is not in the cache. Unset HF_HUB_OFFLINE to download it."
    else:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        remedy = f"and the download from the hub failed ({cause}). Check the network, then run again."
    owner = Path(repo).parent
    if owner.is_dir():  # more likely a slip in a local path
        return f"{repo}: no such file or folder in {owner.resolve()}. Check the spelling."
    return f"{repo}: no such folder, {remedy}"
