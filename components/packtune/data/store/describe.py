"""Hash files, values and stages, so that a cache entry's name changes whenever its content could."""

import ast
import dis
import hashlib
import inspect
import io
import pickle
import re
import sys
from collections.abc import Iterator, Mapping
from functools import cache, cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import xxhash

from packtune.data.rows import Stage
from packtune.data.stages import stage_function, stage_name
from packtune.data.tokenizer import Tokenizer
from packtune.errors import UserError

ALWAYS_HASHED = 1 << 23  # bytes: up to this size, it is no trouble to read a whole file at each start


def hash_file(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


def hash_value(value: object) -> str:
    """The hash of plain data: numbers, text, and lists and dicts of them."""
    return xxhash.xxh3_128_hexdigest(ascii(value).encode())


@cache
def hash_data_package() -> str:
    """A hash of the code of `packtune.data`. Comments, docstrings and layout do not count."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hash_value([ast.dump(_without_docstrings(ast.parse(file.read_bytes()))) for file in files])


def _without_docstrings(node: Any) -> Any:
    if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
        node.body = list(map(_without_docstrings, node.body[ast.get_docstring(node, False) is not None :]))
    return node


def describe_stage(stage: Stage) -> dict[str, Any]:
    """A stage's name, its arguments (defaults included) and the hash of its code."""
    parameters = inspect.signature(stage).parameters.values()
    arguments = {p.name: p.default for p in parameters if p.default is not p.empty}
    if isinstance(stage, partial):
        arguments |= stage.keywords | {str(position): value for position, value in enumerate(stage.args)}
    try:
        return {
            "name": stage_name(stage),
            "arguments": {name: _describe(arguments[name]) for name in sorted(arguments)},
            "code": _describe(stage_function(stage)),
        }
    except (pickle.PickleError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise UserError(
            f"The cache cannot tell when the stage {stage_name(stage)} changes ({error}). Give the stage, or "
            "the object that it uses, a `fingerprint` attribute: a string that changes when its result does."
        ) from error


def _describe(value: Any) -> Any:
    """A number or text as it is, and anything else as the hash of its pickle."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    _CodePickler(pickled := io.BytesIO()).dump(value)
    return xxhash.xxh3_128_hexdigest(pickled.getbuffer())


class _CodePickler(pickle.Pickler):
    """Pickles the user's code by content where pickle would only name it. The result is never loaded."""

    def persistent_id(self, value: Any) -> Any:
        """A set's order, and which equal strings are one object, differ from one process to the next."""
        if isinstance(value, set | frozenset):
            return sorted(map(_describe, value), key=ascii)
        return ascii(value) if type(value) is str else None

    def reducer_override(self, value: Any) -> Any:
        if value is object or (parts := _parts(value)) is None:
            return NotImplemented
        return object, (), [parts]  # As an object's state, the parts may refer back to it.


def _parts(value: Any) -> Any:
    """What stands for `value`, or None if its own pickle does."""
    match value:
        case Tokenizer():
            return value.fingerprint, value.stops
        case object(fingerprint=str(fingerprint)):
            return fingerprint
        case FunctionType() | type() | ModuleType() if library := _library(value):
            return library, getattr(value, "__qualname__", None), vars(value).get("__wrapped__")
        case FunctionType():
            used = [value.__globals__.get(name) for name in _global_names(value.__code__)]
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), used, cells
        case CodeType():
            return value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable
        case type() | ModuleType():
            members = [(k, v) for k, v in vars(value).items() if not k.startswith("__annotate")]
            own = [(k, v) for k, v in members if callable(v) or not k.startswith(("__", "_abc_"))]
            return own, getattr(value, "__bases__", None)
        case MethodType():
            return value.__func__, value.__self__
        case property(fget=function) | cached_property(func=function) | object(__wrapped__=function):
            return function
        case Path() if value.is_file():
            return hash_file(value)
        case Mapping() if not isinstance(value, dict):
            return dict(value)
    return None


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (op.argval for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _global_names(inner)


def _library(value: FunctionType | type | ModuleType) -> str | None:
    """The installed module that `value` comes from, with its version. None for your own code or a closure."""
    if isinstance(value, FunctionType) and "<locals>" in value.__qualname__:
        return None
    name = value.__name__ if isinstance(value, ModuleType) else value.__module__
    package = str(name).partition(".")[0]
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    standard = package in sys.stdlib_module_names and (not file or file.startswith(sys.base_prefix))
    if package == "packtune" or standard:
        return name
    if package != "__main__" and re.search("(site|dist)-packages", file):
        return f"{name} {getattr(sys.modules[package], '__version__', '')} {hash_file(Path(file))}"
    return None
