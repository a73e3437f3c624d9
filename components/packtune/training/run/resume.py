"""Decide which folder a command's run is in, and from which saved state it goes on."""

import glob
import re
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from packtune.atomic import drafting, link_or_copy
from packtune.config import Config, DistillConfig
from packtune.config.model import LoraConfig
from packtune.config.model_file import read_config
from packtune.errors import UserError
from packtune.training.run import checkpoint, identity
from packtune.training.run.base_digest import BASE_WEIGHTS, base_digest, has_weights
from packtune.training.run.export import holds_model
from packtune.training.run.recipe_code import is_shipped
from packtune.training.setup import Setup
from packtune.training.state import RunState, read_state, write_state

RECORD = "run.json"  # marks the folder as a run's, and holds the state from which model/ was exported
# The fields of a saved state that a resume takes from the new command.
RENEWED = ["identity", "split_by_position", "stop_ids", "adapter", "base_stamps", "recipe_code"]
RENEWED += ["epoch_rows", "patience", "origin"]
# The keys of an identity that decide what a checkpoint's tensors mean.
INHERITED = re.compile(
    r"model\.|lora\.(?!dropout)|optimizer\.state|train\.bf16_weights|the (model|base|tokenizer|adapter)"
)


def saved_runs(cfg: Config, recipe: str) -> dict[Path, RunState]:
    """The folders in which this command's run may be, by their names and settings."""
    default, found = Path(identity.default_output_dir(cfg, recipe)), {}
    alike = [default] if default.exists() else default.parent.glob(glob.escape(default.name[:-8]) + "?" * 8)
    for folder in [Path(cfg.output_dir).expanduser()] if cfg.output_dir else alike:
        with suppress(UserError):  # Damage to another run is no reason to stop this one.
            saved = read_saved(folder)[0]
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


def is_trained(folder: Path, new: RunState) -> bool:
    """Whether the folder's run has no step left to take."""
    with suppress(UserError):  # `resume_state` reports damage, once it has the lock.
        saved, exported = read_saved(folder)
        new = replace(new, steps=new.steps + saved.schedule_start)
        return saved.step >= new.steps or _has_ended(saved, exported, new)
    return False


def _has_ended(saved: RunState, exported: RunState, new: RunState) -> bool:
    """Whether the run is exported at this length. Only more patience undoes an early stop."""
    goes_on = exported.is_out_of_patience and not replace(exported, patience=new.patience).is_out_of_patience
    return new.steps == exported.steps and 0 < saved.step <= exported.step and not goes_on


def resume_state(folder: Path, new: RunState, setup: Setup, recipe: str) -> RunState:
    """The state to go on from: `new`, at the position of the folder's last checkpoint."""
    saved, exported = read_saved(folder)
    if saved.step == 0:
        checkpoint.prune(checkpoint.list_checkpoints(folder, "best"))  # of a run that this one replaces
        if not setup.cfg.train.branch_from:
            return _compare(saved, new, setup.cfg)[0]
        parent = checkpoint.find_checkpoint(Path(setup.cfg.train.branch_from).expanduser())
        saved = _branch(parent, folder, new, setup.cfg)
    new, changed = _compare(saved, replace(new, steps=new.steps + saved.schedule_start), setup.cfg)
    if new.steps < (planned := max(saved.steps, exported.steps)):
        changed += f"\n  train.steps or train.epochs: {planned} steps were planned, not just {new.steps}"
    has_checkpoints = bool(checkpoint.list_checkpoints(folder))
    ended = _has_ended(saved, exported, new)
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
    if saved.first_step and saved.adapter and new.adapter:  # Other data may hold other untrained tokens.
        new.adapter["trainable_token_indices"] = saved.adapter["trainable_token_indices"]
    saved = replace(saved, **{name: getattr(new, name) for name in RENEWED})
    return replace(saved, steps=steps, default_dir=saved.default_dir or new.default_dir)


def _branch(parent: Path, folder: Path, new: RunState, cfg: Config) -> RunState:
    """Make another run's checkpoint the first of this folder, so that the run goes on as if resumed.

    On the same steps of rows it keeps its place in the data and the schedule. On others, both start anew.
    """
    if parent.name.startswith("best-"):
        raise UserError(f"{parent} has no optimizer state. Branch from a step-NNNNNN, or export this one.")
    saved = _read_checkpoint(parent)
    new = _compare(saved, new, cfg)[0]
    inherited = {key: value for key, value in new.identity.items() if INHERITED.match(key)}
    changed = identity.differences(saved.identity, inherited, cfg)
    if changed := changed + "\n  whether it trains adapters" * (bool(saved.adapter) != bool(new.adapter)):
        raise UserError(f"A branch of {parent} must keep these as they were:{changed}")
    if "dpo.beta" in new.identity.keys() - saved.identity.keys():
        raise UserError(f"DPO's reference is model.path. Export {parent}, and start from that model instead.")
    same_steps = identity.DATA, "batch.size", "batch.tokens"
    if any(saved.identity.get(key) != new.identity[key] for key in same_steps):
        saved = replace(saved, epoch=0, row=0, schedule_start=saved.step)
    if (steps := new.steps + saved.schedule_start) <= saved.step:
        raise UserError(
            f"{parent} has done all {new.steps:,} steps on this data. Raise train.steps or train.epochs."
        )
    checkpoint.verify_checkpoint(parent)
    own = {name: getattr(new, name) for name in (*RENEWED, "default_dir") if name != "adapter"}
    if pattern := saved.identity.get(checkpoint.FORMAT_1_HYBRID):  # The shards keep their old names.
        own["identity"] = new.identity | {checkpoint.FORMAT_1_HYBRID: pattern}
    state = replace(saved, **own, steps=steps, first_step=saved.step, best_step=0, best_loss=None, misses=0)
    write_state(folder / RECORD, RunState())
    with drafting(checkpoint.checkpoint_path(folder, state.step)) as draft:
        shutil.copytree(parent, draft, copy_function=link_or_copy)
        write_state(draft / checkpoint.STATE, state)
    return state


def read_saved(folder: Path) -> tuple[RunState, RunState]:
    """The folder's latest state, and the one that it last exported."""
    saved = exported = read_state(folder / RECORD) if (folder / RECORD).exists() else RunState()
    for last in checkpoint.list_checkpoints(folder)[-1:]:
        saved = _read_checkpoint(last)
        if last != checkpoint.checkpoint_path(folder, saved.step):
            raise UserError(f"{last / checkpoint.STATE} is of step {saved.step}. Mend it, or move it away.")
    return _in_todays_terms(saved), exported


def _read_checkpoint(path: Path) -> RunState:
    saved = checkpoint.read_checkpoint_state(path)
    if identity.MODEL_CONFIG not in saved.identity:  # Format 1 described the model in its own terms.
        config = read_config(str(path / checkpoint.BASE))
        saved.identity[identity.MODEL_CONFIG] = identity.deciding_model_config(config)
    return _in_todays_terms(saved)


def _in_todays_terms(saved: RunState) -> RunState:
    if targets := saved.identity.get("lora.target_modules"):  # Format 1 spelt out all-linear.
        saved.identity["lora.target_modules"] = LoraConfig(target_modules=targets).target_modules
    return saved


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
