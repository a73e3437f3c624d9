"""How far a run has come: all that a checkpoint holds besides tensors."""

import json
import math
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from packtune.atomic import drafting
from packtune.config.training import Period, epochs_in
from packtune.errors import UserError
from packtune.packing import Step
from packtune.packing.steps import Cursor

FORMAT = 2
# What an export reads of peft's adapter_config.json.
ADAPTER_TYPES = {
    "base_model_name_or_path": str,
    "r": int,
    "lora_alpha": int | float,
    "trainable_token_indices": dict[str, list[int]] | None,
}


@dataclass(frozen=True)
class RunState:
    """Every field has a default, which it takes where an older file lacks it."""

    step: int = 0  # steps done
    steps: int = 0  # steps planned; the two give the learning rate
    epoch: int = 0
    row: int = 0  # rows of this epoch that are done
    total_valid_tokens: int = 0
    total_loss_tokens: int = 0
    identity: dict[str, Any] = field(default_factory=dict)  # what decides the result
    stop_ids: list[int] = field(default_factory=list)  # for the exported generation_config.json
    adapter: dict[str, Any] | None = None  # in a LoRA run, peft's adapter_config.json
    shard_bytes: list[int] = field(default_factory=list)  # in a checkpoint, the size of each shard file
    checksums: dict[str, str] = field(default_factory=dict)  # in a checkpoint, of each file but this one
    base_stamps: str = ""  # a hash of the base weights' file sizes and times when they were last hashed
    from_base: dict[str, Any] = field(default_factory=dict)  # what `Run.remember` has kept
    recipe_code: str = ""  # the digest of the recipe and the user's modules that it imports
    default_dir: str = ""  # the default output_dir of the command that started the run, if it named none
    split_by_position: bool = True  # how format 1 held rows out, which a run must keep to
    epoch_rows: int = 0  # rows in an epoch
    step_rows: int = 0  # and in the last step
    first_step: int = 0  # in a branch, the steps that were done before it
    schedule_start: int = 0  # the steps that came before this data, and before the schedule
    best_step: int = 0  # that of the lowest eval_loss so far
    best_loss: float | None = None
    misses: int = 0  # evaluations since then
    patience: int | None = None
    origin: dict[str, Any] = field(default_factory=dict)  # the base model and the data, for the model card

    @property
    def epochs(self) -> float:
        return self.epoch + self.row / (self.epoch_rows or 1)

    @property
    def is_out_of_patience(self) -> bool:
        return self.patience is not None and self.misses >= self.patience

    @property
    def cursor(self) -> Cursor:
        return Cursor(self.epoch, self.row)

    def after(self, step: Step) -> "RunState":
        return replace(
            self,
            step=self.step + 1,
            epoch=int(step.batch.cursor.epoch),
            row=int(step.batch.cursor.row),
            step_rows=step.rows,
            total_valid_tokens=self.total_valid_tokens + int(step.valid_tokens),
            total_loss_tokens=self.total_loss_tokens + int(step.loss_tokens),
        )

    def evaluated(self, loss: float) -> "RunState":
        if loss < (math.inf if self.best_loss is None else self.best_loss):
            return replace(self, best_step=self.step, best_loss=loss, misses=0)
        return replace(self, misses=self.misses + 1)

    def is_due(self, every: Period) -> bool:
        """Whether the step just done reached a multiple of `every`, or was the last."""
        if isinstance(every, str):
            rows, period = self.epoch * self.epoch_rows + self.row, epochs_in(every) * self.epoch_rows
            return self.step == self.steps or rows // period > (rows - self.step_rows) // period
        return self.step == self.steps or (every is not None and self.step % every == 0)


def write_state(file: Path, state: RunState) -> None:
    with drafting(file) as draft:
        draft.write_text(json.dumps({"packtune_format": FORMAT, **asdict(state)}, indent=2) + "\n")


def read_state(file: Path) -> RunState:
    try:
        saved = json.loads(file.read_bytes())
        is_newer = saved["packtune_format"] > FORMAT
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise UserError(f"{file} is missing, damaged or not packtune's. Move its folder away.") from error
    if is_newer:
        raise UserError(f"{file} is in format {saved['packtune_format']}. Upgrade packtune to read it.")
    types = {known.name: known.type for known in fields(RunState) if known.name in saved}
    wrong = [name for name, kind in types.items() if not _has_type(saved[name], kind)]
    if not wrong and (adapter := saved.get("adapter")) is not None:
        wrong = [key for key, kind in ADAPTER_TYPES.items() if not _has_type(adapter.get(key, ...), kind)]
    if not wrong and saved.get("step", 0) > saved.get("steps", 0):
        wrong = ["step"]
    if wrong:
        raise UserError(f"{file} is damaged: its {wrong[0]} is not valid. Restore it, or move it away.")
    return RunState(**{name: saved[name] for name in types})


def _has_type(value: Any, kind: Any) -> bool:
    """Whether a JSON value fits a type annotation. Every int here is a count or an id, so is not negative."""
    if isinstance(kind, UnionType):
        return any(_has_type(value, option) for option in get_args(kind))
    if type(value) is not (get_origin(kind) or kind):
        return kind is Any
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return all(_has_type(item, get_args(kind)[-1]) for item in items)
    return kind is not int or 0 <= value < 2**63
