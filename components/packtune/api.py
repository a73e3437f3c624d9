"""Run a recipe from a script or a notebook."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from packtune.errors import UserError

FOLDER_NOTE = "PACKTUNE_FOLDER_NOTE"  # names a file, in which a run that ends leaves its folder's path


class Result(NamedTuple):
    """What a finished run has left. `adapter` and `best` are None where it has none."""

    output_dir: Path
    model: Path | None
    adapter: Path | None
    best: Path | None
    metrics: list[dict[str, Any]]  # the lines of metrics.jsonl

    def __repr__(self) -> str:
        return f"Result({str(self.output_dir)!r}, {len(self.metrics)} steps)"

    @property
    def eval_loss(self) -> float | None:
        """That of `model`."""
        return self.metrics[-1].get("eval_loss") if self.metrics else None


def run(
    recipe: str | os.PathLike[str],
    settings: Mapping[str, Any] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    nproc: int = 1,
) -> Result:
    """`packtune run`, with `settings` by dotted key or in sections. Data may also be rows in memory.

    It trains in a process of its own, which leaves this one's memory, GPU and torch settings as they were.
    A mistake raises UserError. An interrupt saves the step, and the same call then goes on from there.
    """
    command = [sys.executable, "-uPm", "packtune", "run", os.fspath(recipe), f"--nproc={nproc}"]
    command += [*_overrides(settings or {}), *[f"--config={config}"] * (config is not None)]
    with tempfile.NamedTemporaryFile() as note:
        status, output = _relay(command, {**os.environ, FOLDER_NOTE: note.name, "PYTHONIOENCODING": "utf-8"})
        folder = Path(os.fsdecode(note.read()))
    if status == 1 and (errors := re.findall(r"(?ms).*^Error: (.*)", output)):
        raise UserError(errors[0].strip())
    if status:
        raise RuntimeError(f"The run ended with status {status}. Its last output:\n{output[-4000:]}")
    if not folder.is_absolute():
        raise UserError(f"{recipe} has ended without a result, which comes from `training.open_run`.")
    model, adapter, best = (path if (path := folder / n).is_dir() else None for n in Result._fields[1:4])
    lines = file.read_bytes().splitlines() if (file := folder / "metrics.jsonl").exists() else []
    return Result(folder, model, adapter, best, [json.loads(line) for line in lines if line.startswith(b"{")])


def _overrides(settings: Mapping[str, Any]) -> Iterator[str]:
    """Each setting as `key=value`, with any rows in memory saved as a file."""
    from packtune.config.data import Source, with_rows_saved

    def plain(value: Any) -> Any:
        if isinstance(value, Source | Mapping):
            return dict(value if isinstance(value, Mapping) else vars(value))
        if not (isinstance(value, os.PathLike) or hasattr(value, "tolist")):
            raise UserError(f"{key} is given a {type(value).__name__}, and settings are plain data.")
        return value.tolist() if hasattr(value, "tolist") else os.fspath(value)

    flat = dict(settings)
    if isinstance(flat.get("data"), Mapping):
        flat = {f"data.{key}": value for key, value in flat.pop("data").items()} | flat
    for key, value in flat.items():
        if key in ("data.train", "data.eval"):
            value = with_rows_saved(value, flat.get("data.cache_dir"), key)
        text = json.dumps(value, ensure_ascii=False, default=plain)
        # YAML reads JSON, but for these characters.
        yield f"{key}=" + re.sub(
            "[\x7f-\x9f\u2028\u2029\ufeff-\uffff]", lambda c: f"\\u{ord(c[0]):04x}", text
        )


def _relay(command: list[str], environment: dict[str, str]) -> tuple[int, str]:
    """Run `command`, printing its output where a notebook shows it. Gives its status and last lines."""
    options: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "env": environment}
    lines, interrupted = list[str](), False
    with subprocess.Popen(command, encoding="utf-8", errors="replace", **options) as process:
        while process.stdout and process.returncode is None:
            try:
                for line in process.stdout:
                    lines = [*lines[-500:], line]
                    print(line, end="", flush=True)
                process.wait()
            except KeyboardInterrupt:
                interrupted = True
                process.send_signal(signal.SIGINT)
    if interrupted:
        raise KeyboardInterrupt
    return process.returncode, "".join(lines)
