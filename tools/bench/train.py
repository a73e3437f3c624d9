"""Time packtune and its peers side by side, on the same rows and the same trained tokens.

    python tools/bench/train.py short --data FOLDER

Each contestant is a real training run in a process of its own. They take one step each in turn while the
others are suspended, so that a machine whose speed drifts treats all alike. Linux only.
"""

import argparse
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from workloads import ROWS_PER_STEP, write_workload

import packtune
from packtune.config import Config
from packtune.config_file import load_config
from packtune.data.load import load_data
from packtune.data.stages import standard_stages
from packtune.data.tokenizer import load_tokenizer
from packtune.launch import friendly_errors
from packtune.model.spec import read_spec
from packtune.packing.steps import StepRows

LEARNING_RATE = 2e-5
# The quickest settings found for each peer on the CPU in docs/performance.md. peer.py explains the flags.
BEST_SETTINGS = {
    "short": ["trl", "unsloth"],
    "chat": ["trl", "unsloth"],
    "prompted": ["trl", "unsloth"],
    "long": ["trl", "unsloth"],
}


@dataclass
class Run:
    name: str
    folder: Path
    process: subprocess.Popen[bytes]
    seconds: list[float] = field(default_factory=list)  # of each turn, by the benchmark's own clock

    def metrics(self) -> list[dict[str, Any]]:
        file = self.folder / "metrics.jsonl"
        return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    def take_turn(self) -> None:
        """Let the run go on until it has logged one more step."""
        started = time.perf_counter()
        os.killpg(self.process.pid, signal.SIGCONT)
        while len(self.metrics()) <= len(self.seconds):
            if self.process.poll() is not None:
                sys.exit(f"{self.name} ended early:\n{self.folder.with_suffix('.log').read_text()[-3000:]}")
            time.sleep(0.02)
        os.killpg(self.process.pid, signal.SIGSTOP)
        self.seconds.append(time.perf_counter() - started)

    def peak_memory_gb(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e9

    def kill(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


def start(name: str, command: list[str], folder: Path) -> Run:
    """Start a run, suspended."""
    # A peer in another environment finds our allocator tuning through this path.
    environment = {**os.environ, "PYTHONPATH": str(Path(packtune.__file__).parent.parent)}
    with folder.with_suffix(".log").open("w") as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, env=environment, cwd=folder.parent, start_new_session=True
        )
    os.killpg(process.pid, signal.SIGSTOP)
    return Run(name, folder, process)


def write_peer_rows(settings: list[str], steps: int, file: Path) -> list[int]:
    """Write the rows of packtune's first steps as tokens and labels. Gives each step's valid tokens."""
    cfg = load_config(Config, None, settings)
    stages = standard_stages(cfg.data, load_tokenizer(cfg.tokenizer))
    data, _ = load_data(cfg.data, stages, cfg.train.seed, quiet=True)
    valid_tokens = []
    with file.open("w") as rows:
        # One step more than is timed, so that no peer finishes before its memory is read.
        for batch in islice(StepRows(data, cfg.batch), steps + 1):
            samples = [sample for row in batch.rows for sample in row.samples]
            if len(samples) != cfg.batch.size:
                sys.exit("The peers need whole steps of one sample a row. Take fewer steps, or other data.")
            valid_tokens.append(sum(len(sample.input_ids) for sample in samples))
            for ids, trained in samples:
                print(
                    json.dumps({"input_ids": ids.tolist(), "labels": np.where(trained, ids, -100).tolist()}),
                    file=rows,
                )
    return valid_tokens[:steps]


def report(runs: list[Run], valid_tokens: list[int], warmup: int) -> None:
    speeds = [sum(valid_tokens[warmup:]) / sum(run.seconds[warmup:]) for run in runs]
    print(
        f"\n| Trainer | Valid tokens/s | {runs[0].name} is faster by | Loss, first and last step | Gradient norm, first and last | Peak GB | Seconds to first step |"
    )
    print("|---" * 7 + "|")
    for run, speed in zip(runs, speeds, strict=True):
        first, last = run.metrics()[0], run.metrics()[len(valid_tokens) - 1]
        print(
            f"| {run.name} | {speed:,.0f} | {speeds[0] / speed:.2f}x | {first['loss']:.4f}, {last['loss']:.4f} "
            f"| {first['grad_norm']:.3f}, {last['grad_norm']:.3f} | {run.peak_memory_gb():.1f} "
            f"| {run.seconds[0] - first['step_time']:.1f} |"
        )


def main(args: argparse.Namespace, scratch: Path) -> None:
    model = str(Path(args.model).resolve()) if Path(args.model).exists() else args.model
    file = write_workload(args.workload, args.data, scratch, read_spec(model).vocab_size).resolve()
    rows = args.rows or ROWS_PER_STEP.get(args.workload, 32)
    settings = [f"model.path={model}", f"data.train={file}", f"batch.size={rows}"]
    peer_rows = scratch / "peer-rows.jsonl"
    valid_tokens = write_peer_rows(
        [*settings, f"data.cache_dir={scratch}"], args.warmup + args.steps, peer_rows
    )

    def command(name: str, folder: Path) -> list[str]:
        trainer, *options = shlex.split(name)
        if trainer == "packtune":
            schedule = [f"optimizer.lr={LEARNING_RATE}", "optimizer.schedule=constant", "optimizer.warmup=0"]
            places = [f"output_dir={folder}", f"data.cache_dir={folder}-cache"]
            return [
                sys.executable,
                "-m",
                "packtune",
                "run",
                "full_sft",
                *settings,
                *schedule,
                *places,
                *options,
            ]
        python = args.unsloth_python if trainer == "unsloth" else sys.executable
        given = {
            "model": model,
            "data": file if args.raw else peer_rows,
            "output": folder,
            "rows": rows,
            "lr": LEARNING_RATE,
        }
        flags = [f"--{flag}={value}" for flag, value in given.items()]
        return [python, str(Path(__file__).resolve().with_name("peer.py")), trainer, *flags, *options]

    peers = BEST_SETTINGS.get(args.workload, BEST_SETTINGS["short"])
    names = args.contestants or [
        "packtune",
        *(name for name in peers if args.unsloth_python or "unsloth" not in name),
    ]
    with ExitStack() as stack:
        runs = []
        for number, name in enumerate(names):
            folder = scratch / f"run-{number}"
            runs.append(start(name, command(name, folder), folder))
            stack.callback(runs[-1].kill)
        for step, tokens in enumerate(valid_tokens):
            for run in runs:
                run.take_turn()
                line = run.metrics()[step]
                speed, learning = (
                    tokens / run.seconds[step],
                    f"loss {line['loss']:.4f}  grad_norm {line['grad_norm']:.4f}",
                )
                print(f"step {step + 1:2}  {speed:6.0f} tokens/s  {learning}  {run.name}", flush=True)
        report(runs, valid_tokens, args.warmup)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workload", help=f"{', '.join(ROWS_PER_STEP)}, or a data file")
    parser.add_argument(
        "--data", type=Path, default=Path(), help="holds gsm8k_train.jsonl and oasst_chats.jsonl"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, help="rows in a step")
    parser.add_argument("--steps", type=int, default=4, help="steps that are timed")
    parser.add_argument("--warmup", type=int, default=2, help="steps before those")
    parser.add_argument("--unsloth-python", help="the Python of an environment that has Unsloth")
    parser.add_argument(
        "--contestants", nargs="+", help="as in 'packtune train.compile=false' 'trl --compile'"
    )
    parser.add_argument(
        "--raw", action="store_true", help="peers tokenize the file themselves; for start-up only"
    )
    with friendly_errors(), tempfile.TemporaryDirectory() as scratch_folder:
        main(parser.parse_args(), Path(scratch_folder))
