"""Run the real recipe and tools as real processes, forked from a server that has already imported torch."""

import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import forking
import pytest
import torch
from safetensors.torch import load_file

ROOT = Path(__file__).parents[2]
RECIPE = ROOT / "recipes" / "full_sft.py"
LORA, EXPORT = ROOT / "recipes" / "lora_sft.py", ROOT / "tools" / "export.py"
NO_WEIGHTS = "from packtune.model import PackedModel; PackedModel.materialize = None"
STOP = "signal.raise_signal(signal.SIGTERM)"
PATIENCE = 600  # seconds; only a hang takes this long
TOTALS = ("step", "lr", "rows", "valid_tokens", "loss_tokens", "total_valid_tokens", "total_loss_tokens")

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["preload"])


def _rank(script, arguments, env, cwd, logs, before):
    os.environ.update(env)
    os.chdir(cwd)
    for stream, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)  # Otherwise a kill leaks tqdm's semaphore.
    sys.modules["matplotlib"] = None  # The plot would take longer than the run.
    forking.start_python_by_forking()
    sys.argv = [str(script), *arguments]
    exec(before, {"os": os, "sys": sys, "torch": torch, "rank": int(env.get("RANK", 0))})
    forking.run_as_python(sys.argv)


class Job:
    """`script` on some `ranks`, with torchrun's environment. `before` is code that each rank runs first."""

    def __init__(self, *arguments, ranks=1, script=RECIPE, cwd=ROOT, before="", stderr=None):
        self.log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        envs = [{}]
        if ranks > 1:
            listener = socket.create_server(("127.0.0.1", 0))
            port = listener.getsockname()[1]
            self.store = torch.distributed.TCPStore(
                "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach()
            )
            shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks)}
            shared |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
            envs = [{**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
        self.ranks = [
            FORKS.Process(
                target=_rank,
                args=(script, list(map(str, arguments)), {**env, "CUDA_VISIBLE_DEVICES": ""}),
                kwargs={"cwd": cwd, "logs": (self.log.name, stderr or self.log.name), "before": before},
                daemon=True,
            )
            for env in envs
        ]
        for rank in self.ranks:
            rank.start()

    @property
    def output(self):
        return Path(self.log.name).read_text()

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition() and any(rank.is_alive() for rank in self.ranks):
            assert time.monotonic() < deadline, self.output
            time.sleep(0.001)

    def kill(self):
        for rank in self.ranks:
            rank.kill()
        return self.wait()

    def wait(self):
        for rank in self.ranks:
            rank.join(PATIENCE)
        return [rank.exitcode for rank in self.ranks]


def succeed(*arguments, **options):
    job = Job(*arguments, **options)
    assert set(job.wait()) == {0} and "Going on without compiling" not in job.output, job.output
    return job.output


def forked(*arguments, **options):
    """As `subprocess.run` of `python ARGUMENTS`, for a command that would spend its time importing."""
    with tempfile.NamedTemporaryFile("r") as errors:
        job = Job(*arguments[1:], script=arguments[0], stderr=errors.name, **{"cwd": Path.cwd(), **options})
        return subprocess.CompletedProcess(arguments, *job.wait(), job.output, errors.read())


def refuse(*arguments, **options):
    """The output of a job that must end with one message and no traceback."""
    job = Job(*arguments, **options)
    assert set(job.wait()) == {1}, job.output
    assert job.output.count("Error:") == 1 and "Traceback" not in job.output, job.output
    return job.output


def in_step(step, code):
    """A `before` that runs `code` at the start of a step, counted from 1 in each process."""
    return f"""
import itertools, signal, time
from packtune.training.run import checkpointer as runtime
seed_step, count = runtime.seed_step, itertools.count(1)
def interrupted(*arguments):
    if next(count) == {step}:
        {code}
    seed_step(*arguments)
runtime.seed_step = interrupted
"""


def edited_recipe(file, *changes, recipe=RECIPE):
    """A copy of a recipe, with each (old, new) pair of `changes` made at its one place."""
    text = recipe.read_text()
    for old, new in changes:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    file.write_text(text)
    return file


def read_metrics(folder):
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


def read_weights(folder):
    return load_file(folder / "model" / "model.safetensors")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_run(folder, reference, tolerance=1e-4):
    """The same steps, totals and model. Returns the largest relative gap in a loss or gradient norm."""
    worst = 0.0
    for line, expected in zip(read_metrics(folder), read_metrics(reference), strict=True):
        assert {key for key in line.keys() ^ expected.keys() if "eval_accuracy" not in key} == set()
        assert [line[key] for key in TOTALS] == [expected[key] for key in TOTALS]
        for key in line.keys() & {"loss", "grad_norm", "eval_loss", "initial_eval_loss"}:
            worst = max(worst, abs(line[key] / expected[key] - 1))
    assert worst <= tolerance
    torch.testing.assert_close(read_weights(folder), read_weights(reference), rtol=0, atol=tolerance)
    assert not list(folder.rglob("*partial"))
    return worst
