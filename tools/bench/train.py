"""Time packtune and its peers side by side, on the same rows and the same trained tokens.

    python tools/bench/train.py short --data FOLDER

Each contestant is a real training run in a process of its own. They take one step each in turn while the
others are suspended, so that a machine whose speed drifts treats all alike. It is for Linux and a CPU;
gpu.py is for GPUs.
"""

import argparse
import json
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from workloads import RANDOM_MODELS, ROWS_PER_STEP, SMOL, write_random_model, write_workload

import packtune
from packtune.commands.entry import friendly_errors
from packtune.config import Config
from packtune.config.load import load_config
from packtune.data.load import load_data
from packtune.data.stages import standard_stages
from packtune.data.tokenizer import load_tokenizer
from packtune.kernels.device import compute_dtype
from packtune.model import read_architecture
from packtune.packing.steps import StepRows

DTYPE = compute_dtype("auto", torch.device("cpu"))  # in which all compute, unless their options say otherwise
# The quickest settings found for each peer on the CPUs in README.md. peer.py explains the flags.
ROW_BY_ROW = ["trl --attention=eager --compile-layers", "unsloth --attention=eager --pad-to=32"]
BEST_SETTINGS = {
    "short": [f"{peer} --rows-per-pass=2" for peer in ROW_BY_ROW],  # Four rows are as quick.
    "chat": ["trl --attention=eager --compile-layers", "unsloth --pad-to=32"],
    "long": ["trl --compile-layers", "unsloth"],  # Eager attention would not fit in memory.
}
BEST_FOR_HYBRIDS = "transformers --chunk=64"  # Compiled, it builds a new graph on most steps.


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
        self.signal(signal.SIGCONT)
        while len(self.metrics()) <= len(self.seconds):
            if self.process.poll() is not None and len(self.metrics()) <= len(self.seconds):
                sys.exit(f"{self.name} ended early:\n{self.folder.with_suffix('.log').read_text()[-3000:]}")
            time.sleep(0.05)
        self.signal(signal.SIGSTOP)
        self.seconds.append(time.perf_counter() - started)

    def signal(self, number: int) -> None:
        """A tiny model can take all its steps in one turn, and end."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, number)

    def peak_memory_gb(self) -> float:
        with suppress(OSError, IndexError):
            status = Path(f"/proc/{self.process.pid}/status").read_text()
            return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e9
        return math.nan

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        self.process.wait()


def start(name: str, command: list[str], folder: Path) -> Run:
    """Start a run, suspended."""
    # A peer in another environment finds our allocator tuning through this path.
    checkout = re.match(r"packtune@(\S+)", name)
    code = Path(checkout[1]).resolve() / "components" if checkout else Path(packtune.__file__).parents[1]
    paths = [str(code), os.environ.get("PYTHONPATH")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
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


def matrix_rate() -> float:
    """The GFLOP/s of a large matmul on this CPU just now: the limit that no trainer can pass."""
    size = 2048
    matrix, output = torch.randn(2, size, size).to(DTYPE)
    seconds = timeit.repeat(
        lambda: torch.mm(matrix, matrix, out=output), number=1, repeat=15 if torch.bfloat16 == DTYPE else 5
    )
    return 2 * size**3 / median(seconds) / 1e9


def report(runs: list[Run], valid_tokens: list[int], warmup: int, rates: list[float]) -> None:
    speeds = [sum(valid_tokens[warmup:]) / sum(run.seconds[warmup:]) for run in runs]
    columns = [
        "Trainer",
        "Valid tokens/s",
        "The first is faster by",
        "In single steps",
        "Loss",
        "Gradient norm",
        "Peak GB",
        "Start, s",
    ]
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for run, speed in zip(runs, speeds, strict=True):
        first, last = run.metrics()[0], run.metrics()[len(valid_tokens) - 1]
        ratios = np.divide(run.seconds, runs[0].seconds)[warmup:]
        cells = [
            run.name,
            f"{speed:,.0f}",
            f"{speeds[0] / speed:.2f}x",
            f"{ratios.min():.2f} to {ratios.max():.2f}",
            f"{first['loss']:.4f} to {last['loss']:.4f}",
            f"{first['grad_norm']:.3f} to {last['grad_norm']:.3f}",
            f"{run.peak_memory_gb():.1f}",
            f"{run.seconds[0] - first['step_time']:.1f}",
        ]
        print(f"| {' | '.join(cells)} |")
    lines = runs[0].metrics()[warmup : len(valid_tokens)]
    if "data_wait" in lines[0]:
        gflops = sum(1e3 * line["tflops_per_gpu"] * line["step_time"] for line in lines)
        seconds = sum(runs[0].seconds[warmup:])
        rate, limit = gflops / seconds, median(rates)
        print(f"\n{runs[0].name} did {rate:.0f} GFLOP/s, {rate / limit:.0%} of the CPU's {limit:.0f},")
        print(f"and waited for data {sum(line['data_wait'] for line in lines) / seconds:.3%} of the time.")


def command(name: str, folder: Path, settings: list[str], args: argparse.Namespace) -> list[str]:
    """How to start the contestant `name`, which is a trainer and its options."""
    trainer, *options = shlex.split(name)
    if trainer.partition("@")[0] == "packtune":
        recipe = (
            ["lora_sft", f"lora.rank={args.lora}", f"lora.alpha={2 * args.lora}"]
            if args.lora
            else ["full_sft"]
        )
        schedule = [f"optimizer.lr={args.lr}", "optimizer.schedule=constant", "optimizer.warmup=0"]
        places = [f"output_dir={folder}", f"data.cache_dir={folder}-cache"]
        return [sys.executable, "-m", "packtune", "run", *recipe, *settings, *schedule, *places, *options]
    python = args.unsloth_python if trainer == "unsloth" else sys.executable
    flags = [f"--model={args.model}", f"--rows={args.rows}", f"--lr={args.lr}", f"--lora={args.lora}"]
    flags += ["--precision=fp32", "--weights=float32"] * (torch.float32 == DTYPE)
    places = [f"--data={args.peer_data}", f"--output={folder}"]
    return [python, str(Path(__file__).resolve().with_name("peer.py")), trainer, *flags, *places, *options]


def race(runs: list[Run], valid_tokens: list[int], warmup: int) -> None:
    rates = []
    for step, tokens in enumerate(valid_tokens):
        for run in runs:
            run.take_turn()
            line = run.metrics()[step]
            learning = f"loss {line['loss']:.4f}  grad_norm {line['grad_norm']:.4f}"
            print(
                f"step {step + 1:2} {tokens / run.seconds[step]:6.0f} tokens/s  {learning}  {run.name}",
                flush=True,
            )
        rates.append(matrix_rate())
    report(runs, valid_tokens, warmup, rates)


def main(args: argparse.Namespace, scratch: Path) -> None:
    if args.model in RANDOM_MODELS:
        args.model = write_random_model(args.model, scratch / args.model)
    if Path(args.model).exists():
        args.model = str(Path(args.model).resolve())
    args.rows = args.rows or ROWS_PER_STEP.get(args.workload, 32)
    architecture = read_architecture(args.model)
    file = write_workload(args.workload, args.data, scratch, architecture.vocab_size).resolve()
    settings = [f"model.path={args.model}", f"data.train={file}", f"batch.size={args.rows}"]
    tokenized = scratch / "peer-rows.jsonl"
    valid_tokens = write_peer_rows(
        [*settings, f"data.cache_dir={scratch}"], args.warmup + args.steps, tokenized
    )
    args.peer_data = file if args.raw else tokenized

    peers = BEST_SETTINGS.get(args.workload, ROW_BY_ROW)
    if any(layer.mixers for layer in architecture.layers):
        peers = [BEST_FOR_HYBRIDS] if hasattr(architecture.settings, "chunk_size") else ROW_BY_ROW
    installed = [name for name in peers if args.unsloth_python or "unsloth" not in name]
    with ExitStack() as stack:
        runs = []
        for number, name in enumerate(args.contestants or ["packtune", *installed]):
            folder = scratch / f"run-{number}"
            runs.append(start(name, command(name, folder, settings, args), folder))
            stack.callback(runs[-1].kill)
        race(runs, valid_tokens, args.warmup)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("workload", help=f"{', '.join(ROWS_PER_STEP)}, or a data file")
    add("--data", type=Path, default=Path(), help="holds gsm8k_train.jsonl and oasst_chats.jsonl")
    add("--model", default=SMOL, help=f"a hub id, a folder, or a random {', '.join(RANDOM_MODELS)}")
    add("--lora", type=int, default=0, metavar="RANK", help="train adapters on all linear layers")
    add("--lr", type=float, default=2e-5)
    add("--rows", type=int, help="rows in a step")
    add("--steps", type=int, default=4, help="steps that are timed")
    add("--warmup", type=int, default=2, help="steps before those")
    add("--unsloth-python", help="the Python of an environment that has Unsloth")
    add(
        "--contestants",
        nargs="+",
        help="as in 'packtune train.compile=false' packtune@CHECKOUT 'trl --compile'",
    )
    add("--raw", action="store_true", help="peers tokenize the file themselves; only start-up then compares")
    return parser.parse_args()


if __name__ == "__main__":
    with friendly_errors(), tempfile.TemporaryDirectory() as scratch_folder:
        main(parse_arguments(), Path(scratch_folder))
