"""Find a model's files, in a folder or on the Hugging Face hub."""

from collections.abc import Sequence
from pathlib import Path

from packtune.errors import UserError


def model_folder(path: str, files: Sequence[str]) -> Path:
    """The local folder for `path`. For a hub id, the `files` (glob patterns) are downloaded first."""
    folder = Path(path).expanduser()
    if folder.is_dir():
        return folder
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(path, allow_patterns=list(files)))
    except (OSError, ValueError) as error:
        raise UserError(f"{path}: no such folder, and the hub has no such model.") from error
