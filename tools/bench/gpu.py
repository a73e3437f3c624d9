"""Test the GPU path, then time packtune and its peers on it, offline, and write a table as it goes.

    python tools/bench/gpu.py

The first five minutes hold the tests that compile no layer, and packtune against one peer at 0.5B.
Contestants run one after another, so that each has all of the memory. One that fails is noted, and the rest
go on. Without a GPU this is a rehearsal on tiny models. Linux only.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "components"))  # packtune need not be installed
os.environ["HF_HUB_OFFLINE"] = "1"
# One GPU for all. A peer would spread over every one that it sees, and take more rows in a step.
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]

import numpy as np  # noqa: E402
import torch  # noqa: E402
from stand_ins import model_config, write_model, write_rows, write_sets  # noqa: E402
from train import command, start, write_peer_rows  # noqa: E402
from workloads import write_workload  # noqa: E402

from packtune.commands.entry import friendly_errors  # noqa: E402

SETS = ("gsm8k_train.jsonl", "oasst_chats.jsonl")
PEER_PASS_TOKENS = {"0.5B": 24_000, "1.5B": 16_000, "experts": 16_000}  # at most, on average
COMPILED = "packtune train.compile=true"
ONE_BY_ONE = "trl --rows-per-pass=1"  # A check of the loss, where the peers have no kernel for joined rows.
PEER_BF16 = "--precision=bf16 --weights=bfloat16"  # `command` would go by what the CPU has.
TESTS = {"first tests": "not (compile or estimate)", "other tests": "compile or estimate"}  # pytest's -k
FIRST_SECONDS, LATER_SECONDS = 100, 240  # the most for each of the first three jobs, and for any other
COLUMNS = (
    "Case|Trainer|Valid tokens/s|packtune is faster by|Target|Loss|Gradient norm|MFU|Peak GB|Compiling, s"
)


class Case(NamedTuple):
    shape: str
    workload: str
    rows: int
    target: str = ""
    settings: str = ""
    lora: int = 0
    raced: bool = True
    peer: str = ""  # the only one that can run it


LONG, LOW_BITS = "train.compile=true", "train.compile=true train.bf16_weights=true optimizer.state=8bit"
CASES = {  # the most important first
    "0.5B-short": Case("0.5B", "short", 256, "2x"),
    "experts": Case("experts", "short", 256),
    "delta-net": Case("delta-net", "short", 32, peer=ONE_BY_ONE),
    "wide-heads": Case("wide-heads", "short", 32, peer=ONE_BY_ONE),
    "0.5B-1024": Case("0.5B", "1024", 512, "149,000 tokens/s", LONG, raced=False),
    "0.5B-prompted": Case("0.5B", "prompted", 256, "5x"),
    "0.5B-chat": Case("0.5B", "chat", 64, "2x"),
    "1.5B-short": Case("1.5B", "short", 256, "1.6x"),
    "1.5B-1024": Case("1.5B", "1024", 512, "59,000 tokens/s", LONG, raced=False),
    "1.5B-prompted": Case("1.5B", "prompted", 256, "5x"),
    "1.5B-chat": Case("1.5B", "chat", 64, "1.6x"),
    "8B": Case("8B", "1024", 32, "55% MFU", LOW_BITS, raced=False),
    "1.5B-lora": Case("1.5B", "short", 256, lora=16),
    "1.5B-float8": Case("1.5B", "1024", 512, settings=f"{LONG} train.float8=true", raced=False),
}


@dataclass
class Result:
    case: str
    trainer: str
    warmup: list[dict[str, Any]]
    timed: list[dict[str, Any]]  # empty if the run failed
    speed: float
    note: str


def run_tests(name: str, logs: Path, seconds: float) -> str:
    """pytest's last line."""
    workers = ["--numprocesses=6"] if find_spec("xdist") and torch.cuda.is_available() else []
    files, output = (
        ["tests/gpu/test_fused.py", "tests/gpu/test_device.py"],
        logs / f"{name}.log".replace(" ", "-"),
    )
    tests = [sys.executable, "-m", "pytest", "-v", "--tb=short", *files, "-k", TESTS[name], *workers]
    paths = os.pathsep.join(filter(None, [str(ROOT / "components"), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    with output.open("w") as log:
        process = subprocess.Popen(tests, stdout=log, stderr=log, cwd=ROOT, env=environment, process_group=0)
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        outcomes = re.findall(r"\b(PASSED|FAILED|ERROR)\b", output.read_text())
        return f"out of time, after {outcomes.count('PASSED')} of {len(outcomes)} had passed"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    return last_words(output.read_text()).strip("= ")


def last_words(output: str) -> str:
    return (output.strip() or "no output").splitlines()[-1][:300]


def prepare(case: Case, steps: int, data: Path, scratch: Path, tiny: bool) -> tuple[list[str], list[int]]:
    """Write the case's model and rows. Gives the settings that name them, and each step's valid tokens."""
    model, config = scratch / case.shape, model_config(case.shape, tiny)
    vocabulary = config["vocab_size"]
    if not model.exists():
        write_model(config, [data / name for name in SETS], model)
    if case.workload == "1024":
        tokens = np.random.default_rng(0).integers(vocabulary, size=((steps + 1) * case.rows, 1024))
        file = write_rows(scratch / "1024.jsonl", ({"input_ids": row} for row in tokens.tolist()))
    else:
        file = write_workload(case.workload, data, scratch, vocabulary)
    settings = [f"model.path={model}", f"data.train={file}", f"batch.size={case.rows}"]
    if not case.raced:
        return settings, [1024 * case.rows] * steps
    return settings, write_peer_rows([*settings, f"data.cache_dir={scratch}"], steps, scratch / "peer.jsonl")


def contest(name: str, trainer: str, args: argparse.Namespace, scratch: Path, deadline: float) -> Result:
    """Run one trainer until it has logged enough steps, and kill it before it saves anything."""
    case, (warmup, timed) = CASES[name], args.steps
    if case.rows >= 512:  # Such a step is many passes, all alike.
        warmup, timed = 1, 2
    if args.tiny:
        case = case._replace(rows=2)
    settings, tokens = prepare(case, warmup + timed, args.data, scratch, args.tiny)
    options = f"train.steps=1000000 {case.settings}"
    if trainer == "packtune" and (args.tiny or LONG not in options):  # as a short run is by default
        options = options.replace(LONG, "") + " train.compile=false"
    program, _, own = trainer.partition(" ")
    if not trainer.startswith("packtune"):
        own = f"{PEER_BF16} {own}" if torch.cuda.is_available() else own
        fitting = PEER_PASS_TOKENS.get(case.shape, 4000) * case.rows / mean(tokens)
        rows = min(case.rows, 2 ** max(0, int(np.log2(fitting))))
        options = "" if "--rows-per-pass" in trainer else f"--rows-per-pass={rows}"
    places = {"model": scratch / case.shape, "peer_data": scratch / "peer.jsonl"}
    given = argparse.Namespace(**vars(args), **places, rows=case.rows, lora=case.lora, lr=2e-5)
    folder = scratch / "run"
    run = start(trainer, command(f"{program} {own} {options}", folder, settings, given), folder)
    try:
        os.killpg(run.process.pid, signal.SIGCONT)
        while len(run.metrics()) < len(tokens) and run.process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.1)
        ended = run.process.poll() is not None
    finally:
        run.kill()
    log = args.output / re.sub(r"[^\w.]+", "-", f"{name} {trainer}.log")
    output = Path(shutil.move(folder.with_suffix(".log"), log)).read_text()
    lines = run.metrics()[: len(tokens)]
    shutil.rmtree(folder, ignore_errors=True)
    if len(lines) <= warmup:
        return Result(
            name, trainer, lines, [], 0, f"failed: {last_words(output)}" if ended else "out of time"
        )
    speed = sum(tokens[warmup : len(lines)]) / sum(line["step_time"] for line in lines[warmup:])
    said = re.findall(
        r"(?:Using .* attention|Out of memory\.|Going on without|The first step took).*", output
    )
    notes = said if trainer.startswith("packtune") else [options]
    note = " ".join([f"{len(lines) - warmup} steps timed.", *notes])
    return Result(name, trainer, lines[:warmup], lines[warmup:], speed, note)


def table_row(result: Result, ours: Result) -> list[str]:
    """A peer's MFU counts the arithmetic that packtune needs for the same rows."""
    target = CASES[result.case].target
    if not result.timed:
        return [result.case, result.trainer, "no result", "", target, *[""] * 5]
    first, last, ratio = result.warmup[0], result.timed[-1], ours.speed / result.speed
    step_time = mean(line["step_time"] for line in result.timed)
    mfus = [line["mfu"] for line in ours.timed if line["mfu"]]
    return [
        result.case,
        result.trainer,
        f"{result.speed:,.0f}",
        f"{ratio:.2f}x" if ratio and result is not ours else "",
        target,
        f"{first['loss']:.4f} to {last['loss']:.4f}",
        f"{first['grad_norm']:.3f} to {last['grad_norm']:.3f}",
        f"{mean(mfus) / ratio:.1%}" if mfus else "",
        f"{last['peak_memory_gb']:.1f}" if last["peak_memory_gb"] else "",
        f"{max(0, sum(line['step_time'] - step_time for line in result.warmup)):.0f}",
    ]


def report(heading: str, results: list[Result], left_out: list[str]) -> str:
    ours = {result.case: result for result in results if result.trainer == "packtune"}
    results = sorted(results, key=lambda result: list(ours).index(result.case))
    rows = [COLUMNS.split("|"), ["---"] * 10, *(table_row(result, ours[result.case]) for result in results)]
    notes = [f"- {result.case}, {result.trainer}: {result.note}" for result in results]
    if left_out:
        notes.append(f"- Not run: {'; '.join(left_out)}.")
    return "\n".join([heading, "", *(f"| {' | '.join(row)} |" for row in rows), "", *notes, ""])


def installed_peers(args: argparse.Namespace) -> list[str]:
    """Those that need no compiling come first, since they give a figure soonest."""
    trl = "trl --attention=varlen"
    peers = ["unsloth"] if args.unsloth_python else []
    if find_spec("trl") and args.tiny:
        peers.append(trl)
    elif find_spec("trl"):
        peers += [f"{trl} --liger"] * bool(find_spec("liger_kernel")) + [f"{trl} --compile-layers"]
    return peers


def make_queue(cases: list[str], peers: list[str], tests: bool, compiled: bool) -> list[tuple[str, str]]:
    """Tests, and the first case with one peer. Then each other case with one, before any has a second."""
    queue = [(name, "packtune") for name in cases]
    for name in (name for name in cases if CASES[name].raced and peers):
        queue.insert(queue.index((name, "packtune")) + 1, (name, CASES[name].peer or peers[0]))
    later = [*[COMPILED] * compiled, *peers[1:]]
    queue += [(name, each) for each in later for name in cases if CASES[name].raced and not CASES[name].peer]
    if tests:
        first, others = ((name, "pytest") for name in TESTS)
        compiling = (n for n, (name, trainer) in enumerate(queue) if LONG in trainer + CASES[name].settings)
        queue.insert(next(compiling, len(queue)), others)  # before the first figure that relies on them
        queue.insert(0, first)
    return queue


def main(args: argparse.Namespace, scratch: Path) -> None:
    deadline = time.monotonic() + 60 * args.minutes
    args.output.mkdir(parents=True, exist_ok=True)
    args.tiny = args.tiny or not torch.cuda.is_available()
    peers = installed_peers(args) if args.peers is None else args.peers
    heading = (
        f"{'A rehearsal on tiny models. ' * args.tiny}torch {torch.__version__}, random weights, "
        f"{'given' if args.data else 'generated'} data{'' if peers else ', no peer'}."
    )
    if not args.data:
        write_sets(scratch, (sum(args.steps) + 2) * (8 if args.tiny else 256))
    args.data = (args.data or scratch).resolve()

    queue = make_queue(args.cases, peers, tests=not args.no_tests, compiled=not args.tiny)
    results: list[Result] = []
    for done in count():
        text = report(heading, results, [", ".join(entry) for entry in queue])
        (args.output / "results.md").write_text(text)
        left = deadline - time.monotonic()
        if not queue or left < 0:
            break
        name, trainer = queue.pop(0)
        seconds = min(left, FIRST_SECONDS if done < 3 and not args.tiny else LATER_SECONDS)
        if name in TESTS:
            outcome = run_tests(name, args.output, seconds)
            heading += f" The {name}: {outcome}."
        else:
            results.append(contest(name, trainer, args, scratch, time.monotonic() + seconds))
            outcome = f"{results[-1].speed:,.0f} tokens/s"
        print(f"{name}, {trainer}: {outcome}", flush=True)
    print(f"\n{text}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--output", type=Path, default=Path("runs/gpu"), help="a folder for results.md and the logs")
    add("--minutes", type=float, default=9, help="in all")
    add("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE", help=", ".join(CASES))
    add("--peers", nargs="*", help="as in 'trl --attention=varlen --compile'; unset: those installed")
    add("--unsloth-python", help="the Python of an environment that has Unsloth")
    add("--data", type=Path, help=f"holds {' and '.join(SETS)}; unset: random words")
    add("--steps", nargs=2, type=int, default=[3, 5], metavar=("WARMUP", "TIMED"))
    add("--no-tests", action="store_true")
    add("--tiny", action="store_true", help="rehearse, on a GPU too")
    args = parser.parse_args()
    if min(args.steps) < 1:
        parser.error("--steps needs two numbers of 1 or more")
    return args


if __name__ == "__main__":
    with friendly_errors(), tempfile.TemporaryDirectory() as scratch_folder:
        main(parse_arguments(), Path(scratch_folder))
