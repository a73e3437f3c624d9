"""Time the commands, each in a new process, on random models and rows of two sizes, ten times apart."""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import chdir
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from packtune.atomic import flush_to_disk
from packtune.model import read_architecture
from packtune.shipped import ROOT
from packtune.training.reporting.summary import summarize
from packtune.training.run.checkpoint import shard_path, write_shard
from packtune.training.run.export import export_checkpoint

TINY = ROOT / "configs" / "tiny_llama"
SETTINGS = "model.path=base data.train=train.jsonl batch.size=2 checkpoint.keep=1 train.steps=1"
FULL = f"run full_sft {SETTINGS}"
OTHER_RUNS = {
    "LoRA": "lora_sft",
    "DPO from that adapter": "dpo data.train=pairs.jsonl lora.adapter=lora_sft/adapter",
    "Distilling into adapters": "distill teacher.path=exported lora.rank=16",
}
LLAMA = "transformers.models.llama.modeling_llama"


def write_model(folder: Path, layers: int, width: int) -> None:
    """A Llama in bf16 with about 12 * layers * width^2 weights."""
    shutil.copytree(TINY, folder)
    config = json.loads((folder / "config.json").read_text())
    config |= {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 3 * width}
    config |= {"head_dim": 32, "num_attention_heads": width // 32, "num_key_value_heads": width // 64}
    (folder / "config.json").write_text(json.dumps(config))
    shapes = read_architecture(str(folder)).shapes
    weights = {name: (0.02 * torch.randn(shape)).bfloat16() for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")


def write_rows(file: str, count: int, *columns: str) -> None:
    words, vocabulary = random.Random(file), ["the", "cat", "saw", "a", "red", "boat"]
    rows = ({name: " ".join(words.choices(vocabulary, k=16)) for name in columns} for _ in range(count))
    Path(file).write_text("".join(json.dumps(row) + "\n" for row in rows))


def python(*arguments: str) -> float:
    started = time.time()
    result = subprocess.run([sys.executable, *arguments], capture_output=True)
    if result.returncode:
        sys.exit(result.stderr.decode())
    return time.time() - started


def packtune(command: str) -> float:
    return python("-m", "packtune", *command.split())


def until_step_ends(command: str, folder: str = "full") -> float:
    """Seconds to the end of a run's one step. It writes config.yaml just before that step."""
    started = time.time()
    packtune(f"{command} output_dir={folder}")
    step = json.loads(Path(folder, "metrics.jsonl").read_bytes().splitlines()[-1])
    return Path(folder, "config.yaml").stat().st_mtime + float(step["step_time"]) - started


def best_of_three(write: Callable[[Path], object]) -> float:
    """A virtual machine can take seconds to first touch the memory that caches a new file."""
    seconds = []
    for _ in range(3):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            seconds.append(timeit.timeit(partial(write, Path(folder, "written")), number=1))
    return min(seconds)


def plain_write(like: Path, file: Path) -> None:
    """Put as many bytes on the disk as the file `like` holds."""
    size, block = like.stat().st_size, os.urandom(2**22)
    with file.open("wb") as stream:
        stream.writelines(block[: size - start] for start in range(0, size, len(block)))
    flush_to_disk(file)


def timings(scale: int, layers: int, width: int) -> Iterator[tuple[str, float]]:
    write_model(Path("base"), scale * layers, width)
    write_rows("train.jsonl", 100, "text")
    write_rows("pairs.jsonl", 100, "prompt", "chosen", "rejected")
    yield "Importing the model's class in transformers", python("-c", f"import {LLAMA}")
    yield "`--help`, `ls`, `cp`: the slowest", max(map(packtune, ["--help", "ls", "cp full_sft ."]))
    yield "`validate`", packtune(f"validate full_sft {SETTINGS}")
    yield "`run`, to the end of step 1", until_step_ends(FULL)
    checkpoint = Path("full/checkpoints/step-000001")
    shard, model = shard_path(checkpoint, 0), Path("full/model/model.safetensors")
    parts = {name: (0, tensor) for name, tensor in load_file(shard).items()}
    yield "Saving, best of 3", best_of_three(partial(write_shard, parts=parts))
    yield "A plain write of its bytes", best_of_three(partial(plain_write, shard))
    yield "Exporting, best of 3", best_of_three(partial(export_checkpoint, checkpoint))
    yield "A plain write of its bytes", best_of_three(partial(plain_write, model))
    del parts
    yield "Resuming, to the end of a step", until_step_ends(f"{FULL} train.steps=2")
    yield "The same on 2 ranks", until_step_ends(f"{FULL} train.steps=3 --nproc 2")
    yield "The same in 2 stages", until_step_ends(f"{FULL} train.steps=4 --nproc 2 parallel.stages=2")
    yield "`run`, when finished already", packtune(f"{FULL} train.steps=4 output_dir=full")
    again = "packtune.run('full_sft', {'parallel.stages': 1}, config='full/config.yaml')"
    yield "The same by `packtune.run`", python("-c", f"import packtune; {again}")
    yield "`export`", packtune("export full exported")
    for name, words in OTHER_RUNS.items():
        recipe, _, own = words.partition(" ")
        yield f"{name}, to the end of step 1", until_step_ends(f"run {recipe} {SETTINGS} {own}", recipe)
    yield "`export` of LoRA", packtune("export lora_sft merged")
    yield "`verify`", packtune(f"verify {SETTINGS}")
    yield "`eval`, 100 rows", packtune("eval exported data.eval=train.jsonl")
    yield "`generate`, 32 tokens", packtune("generate exported --prompt the --max-tokens 32")

    log = Path("full/metrics.jsonl")
    line = json.loads(log.read_bytes().splitlines()[0])
    lines = ({**line, "step": step + 1, "loss": random.random()} for step in range(scale * 10_000))
    log.write_text("".join(json.dumps(each) + "\n" for each in lines))
    yield f"The summary and plot of {scale * 10_000:,} steps", best_of_three(lambda _: summarize(log.parent))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--layers", type=int, default=12, help="at scale 1")
    parser.add_argument("--width", type=int, default=448, help="a multiple of 64")
    args = parser.parse_args()
    for scale in args.scales:
        print(f"Scale {scale}")
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            for name, seconds in timings(scale, args.layers, args.width):
                print(f"{seconds:8.2f} s  {name}", flush=True)
