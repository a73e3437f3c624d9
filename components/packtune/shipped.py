"""Find the recipes, configs and tools that ship as plain files."""

import difflib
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
    path = Path(name).expanduser()
    return path if path.is_file() else find_shipped(name, kind)


def shipped_data(path: str) -> str:
    """`path`, or the shipped one if it is `configs/NAME` and absent, so a copied config works anywhere."""
    is_shipped = re.match("configs/.", path) and not Path(path).exists() and (ROOT / path).exists()
    return str(ROOT / path) if is_shipped else path


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
