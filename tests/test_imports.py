"""Imports run one way: training -> model -> packing -> data."""

import ast

from packtune.shipped import PACKAGE

LAYERS = ["data", "packing", "model", "training"]


def direct_imports(file):
    """Those inside functions too. `from a import b` gives `a` and `a.b`, since b may be a module."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def test_no_layer_reaches_a_later_one_even_through_other_modules():
    files = PACKAGE.rglob("*.py")
    modules = {".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts): file for file in files}
    imports = {name: modules.keys() & direct_imports(file) for name, file in modules.items()}
    for number, layer in enumerate(LAYERS):
        reached = {name for name in modules if name.startswith(f"packtune.{layer}.")}
        assert reached
        while new := set().union(*map(imports.get, reached)) - reached:
            reached |= new
        assert not {name for name in reached if name.split(".")[1] in LAYERS[number + 1 :]}, layer
