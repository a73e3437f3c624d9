"""A run's output folder: lock it, stage what saving needs, and leave the model in it at the end."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from filelock import FileLock, Timeout

from packtune.api import FOLDER_NOTE
from packtune.atomic import UNFINISHED, delete, link_or_copy, unfinished, writing
from packtune.config import Config
from packtune.config.adapter_file import WEIGHTS
from packtune.config.model_file import read_generation_config, stated_context
from packtune.errors import UserError
from packtune.model.lora.peft import adapter_config, trained_tokens
from packtune.packing import Step
from packtune.training.plan.choose import Plan, check_fit, correct_plan, make_plan
from packtune.training.plan.memory import Measured
from packtune.training.ranks.world import World, join_world
from packtune.training.reporting.history import METRICS, drop_metrics_after
from packtune.training.reporting.summary import summarize
from packtune.training.run.base_digest import BASE_WEIGHTS, sampled_digest
from packtune.training.run.card import origin
from packtune.training.run.checkpoint import BASE, checkpoint_path, list_checkpoints, verify_checkpoint
from packtune.training.run.export import BaseNotFoundError, export_run, holds_model, write_base
from packtune.training.run.identity import default_output_dir, differences, identify
from packtune.training.run.recipe_code import code_digest
from packtune.training.run.resume import RECORD, find_folder, is_trained, resume_state, saved_runs
from packtune.training.setup import Setup, Stages, read_model, set_up
from packtune.training.state import RunState, read_state, write_state

HARMLESS = (".*", "*.log", "*.out", "*.err", "log.txt", "lost+found")  # A new run's folder may hold these.
OUTPUTS = ("model", "adapter", "best", "checkpoints")  # It may hold these too if they are empty.


@dataclass(frozen=True)
class Run(Setup):
    """Its `cfg` has output_dir and the plan's pack size filled in."""

    folder: Path
    state: RunState  # where this process starts
    plan: Plan

    @property
    def base(self) -> Path:
        """What each checkpoint holds as `base/`, staged before the first step."""
        return unfinished(self.folder / BASE)

    @property
    def checkpoint(self) -> Path | None:
        return checkpoint_path(self.folder, self.state.step) if self.state.step else None

    @property
    def steps_left(self) -> int:
        return self.state.steps - self.state.step

    @property
    def is_at_start(self) -> bool:
        return self.state.step == self.state.first_step

    @property
    def new_tokens(self) -> list[int]:
        """The tokens whose rows are trained from scratch."""
        if self.state.adapter:
            return trained_tokens(self.state.adapter)
        return self.remember("new_tokens", self.untrained_tokens)

    def replan(self, step: Step, seen: Measured) -> tuple[int, int] | None:
        return correct_plan(self, self.plan, step, seen)

    def remember[T](self, name: str, compute: Callable[[], T]) -> T:
        """A JSON value that comes from the base model's weights. Checkpoints keep it for a resumed run."""
        if name not in self.state.from_base:
            self.state.from_base[name] = compute()
        return cast(T, self.state.from_base[name])


@contextmanager
def open_run(cfg: Config, stages: Stages, recipe: str) -> Iterator[Run]:
    """Join the other ranks, check the model and the data, and hold the output folder of a new or resumed run.

    On leaving, it exports the model. It refuses rather than overwrite. `recipe` is the recipe's file.
    """
    with join_world(cfg.parallel) as world, ExitStack() as stack:
        setup, state, folder = _find_run(cfg, stages, recipe, world)
        identity = state.identity
        if not world.gather(world.is_main and is_trained(folder, state))[0]:
            check_fit(setup)
        if world.is_main:
            state = resume_state(stack.enter_context(_claim(folder)), state, setup, recipe)
        cfg, state = setup.cfg, world.gather(state)[0]
        if world.size > 1:
            _require_shared(folder, world)
            if cfg.model.init == "pretrained" and (state.adapter or not state.step):
                identity = identity | {BASE_WEIGHTS: sampled_digest(cfg.model.path)}
            if changed := differences(world.gather(identity)[0], identity, cfg):
                raise UserError(f"Rank {world.rank} needs the settings and files of rank 0:{changed}")
        if 0 < state.step < state.steps:
            verify_checkpoint(checkpoint_path(folder, state.step), world.rank, world.size)
            world.barrier()
            world.say(f"Resuming {folder} after step {state.step} of {state.steps}.")
        plan = make_plan(setup, state.steps, state.step)
        cfg = replace(cfg, batch=plan.batch, output_dir=cfg.output_dir or str(folder))
        run = Run(**vars(replace(setup, cfg=cfg)), folder=folder, state=state, plan=plan)
        if world.is_main and run.steps_left:
            stack.callback(delete, run.base)
            _stage_base(run)
            if not (folder / RECORD).exists():
                write_state(folder / RECORD, RunState())
            drop_metrics_after(state.step, folder / METRICS)
        world.barrier()
        yield run
        if world.is_main:
            world.say(_finish(run))
            if note := os.environ.get(FOLDER_NOTE):
                Path(note).write_bytes(bytes(folder.absolute()))


def _find_run(cfg: Config, stages: Stages, recipe: str, world: World) -> tuple[Setup, RunState, Path]:
    """The model and the data, the state before the first step, and the folder."""
    architecture = read_model(cfg, world.device)
    cfg = cfg.for_context(stated_context(architecture.config))
    runs = world.gather(saved_runs(cfg, recipe) if world.is_main else {})[0]
    if not any(saved.checksums for saved in runs.values()):  # Else a checkpoint has its own copy.
        read_generation_config(cfg.model.path, architecture.config)
    # A run that began in format 1 keeps its held-out rows, so try those first if this may be such a run.
    for by_position in (True, False) if any(saved.split_by_position for saved in runs.values()) else (False,):
        setup = set_up(cfg, stages, architecture, world, by_position)
        lora = setup.lora
        state = RunState(
            steps=setup.count_steps(),
            identity=identify(setup, recipe),
            stop_ids=list(setup.tokenizer.stop_ids),
            adapter=adapter_config(lora, setup.architecture, setup.untrained_tokens()) if lora else None,
            recipe_code=code_digest(recipe),
            default_dir="" if cfg.output_dir else default_output_dir(cfg, recipe),
            split_by_position=by_position,
            epoch_rows=len(setup.data),
            patience=cfg.train.patience,
            origin=origin(setup),
        )
        folder = world.gather(find_folder(state, cfg, recipe, runs) if world.is_main else Path())[0]
        if folder in runs and runs[folder].split_by_position == by_position:
            return setup, state, folder
    for other in (other for other, saved in runs.items() if not saved.default_dir):
        world.say(
            f"{other} holds an earlier run with these settings, whose length, tokens or code may differ. "
            f"This run starts afresh. To go on with that one, set output_dir={other}."
        )
    return setup, state, folder


def _stage_base(run: Run) -> None:
    """From here on, saving reads nothing outside the run's folder."""
    with writing(run.folder):
        if run.checkpoint and run.state.checksums:
            shutil.copytree(run.checkpoint / BASE, run.base, copy_function=link_or_copy)
        else:
            write_base(run.base, run, run.state.adapter)


def _finish(run: Run) -> str:
    """Export the last checkpoint and any best one, unless that is done. Returns what to say."""
    folder, record, adapter = run.folder, run.folder / RECORD, run.folder / "adapter" / WEIGHTS
    final = checkpoint_path(folder, run.state.step)
    if run.steps_left:  # The recipe may have ended its loop early.
        if not (checkpoints := list_checkpoints(folder)):
            return "No step was taken, so there is no model to export."
        final = checkpoints[-1]
    is_whole = holds_model(folder / "model") and (adapter.exists() or not run.lora)
    is_exported = not run.steps_left and record.exists() and read_state(record).step == run.state.step
    if is_exported and (is_whole or not final.exists()):
        keys = "train.patience" if run.state.is_out_of_patience else "train.steps or train.epochs"
        advice = f"To extend it, raise {keys}, and set output_dir={folder}."
        return f"{folder} is already finished. {advice}"
    try:
        exported = replace(export_run(final, folder, run.cfg.model.path), patience=run.state.patience)
        write_state(record, exported)
    except BaseNotFoundError as error:
        if not adapter.exists():
            raise
        return (
            f"Training is done, and {adapter.parent} is saved, but it is not merged into model/: "
            f"{error.__cause__}\nPut the base model back and run the same command, or run: "
            f"packtune export {folder} DEST --base MODEL"
        )
    return summarize(folder, exported)


@contextmanager
def _claim(folder: Path) -> Iterator[Path]:
    """Lock a folder that is new or a run's, and clear away what a killed process left half done."""
    is_run = (folder / RECORD).exists() or list_checkpoints(folder)
    for path in () if is_run else sorted(folder.glob("*")):
        is_empty_output = path.name in OUTPUTS and not (path.is_file() or any(path.glob("*")))
        if not (is_empty_output or any(map(path.match, HARMLESS))):
            raise UserError(f"{folder} holds {path.name} and is not a run. Set a new output_dir.")
    lock = FileLock(folder / ".lock", blocking=False)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(f"Another run is using {folder}. Wait for it, or set a new output_dir.") from None
    try:
        for leftover in (*folder.glob(f"*{UNFINISHED}"), *folder.glob(f"checkpoints/*{UNFINISHED}")):
            delete(leftover)
        yield folder
    finally:
        lock.release()


def _require_shared(folder: Path, world: World) -> None:
    probe = unfinished(folder / world.gather(uuid.uuid4().hex)[0])
    if world.is_main:
        probe.touch()
    world.barrier()
    seen = world.gather(probe.exists())
    if world.is_main:
        probe.unlink()
        if not all(seen):
            advice = "Set output_dir to a folder that all machines share."
            raise UserError(f"Rank {seen.index(False)} does not see the same {folder} as rank 0. {advice}")
    world.barrier()
