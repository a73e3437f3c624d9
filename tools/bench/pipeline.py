"""Compare pipeline stages with FSDP2 on this machine's CPU: bytes sent, peak memory and idle time.

    python tools/bench/pipeline.py short --data FOLDER

The bytes are those that Linux counts on the loopback interface, so run nothing else that uses it. Each rank
has one thread, and is idle when that thread is not running, so give each rank a core.
"""

import argparse
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from workloads import SMOL, write_workload

from packtune.shipped import ROOT

# A recipe, which reports after each of its steps.
RECIPE = """
import runpy, sys
sys.path.insert(0, {folder!r})
from pipeline import watched
from packtune.training import Meter
timed = Meter.timed
Meter.timed = lambda meter, steps: watched(timed(meter, steps), meter.world)
runpy.run_path({recipe!r}, run_name="__main__")  # which calls run_recipe
"""


def counters(world: Any) -> list[float]:
    world.barrier()
    sent = re.findall(r"lo:\s*(\d+)", Path("/proc/net/dev").read_text())[0]
    return [int(sent), time.perf_counter(), time.thread_time()]


def watched(steps: Iterable[Any], world: Any) -> Iterator[Any]:
    for step in steps:
        before = counters(world)
        yield step
        used = [after - at for after, at in zip(counters(world), before, strict=True)]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        world.say(f"measured {json.dumps(world.gather([*used, peak, len(step.packs)]))}")
        if os.environ["MEASURED_STEPS"] == str(step.batch.cursor.row // step.rows):
            world.barrier()
            os._exit(0)  # A save would only take time.


def measure(layout: str, settings: list[str], args: argparse.Namespace, scratch: Path) -> str:
    command = [
        sys.executable,
        str(scratch / "watched.py"),
        *settings,
        *layout.split(),
        f"--nproc={args.nproc}",
    ]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "MEASURED_STEPS": str(1 + args.steps)}
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        done = subprocess.run(
            [*command, f"output_dir={folder}"], env=environment, capture_output=True, text=True
        )
    steps = [json.loads(line) for line in re.findall(r"(?m)^measured (.*)", done.stdout)][1:]
    if len(steps) < args.steps:
        sys.exit(done.stdout + done.stderr)
    sent, seconds = (sum(step[0][part] for step in steps) for part in (0, 1))
    idle = [1 - sum(step[rank][2] for step in steps) / seconds for rank in range(args.nproc)]
    cells = [
        f"`{layout}`",
        f"{steps[-1][0][4]}",
        f"{sent / len(steps) / 1e6:,.0f}",
        ", ".join(f"{rank[3] / 1e9:.1f}" for rank in steps[-1]),
        ", ".join(f"{share:.0%}" for share in idle),
        f"{seconds / len(steps):.1f}",
    ]
    return f"| {' | '.join(cells)} |"


def main(args: argparse.Namespace, scratch: Path) -> None:
    (scratch / "watched.py").write_text(
        RECIPE.format(folder=str(Path(__file__).resolve().parent), recipe=str(ROOT / "recipes/full_sft.py"))
    )
    file = write_workload(args.workload, args.data, scratch, 0)
    settings = [f"model.path={args.model}", f"data.train={file}", f"batch.size={args.rows}"]
    settings += [f"data.cache_dir={scratch}", "train.compile=false"]
    print("| Layout | Packs | MB sent in a step, by all ranks | Peak GB by rank | Idle by rank | Seconds |")
    print("|---" * 6 + "|")
    for layout in args.layouts or [f"parallel.stages={args.nproc}", "parallel.reduce_once=true"]:
        print(measure(layout, settings, args, scratch), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workload", help="as for train.py")
    parser.add_argument("--data", type=Path, default=Path())
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--steps", type=int, default=2, help="that are measured, after one that is not")
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--layouts", nargs="+", help="the settings of each run")
    with tempfile.TemporaryDirectory() as scratch_folder:
        main(parser.parse_args(), Path(scratch_folder))
