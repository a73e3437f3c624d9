"""Write checkpoints in the background, and notice when the clock, SIGTERM or Ctrl-C calls for one."""

import os
import shutil
import signal
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, Self

import torch
from torch.optim import Optimizer

from packtune.atomic import discard, drafting, flush_to_disk, link_or_copy, unfinished
from packtune.data.store.describe import hash_file
from packtune.model import PackedModel
from packtune.packing import Step
from packtune.training.optimizer.update import step_on_masters
from packtune.training.plan.memory import CPU_SHARE, memory_per_rank
from packtune.training.ranks.gradients import Outcome
from packtune.training.ranks.world import World
from packtune.training.reporting.history import METRICS
from packtune.training.reporting.meter import Meter
from packtune.training.run import checkpoint as files
from packtune.training.run.folder import Run
from packtune.training.state import RunState, write_state


def seed_step(seed: int, step: int, world: World) -> None:
    """Make torch's random numbers depend on the seed, the step and the rank alone, so that they resume."""
    mixed = hash((seed, step, world.rank)) % 2**63
    torch.default_generator.manual_seed(mixed)
    if world.device.type == "cuda":
        torch.cuda.manual_seed(mixed)


class Checkpointer:
    """Counts a run's steps, and saves the model and the optimizer's state, one checkpoint at a time.

    Entering its `with` restores the optimizer's state, and from then on a signal only asks to stop. Leaving
    it without an error, by `break` too, saves the last update.
    """

    def __init__(self, run: Run, model: PackedModel, optimizer: Optimizer, meter: Meter) -> None:
        step_on_masters(optimizer)
        self.run, self.cfg, self.model, self.optimizer = run, run.cfg.checkpoint, model, optimizer
        self.weights, self.meter, self.world = model.trained_state(), meter, run.world.with_own_group()
        # The states after the step under way, after the last update, and at the last save.
        self.begun = self.done = self.saved = run.state
        self.thread = ThreadPoolExecutor(1)
        self.pending: Future[None] | None = None
        self.saved_at = self.signalled_at = time.monotonic()
        self.signal = 0
        staged = filter(Path.is_file, sorted(run.base.rglob("*")) if run.world.is_main else ())
        self.base_checksums = {f"{files.BASE}/{x.relative_to(run.base)}": hash_file(x) for x in staged}

    def __enter__(self) -> Self:
        if self.run.checkpoint:
            files.load_optimizer_state(self.run.checkpoint, self.weights, self.optimizer)
        self.world.barrier()
        self.model.wait_for_save = self._wait
        self.handlers = {stop: signal.signal(stop, self._note) for stop in (signal.SIGINT, signal.SIGTERM)}
        self.optimizer.register_step_pre_hook(self._before_update)
        self.optimizer.register_step_post_hook(self._after_update)
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        if error is None:
            self.save()
        self.thread.shutdown()
        for stop, handler in self.handlers.items():
            signal.signal(stop, handler)
        self._wait()

    def count(self, steps: Iterable[Step]) -> Iterator[tuple[RunState, Step]]:
        """The steps that are left while `train.patience` lasts, each with the state that it leads to."""
        for step in islice(steps, self.run.steps_left):
            if self.done.is_out_of_patience:
                return
            self.begun = self.done.after(step)
            seed_step(self.run.cfg.train.seed, self.begun.step, self.world)
            yield self.begun, step
            self.done = self.begun  # even if the recipe skipped the update

    def requests(self) -> tuple[bool, bool]:
        """Whether this rank asks to save, and to stop. The ranks must agree on both before they act."""
        overdue = self.cfg.minutes is not None and time.monotonic() - self.saved_at > 60 * self.cfg.minutes
        return overdue or self.signal > 0, self.signal > 0

    def keep_if_best(self, loss: float) -> None:
        """Count the evaluation of this step. With `train.eval_every`, the lowest `loss` becomes `best/`."""
        if self.run.cfg.train.eval_every or self.begun.best_step:
            self.begun = self.done = self.begun.evaluated(loss)
            if not self.done.misses:
                self._submit("best", {})

    def save_if_due(self, outcome: Outcome) -> None:
        """If a signal asked to stop, this then ends the process, with the status that a shell would give."""
        state = self.done
        if outcome.save or state.is_due(self.cfg.every):
            self.save()
        if outcome.stop:
            self._wait()
            self.world.say(f"Saved step {state.step} of {state.steps}. Run the same command to go on.")
            sys.exit(128 + max(self.world.gather(self.signal)))

    def save(self) -> None:
        self._wait()
        if self.done is not self.saved:
            self._submit("step", self.optimizer.state)
            self.saved, self.saved_at = self.done, time.monotonic()

    def _submit(self, kind: str, states: Mapping[torch.Tensor, Any]) -> None:
        self._wait()
        parts = files.parts_to_save(self.weights, states, self.world)
        if self.world.device.type != "cpu":
            room = CPU_SHARE * memory_per_rank(torch.device("cpu"))
            parts = files.copy_to_host(parts, room, self.run.folder)
        self.pending = self.thread.submit(self._write, parts, self.done, kind)

    def _before_update(self, *_: object) -> None:
        """On the CPU a save reads the weights in place, so they must not change until it is done."""
        if self.pending and (self.world.device.type == "cpu" or self.pending.done()):
            with self.meter.paused():
                self._wait()

    def _after_update(self, *_: object) -> None:
        self.done = self.begun
        if self.model.balance:
            self.model.balance.finish_step()

    def _note(self, number: int, _frame: object) -> None:
        if not self.signal:
            self.signal, self.signalled_at = number, time.monotonic()
            if self.world.is_main:
                with suppress(OSError):  # Not `print`, which the signal may have interrupted.
                    os.write(2, b"\nStopping after this step. Ctrl-C again quits without saving.\n")
        elif number == signal.SIGINT and time.monotonic() - self.signalled_at > 1:  # Wrappers may send two.
            os._exit(128 + number)

    def _wait(self) -> None:
        pending, self.pending = self.pending, None
        if pending:
            pending.result()

    def _write(self, parts: files.Parts, state: RunState, kind: str) -> None:
        checkpoint = files.checkpoint_path(self.run.folder, state.step, kind)
        draft = unfinished(checkpoint)
        shard, size, checksum, fault = files.shard_path(draft, self.world.rank), 0, "", ""
        try:
            size, checksum = files.write_shard(shard, parts), hash_file(shard)
        except Exception as error:  # Raising here would leave the other ranks waiting in `gather`.
            fault = str(error)
        names, sizes, sums, faults = zip(*self.world.gather((shard.name, size, checksum, fault)), strict=True)
        if not self.world.is_main and not any(faults):  # After a fault, no rank may begin another save.
            return
        with drafting(checkpoint):
            if any(faults):
                raise OSError(max(faults))
            shutil.copytree(self.run.base, draft / files.BASE, copy_function=link_or_copy)
            checksums = dict(zip(names, sums, strict=True)) | self.base_checksums
            write_state(draft / files.STATE, replace(state, shard_bytes=list(sizes), checksums=checksums))
            (self.run.folder / METRICS).touch()
            flush_to_disk(self.run.folder / METRICS)  # A checkpoint must never be ahead of the metrics.
            if checkpoint.exists():  # It is a best step that is done again, after a kill.
                discard(checkpoint)
        saved = files.list_checkpoints(self.run.folder, kind)
        surplus = saved[: saved.index(checkpoint) + 1][: -self.cfg.keep] if kind == "step" else saved
        files.prune({*surplus} - {checkpoint})
