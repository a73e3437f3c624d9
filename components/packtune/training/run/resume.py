"""Decide which folder a command's run is in, and from which saved state it goes on."""

import glob
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from packtune.config import Config, DistillConfig
from packtune.config.model import LoraConfig
from packtune.config.model_file import read_config
from packtune.errors import UserError
from packtune.training.run import checkpoint, identity
from packtune.training.run.base_digest import BASE_WEIGHTS, base_digest, has_weights
from packtune.training.run.export import holds_model
from packtune.training.run.recipe_code import is_shipped
from packtune.training.setup import Setup
from packtune.training.state import RunState, read_state

RECORD = "run.json"  # marks the folder as a run's, and holds the state from which model/ was exported


def saved_runs(cfg: Config, recipe: str) -> dict[Path, RunState]:
    """The folders in which this command's run may be, by their names and settings."""
    default, found = Path(identity.default_output_dir(cfg, recipe)), {}
    alike = [default] if default.exists() else default.parent.glob(glob.escape(default.name[:-8]) + "?" * 8)
    for folder in [Path(cfg.output_dir).expanduser()] if cfg.output_dir else alike:
        with suppress(UserError):  # Damage to another run is no reason to stop this one.
            saved = _read_saved(folder)[0]
            if saved.step and not identity.differences(saved.identity, identity.compared_settings(cfg), cfg):
                found[folder] = saved
    return found


def find_folder(new: RunState, cfg: Config, recipe: str, runs: dict[Path, RunState]) -> Path:
    """The named or default folder, unless this command began its run in format 1, which had other names."""
    if cfg.output_dir:
        return Path(cfg.output_dir).expanduser()
    if own := [folder for folder, saved in runs.items() if saved.default_dir == new.default_dir]:
        return own[0]
    older = [folder for folder, saved in runs.items() if not saved.default_dir and saved.steps == new.steps]
    same = [folder for folder in older if not _compare(runs[folder], new, cfg)[1]]
    # Format 1 did not record a recipe's code, so a copied recipe may have been edited since.
    return same[0] if len(same) == 1 and is_shipped(recipe) else Path(new.default_dir)


def is_trained(folder: Path, steps: int) -> bool:
    """Whether the folder's run has no step left to take."""
    with suppress(UserError):  # `resume_state` reports damage, once it has the lock.
        saved, exported = _read_saved(folder)
        return saved.step >= steps or (exported.steps == steps and 0 < saved.step <= exported.step)
    return False


def resume_state(folder: Path, new: RunState, setup: Setup, recipe: str) -> RunState:
    """The state to go on from: `new`, at the position of the folder's last checkpoint."""
    saved, exported = _read_saved(folder)
    new, changed = _compare(saved, new, setup.cfg)
    if saved.step == 0:
        return new
    if new.steps < (planned := max(saved.steps, exported.steps)):
        changed += f"\n  train.steps or train.epochs: {planned} steps were planned, not just {new.steps}"
    has_checkpoints = bool(checkpoint.list_checkpoints(folder))
    ended = new.steps == exported.steps and saved.step <= exported.step  # perhaps early, by `break`
    if ended and (holds_model(folder / "model") or not has_checkpoints):
        saved = exported
    edited = saved.recipe_code not in ("", new.recipe_code)
    if edited and ended and not is_shipped(recipe):
        changed += "\n  the code of the recipe, or of a module that it imports"
    if not saved.recipe_code and re.search(r"data\.(train|eval)\)", changed):
        changed += (
            "\nIf the files are unchanged, the tokens differ because packtune 0.1 read them wrongly. "
            f"To keep what was learnt, run `packtune export {folder} DEST`, and then set model.path=DEST."
        )
    if changed:
        remedy = "Change that back to go on with it, or set output_dir to a new folder to start afresh."
        raise UserError(f"{folder} holds a run that differs from this one:{changed}\n{remedy}")
    steps = saved.step if ended and saved.step == exported.step else new.steps
    if saved.step < steps and not has_checkpoints:
        remedy = f"To train its model further, set model.path={folder / 'model'} and a new output_dir."
        raise UserError(f"{folder} cannot be extended without its checkpoints. {remedy}")
    if edited:
        setup.world.say(f"The recipe's code has changed since step {saved.step}. Set output_dir to restart.")
    renewed = ("identity", "split_by_position", "stop_ids", "adapter", "base_stamps", "recipe_code")
    saved = replace(saved, **{name: getattr(new, name) for name in renewed})
    return replace(saved, steps=steps, default_dir=saved.default_dir or new.default_dir)


def _read_saved(folder: Path) -> tuple[RunState, RunState]:
    """The folder's latest state, and the one that it last exported."""
    saved = exported = read_state(folder / RECORD) if (folder / RECORD).exists() else RunState()
    for last in checkpoint.list_checkpoints(folder)[-1:]:
        saved = checkpoint.read_checkpoint_state(last)
        if last != checkpoint.checkpoint_path(folder, saved.step):
            raise UserError(f"{last / checkpoint.STATE} is of step {saved.step}. Mend it, or move it away.")
        if identity.MODEL_CONFIG not in saved.identity:  # Format 1 described the model in its own terms.
            config = read_config(str(last / checkpoint.BASE))
            saved.identity[identity.MODEL_CONFIG] = identity.deciding_model_config(config)
    if targets := saved.identity.get("lora.target_modules"):  # Format 1 spelt out all-linear.
        saved.identity["lora.target_modules"] = LoraConfig(target_modules=targets).target_modules
    return saved, exported


def _compare(saved: RunState, new: RunState, cfg: Config) -> tuple[RunState, str]:
    """`new` with the digest of its base weights, and how it then differs from `saved`."""
    if cfg.model.init == "pretrained":
        digest, stamps = saved.identity.get(BASE_WEIGHTS), saved.base_stamps
        if saved.step == 0 or new.adapter or has_weights(cfg.model.path):
            digest, stamps = base_digest(cfg.model.path, saved)
        new = replace(new, identity=new.identity | {BASE_WEIGHTS: digest}, base_stamps=stamps)
    if isinstance(cfg, DistillConfig):
        digest, _ = base_digest(cfg.teacher.path, RunState())
        new = replace(new, identity=new.identity | {"the teacher's weights (teacher.path)": digest})
    return new, identity.differences(saved.identity, new.identity, cfg)
