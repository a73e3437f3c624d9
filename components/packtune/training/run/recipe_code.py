"""A digest of the user's own code: a recipe, and the modules that it imports."""

import ast
import hashlib
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from packtune.shipped import ROOT

# Listed, because users of a checkout keep their own recipes in the same folder.
SHIPPED_RECIPES = ("full_sft", "lora_sft", "pretrain", "dpo", "distill")


def is_shipped(recipe: str) -> bool:
    return Path(recipe).resolve() in [ROOT / "recipes" / f"{name}.py" for name in SHIPPED_RECIPES]


def code_digest(recipe: str) -> str:
    """Comments, layout and paths do not count, nor do packtune and installed libraries. No code is run."""
    files, code = [Path(recipe).resolve()], []
    for file in files:  # The list grows as imports are found.
        tree = ast.parse(file.read_bytes())
        code.append(ast.unparse(tree))
        for name in _imported_names(tree):
            files += [module for module in _own_files(name, file, files[0].parent) if module not in files]
    return hashlib.sha256("\0".join(code).encode()).hexdigest()[:16]


def _imported_names(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):  # `from a import b` may name the module a.b.
                prefix = "." * level + (f"{module}." if module else "")
                yield from (prefix + alias.name for alias in names)
            case ast.Call(function, [ast.Constant(str(name)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    yield name


def _own_files(name: str, importer: Path, recipe_folder: Path) -> list[Path]:
    """The user's files that importing `name` runs: the module's, and those of the packages above it."""
    parts, roots = name.lstrip(".").split("."), [recipe_folder]
    if level := len(name) - len(name.lstrip(".")):
        roots = list(importer.parents[level - 1 : level])
    elif parts[0] not in ("packtune", "__main__", *sys.stdlib_module_names):
        with suppress(ValueError):  # It may be on PYTHONPATH, or in an editable install.
            if (spec := find_spec(parts[0])) and (spec.has_location or spec.submodule_search_locations):
                for place in spec.submodule_search_locations or [str(spec.origin)]:
                    if not re.search("(site|dist)-packages", str(place)):
                        roots.append(Path(place).parent)
    stems = [root.joinpath(*parts[: depth + 1]) for root in roots for depth in range(len(parts))]
    files = (Path(f"{stem}{ending}") for stem in stems for ending in ("/__init__.py", ".py"))
    return list(dict.fromkeys(file.resolve() for file in files if file.is_file()))
