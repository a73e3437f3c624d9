"""Compare pipeline stages with FSDP2 on this machine's CPU: bytes sent, peak memory and idle time.

    python tools/bench/pipeline.py short --data FOLDER

The bytes are those that Linux counts on the loopback interface, so run nothing else that uses it. Each rank
has one thread, and is idle when that thread is not running, so give each rank a core. The time and the bytes
are of a whole step, with its update.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from workloads import ROWS_PER_STEP, SMOL, write_workload

from packtune.shipped import ROOT
from packtune.training.reporting.meter import peak_memory_gb

# Put before a recipe, this makes it report after each of its steps.
PRELUDE = """
import sys
sys.path.insert(0, {folder!r})
from pipeline import watched
from packtune.training import Meter
timed = Meter.timed
Meter.timed = lambda meter, steps: watched(timed(meter, steps), meter.world, {steps})
"""


def counters(world: Any) -> list[float]:
    world.barrier()
    sent = re.findall(r"\blo:\s*(\d+)", Path("/proc/net/dev").read_text())[0]
    world.barrier()  # No rank sends on until all have read it.
    return [int(sent), time.perf_counter(), time.thread_time()]


def watched(steps: Iterable[Any], world: Any, count: int) -> Iterator[Any]:
    """Measures `count` steps after the first, and ends the process."""
    for number, step in enumerate(steps):
        before = counters(world)
        yield step
        used = [after - at for after, at in zip(counters(world), before, strict=True)]
        figures = dict(zip(("sent", "seconds", "busy"), used, strict=True))
        figures |= {"peak": peak_memory_gb(world.device), "packs": len(step.packs)}
        if number:
            world.say(f"measured {json.dumps(world.gather(figures))}")
        if number == count:
            world.barrier()
            os._exit(0)  # A save would only take time.


def measure(layout: str, command: list[str], scratch: Path, count: int) -> str:
    """The table's line for the settings `layout`."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        command = [*command, *layout.split(), f"output_dir={folder}"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    steps = [json.loads(line) for line in re.findall(r"(?m)^measured (.*)", done.stdout)]
    if len(steps) < count:
        sys.exit(f"{done.stdout}{done.stderr}\nThe run ended before its {count} measured steps.")
    sent, seconds = (sum(step[0][key] for step in steps) for key in ("sent", "seconds"))
    idle = [1 - sum(step["busy"] for step in rank) / seconds for rank in zip(*steps, strict=True)]
    cells = [
        f"`{layout}`",
        f"{steps[-1][0]['packs']}",
        f"{sent / count / 1e6:,.1f}",
        ", ".join(f"{rank['peak']:.2f}" for rank in steps[-1]),
        ", ".join(f"{share:.0%}" for share in idle),
        f"{seconds / count:.1f}",
    ]
    return f"| {' | '.join(cells)} |"


def main(args: argparse.Namespace, scratch: Path) -> None:
    recipe = scratch / "watched.py"
    prelude = PRELUDE.format(folder=str(Path(__file__).resolve().parent), steps=args.steps)
    recipe.write_text(prelude + (ROOT / "recipes/full_sft.py").read_text())
    file = write_workload(args.workload, args.data, scratch, 256)  # Any model has so many tokens.
    command = [sys.executable, str(recipe), f"--nproc={args.nproc}", f"model.path={args.model}"]
    command += [f"data.train={file}", f"batch.size={args.rows or ROWS_PER_STEP.get(args.workload, 32)}"]
    command += [f"data.cache_dir={scratch}", "data.max_length=8192", "train.compile=false"]
    print("| Layout | Packs | MB sent in a step, by all ranks | Peak GB by rank | Idle by rank | Seconds |")
    print("|---" * 6 + "|")
    for layout in args.layouts or [f"parallel.stages={args.nproc}", "parallel.reduce_once=true"]:
        print(measure(layout, command, scratch, args.steps), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workload", help="as for train.py")
    parser.add_argument("--data", type=Path, default=Path())
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--rows", type=int, help="in a step")
    parser.add_argument("--steps", type=int, default=2, help="that are measured, after one that is not")
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--layouts", nargs="+", help="the settings of each run")
    with tempfile.TemporaryDirectory() as scratch_folder:
        main(parser.parse_args(), Path(scratch_folder))
