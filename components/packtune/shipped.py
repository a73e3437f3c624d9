"""Find what a user names: a path, or one of the recipes and configs that ship as plain files."""

import difflib
import errno
import os
import re
from collections.abc import Iterable
from pathlib import Path

from packtune.errors import UserError

PACKAGE = Path(__file__).resolve().parent
# A wheel holds them inside the package; a checkout, at its root.
ROOT = PACKAGE if (PACKAGE / "recipes").is_dir() else PACKAGE.parents[1]
PATTERNS = {"recipe": "recipes/*.py", "config": "configs/*.yaml"}


def shipped_files(*kinds: str) -> list[Path]:
    return [file for kind in kinds for file in sorted(ROOT.glob(PATTERNS[kind]))]


def find_shipped(name: str, *kinds: str) -> Path:
    """The shipped file called `full_sft`, `full_sft.py` or `recipes/full_sft.py`, say."""
    files = shipped_files(*kinds)
    for file in files:
        if Path(name) in (Path(file.stem), Path(file.name), file.relative_to(ROOT)):
            return file
    guess = did_you_mean(Path(name).stem, [file.stem for file in files])
    raise UserError(f"{name}: no such {' or '.join(kinds)}.{guess} `packtune ls` lists those that ship.")


def find_file(name: str, kind: str) -> Path:
    """The user's own file at that path, or else the shipped one of that name."""
    path = Path(user_path(name)).expanduser()
    return path if path.is_file() else find_shipped(name, kind)


def user_path(path: str) -> str:
    """`path`, in a form that pathlib can expand and resolve. For every path that a user gives."""
    tilde = re.match("~[^/]+", str(Path(path)))
    if tilde and (path.startswith("./") or os.path.lexists(tilde[0])):
        path = str(Path(path).absolute())  # It is a file such as ~old.csv, and not a user's home.
    try:
        os.stat(os.path.realpath(Path(path).expanduser()))  # noqa: PTH116
    except RuntimeError:
        raise UserError(f"{path}: no such user's home folder. For your own, start with ~/.") from None
    except ValueError as error:  # a NUL, or a character that the locale cannot encode
        raise UserError(f"{path!r} is not a path that this system and locale allow: {error}.") from None
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENAMETOOLONG):
            raise UserError(f"{path}: {error.strerror}.") from None
    return path


def personal_cache() -> Path:
    """Where tokens are cached, if not beside their data."""
    home = Path(user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")).expanduser()
    return home / "packtune" / "index-cache"


def shipped_data(path: str) -> str:
    """`path`, or the shipped one if it is `configs/NAME` and absent, so a copied config works anywhere."""
    path = user_path(path)
    is_shipped = re.match("configs/.", path) and not Path(path).exists() and (ROOT / path).exists()
    return str(ROOT / path) if is_shipped else path


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
