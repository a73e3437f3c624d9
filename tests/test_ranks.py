"""`--nproc`, with real processes."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from commands import PACKTUNE, refusal
from training.jobs import Job, forked

# Importing torch takes seconds, so only the scenes that need a collective do.
RECIPE = """
import os, signal, sys, time
from dataclasses import dataclass
from pathlib import Path

from packtune.errors import UserError
from packtune.commands.entry import run_recipe

@dataclass
class Settings:
    scene: str = ""

def main(cfg):
    rank = int(os.environ["RANK"])
    if cfg.scene == "mistake":
        raise UserError("Mend the \\x1b[2Jdata.")
    if cfg.scene == "bug":
        import torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if rank == 0:
            dist.barrier()
        dist.destroy_process_group()
        from packtune.training.ranks.world import connect, first_failure
        store = connect()
        while not first_failure(store):  # rank 0 complains first
            time.sleep(0.01)
        raise ZeroDivisionError("the true cause")
    if cfg.scene.startswith("joined"):
        from packtune.training.ranks.world import join_world
        with join_world() as world:
            world.barrier()
            if rank == 1 and cfg.scene == "joined-killed":
                os.kill(os.getpid(), signal.SIGKILL)
            if rank == 1:
                raise UserError("Mend the data.")
            world.barrier()
    if cfg.scene == "killed" and rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    received = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: received.append(number))
    os.write(1, b"ready\\n")
    while not received:
        time.sleep(0.01)
    time.sleep(0.5 * rank)
    Path(f"saved-{rank}").write_text(f"{received} {os.environ['OMP_NUM_THREADS']}")
    sys.exit(128 + received[0])

if __name__ == "__main__":
    run_recipe(main, Settings)
"""
COMMAND = ["run", "recipe.py", "--nproc", "2"]


def packtune(*arguments):
    return forked("-m", "packtune", *arguments)


@pytest.fixture(autouse=True)
def recipe(tmp_path, monkeypatch):
    (tmp_path / "recipe.py").write_text(RECIPE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


@pytest.fixture
def launcher():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*PACKTUNE, *COMMAND], start_new_session=True, **pipes) as process:
        assert [process.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        yield process
        process.kill()


def test_a_mistake_on_every_rank_shows_once():
    assert refusal(packtune(*COMMAND, "scene=mistake")) == "Error: Mend the \\x1b[2Jdata.\n"


def test_a_bug_on_one_rank_shows_its_cause_and_not_the_others_complaints():
    result = packtune(*COMMAND, "scene=bug")
    assert result.returncode == 1
    assert result.stderr.startswith("Rank 1 failed:\nTraceback")
    assert result.stderr.endswith("ZeroDivisionError: the true cause\n")
    assert result.stderr.count("Traceback") == 1


def test_a_killed_rank_is_named_and_the_one_that_waits_is_ended():
    assert "rank 1 was ended by SIGKILL" in refusal(packtune(*COMMAND, "scene=killed"))


@pytest.mark.parametrize(
    ("scene", "cause"), [("joined-mistake", "Mend the data"), ("joined-killed", "SIGKILL")]
)
def test_a_rank_that_waits_in_a_collective_adds_nothing_to_the_cause(scene, cause):
    assert cause in refusal(packtune(*COMMAND, f"scene={scene}"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_each_rank_once_and_all_get_to_save(tmp_path, number):
    six_cores = "os.setsid(); os.environ.pop('OMP_NUM_THREADS', None); torch.get_num_threads = lambda: 6"
    job = Job("packtune", *COMMAND, script="-m", cwd=tmp_path, before=six_cores)
    job.wait_until(lambda: job.output == "ready\n" * 2)
    os.killpg(job.ranks[0].pid, number)  # A terminal sends Ctrl-C to the whole group.
    assert job.wait() == [128 + number] and job.output == "ready\n" * 2
    for rank in range(2):
        received, threads = Path(f"saved-{rank}").read_text().split()
        assert received == f"[{int(number)}]"
        assert threads == "3"


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_no_rank_outlives_a_killed_launcher(launcher):
    launcher.kill()
    # The ranks hold the other end of the pipe, so it closes when the last of them is gone.
    assert launcher.communicate(timeout=600) == ("", "")
