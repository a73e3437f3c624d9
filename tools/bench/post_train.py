"""Time DPO and distillation side by side with TRL and Unsloth, as train.py times fine-tuning.

    python tools/bench/post_train.py pairs --data FOLDER

The peers run their reference inside each step. packtune scores a run's pairs before its first step, so the
time that it spent there on a step's pairs is added to that step.
"""

import argparse
import json
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path

from train import ROW_BY_ROW, Run, command, race, start, write_peer_rows
from workloads import SMOL, write_workload

from packtune.commands.entry import friendly_errors
from packtune.config import DpoConfig
from packtune.config.load import load_config
from packtune.data import filter_pairs, load_data, load_tokenizer, tokenize_pairs
from packtune.packing import StepRows

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
# Runs packtune, and prints the seconds that the reference took for each step.
WITH_A_CLOCK = """
import time
from packtune.commands.cli import main
from packtune.training import reference

def timed(*arguments, score=reference._score):
    started, scores = time.perf_counter(), score(*arguments)
    print(f"\\nreference seconds {time.perf_counter() - started}", flush=True)
    return scores

reference._score = timed
main()
"""


class RunWithReference(Run):  # type: ignore[misc]
    def take_turn(self) -> None:
        super().take_turn()
        lines = self.folder.with_suffix(".log").read_text().splitlines()
        if spent := [float(line.split()[-1]) for line in lines if line.startswith("reference seconds")]:
            step = len(self.seconds) - 1
            self.seconds[step] += spent[step] - (0 if step else sum(spent))  # The first turn held them all.


def write_pairs(workload: str, data: Path, folder: Path) -> Path:
    if workload not in ("pairs", "prompted-pairs"):
        return Path(workload)
    rows = [json.loads(line) for line in (data / "oasst_pairs.jsonl").read_bytes().splitlines()]
    if workload == "prompted-pairs":
        system = json.loads(write_workload("prompted", data, folder, 0).read_bytes().splitlines()[0])[
            "prompt"
        ][0]
        rows = [row | {"prompt": [system, *row["prompt"]]} for row in rows]
    (file := folder / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def write_peer_pairs(settings: list[str], steps: int, file: Path) -> list[int]:
    """As `write_peer_rows`, with a prompt's and two answers' tokens in each row."""
    cfg = load_config(DpoConfig, None, settings)
    stages = [partial(tokenize_pairs, tokenizer=load_tokenizer(cfg.tokenizer)), filter_pairs]
    data, _ = load_data(cfg.data, stages, cfg.train.seed, quiet=True)  # type: ignore[arg-type]
    batches = list(islice(StepRows(data, cfg.batch, epochs=1), steps + 1))
    rows = [row for batch in batches for row in batch.rows]
    if len(rows) < (steps + 1) * (cfg.batch.size or 0) or any(len(row.samples) != 2 for row in rows):
        sys.exit("The peers need whole steps of two samples a row. Take fewer steps or rows, or other data.")
    with file.open("w") as out:
        for row in rows:
            (chosen, trained), (rejected, _) = row.samples
            cut = trained.argmax()
            parts = {"prompt_ids": chosen[:cut], "chosen_ids": chosen[cut:], "rejected_ids": rejected[cut:]}
            print(json.dumps({name: ids.tolist() for name, ids in parts.items()}), file=out)
    return [sum(len(ids) for row in batch.rows for ids, _ in row.samples) for batch in batches[:steps]]


def contestant(name: str, folder: Path, settings: list[str], args: argparse.Namespace) -> list[str]:
    """train.py's command for fine-tuning, with the recipe or the peer's script changed."""
    python, *words = command(name, folder, settings, args)
    if words[0] != "-m":
        teacher = [f"--teacher={args.teacher}"] * bool(args.teacher)
        return [python, str(Path(words[0]).with_name("post_peer.py")), *words[1:], *teacher]
    steps = f"train.steps={args.warmup + args.steps + 1}"
    recipe = ["distill", f"teacher.path={args.teacher}"] if args.teacher else ["dpo"]
    return [python, "-c", WITH_A_CLOCK, "run", *recipe, steps, *words[4:]]


def main(args: argparse.Namespace, scratch: Path) -> None:
    args.teacher = args.teacher or (TEACHER if args.workload == "short" else None)
    for name in ("model", "teacher"):
        if (path := getattr(args, name)) and Path(path).exists():
            setattr(args, name, str(Path(path).resolve()))
    args.lr, args.peer_data = args.lr or (2e-5 if args.teacher else 1e-6), scratch / "peer-rows.jsonl"
    if args.teacher:
        file, write = write_workload(args.workload, args.data, scratch, 0), write_peer_rows
    else:
        file, write = write_pairs(args.workload, args.data, scratch), write_peer_pairs
    settings = [f"model.path={args.model}", f"data.train={file.resolve()}", f"batch.size={args.rows}"]
    valid_tokens = write([*settings, f"data.cache_dir={scratch}"], args.warmup + args.steps, args.peer_data)
    installed = [name for name in ROW_BY_ROW if args.unsloth_python or "unsloth" not in name]
    with ExitStack() as stack:
        runs: list[Run] = []
        # A run of these few steps would not compile by itself, as one of a whole epoch does.
        for number, name in enumerate(args.contestants or ["packtune train.compile=true", *installed]):
            folder = scratch / f"run-{number}"
            runs.append(
                RunWithReference(**vars(start(name, contestant(name, folder, settings, args), folder)))
            )
            stack.callback(runs[-1].kill)
        race(runs, valid_tokens, args.warmup)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("workload", help="pairs or prompted-pairs for DPO, short for distillation, or a data file")
    add("--data", type=Path, default=Path(), help="holds oasst_pairs.jsonl and gsm8k_train.jsonl")
    add("--model", default=SMOL)
    add("--teacher", help=f"distil from this model; on short, {TEACHER} by default")
    add("--lora", type=int, default=0, metavar="RANK")
    add("--lr", type=float, help="by default the recipe's for all weights")
    add("--rows", type=int, default=16, help="pairs or rows in a step")
    add("--steps", type=int, default=4, help="steps that are timed")
    add("--warmup", type=int, default=2, help="steps before those")
    add("--unsloth-python", help="the Python of an environment that has Unsloth")
    add("--contestants", nargs="+", help="as for train.py")
    with friendly_errors(), tempfile.TemporaryDirectory() as scratch_folder:
        main(parser.parse_args(), Path(scratch_folder))
