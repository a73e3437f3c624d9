"""Imports run one way, the light commands stay light, and the public names stay."""

import ast
import graphlib
import pkgutil

import pytest
import tiny
from commands import packtune

from packtune.shipped import PACKAGE, ROOT

# Each of these imports only from those before it.
ORDER = "errors launch atomic shipped hub config api data packing kernels model objectives training commands"
PUBLIC = ["commands", "data", "model", "objectives", "packing", "training"]
# What the manual of release 0.1 imports in its Python examples.
RELEASED = {
    "data.config": "DataConfig TokenizerConfig",
    "data.nodes": "stream_rows",
    "data.rows": "Location Pair Row Sample",
    "data.stages": "standard_stages",
    "data.tokenize": "tokenize",
    "data.tokenizer": "load_tokenizer",
    "launch": "tune_process",
    "model.split_attention": "form_groups",
    "model.weights": "load_model",
    "packing.config": "BatchConfig",
    "packing.pack": "pack",
    "packing.positions": "make_position_ids",
    "packing.steps": "batch_rows",
}
FILES = {
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
}


def imports_of(file):
    """The modules of packtune that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from FILES.keys() & {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from FILES.keys() & {name if name in FILES else node.module for name in names}


def test_each_package_imports_only_from_those_before_it():
    def place(module):
        return [*ORDER.split(), "", "__main__"].index([*module.split("."), ""][1])

    for module, file in FILES.items():
        assert not [other for other in imports_of(file) if place(other) > place(module)], module


def test_no_modules_import_each_other_in_a_circle():
    imports = {module: set(imports_of(file)) for module, file in FILES.items()}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(FILES)


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("recipes/*.py")), ids=lambda file: file.stem)
def test_recipes_import_only_the_packages_public_faces(recipe):
    lines = [node for node in ast.walk(ast.parse(recipe.read_bytes())) if isinstance(node, ast.ImportFrom)]
    modules = {node.module for node in lines if node.module.startswith("packtune")}
    assert modules and modules <= {"packtune", "packtune.config", *(f"packtune.{name}" for name in PUBLIC)}


@pytest.mark.parametrize("module", RELEASED)
def test_the_released_manuals_imports_work(module):
    assert all(
        callable(pkgutil.resolve_name(f"packtune.{module}:{name}")) for name in RELEASED[module].split()
    )


@pytest.mark.parametrize("command", ["inspect", "prepare", "inspect lora_sft", "run full_sft --help"])
def test_looking_at_data_never_imports_transformers(tiny_model, tmp_path, command):
    settings = [f"model.path={tiny_model}", f"data.train={tiny.write_chats(tmp_path / 'chats.jsonl', 3)}"]
    result = packtune(*command.split(), *settings, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 0 and ("3 rows read" in result.stdout or "usage:" in result.stdout)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "packtune.commands.cli" in imported and "transformers" not in imported
