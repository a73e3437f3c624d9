"""Send each step's metrics to TensorBoard and Weights & Biases. A resumed run continues the same curves."""

import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from packtune.config.training import LogConfig
from packtune.errors import UserError

Write = Callable[[int, dict[str, float]], None]  # a step and its numbers


def check_loggers(cfg: LogConfig) -> None:
    for key, package in (("tensorboard", "tensorboard"), ("wandb_project", "wandb")):
        if getattr(cfg, key) and find_spec(package) is None:
            raise UserError(f"log.{key} needs a package that is not installed. Run: pip install {package}")


@contextmanager
def open_loggers(
    cfg: LogConfig, output_dir: Path, settings: dict[str, Any], steps_done: int
) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Give `log(metrics)`, which takes a line of `metrics.jsonl`."""
    with ExitStack() as stack:
        writers = []
        if cfg.tensorboard:
            writers.append(stack.enter_context(tensorboard_writer(output_dir / "tensorboard", steps_done)))
        if cfg.wandb_project:
            writers.append(stack.enter_context(wandb_writer(cfg.wandb_project, output_dir, settings)))

        def log(metrics: dict[str, Any]) -> None:
            # Samples quote the data, so they stay on this machine.
            numbers = {name: x for name, x in metrics.items() if x is not None and not isinstance(x, list)}
            step, before = numbers.pop("step"), [name for name in numbers if name.startswith("initial_")]
            initial = {name.removeprefix("initial_"): numbers.pop(name) for name in before}
            for write in writers:
                if initial:
                    write(step - 1, initial)
                write(step, numbers)

        yield log


@contextmanager
def tensorboard_writer(folder: Path, steps_done: int) -> Iterator[Write]:
    from torch.utils.tensorboard import SummaryWriter

    def write(step: int, numbers: dict[str, float]) -> None:
        for name, value in numbers.items():
            writer.add_scalar(name, value, step)

    # purge_step hides what a killed run logged after its last checkpoint.
    with SummaryWriter(str(folder), purge_step=steps_done and steps_done + 1, flush_secs=10) as writer:
        yield write


@contextmanager
def wandb_writer(project: str, folder: Path, settings: dict[str, Any]) -> Iterator[Write]:
    import wandb

    id_file = folder / "wandb" / "run-id"
    run_id = (id_file.read_text() if id_file.exists() else "") or uuid.uuid4().hex[:12]
    id_file.parent.mkdir(parents=True, exist_ok=True)
    id_file.write_text(run_id)
    # The console can quote rows of the data, so it stays on this machine.
    private, name = wandb.Settings(console="off", quiet=True), folder.resolve().name
    try:
        run = wandb.init(project=project, id=run_id, name=name, resume="allow", dir=folder, settings=private)
    except wandb.Error as error:
        remedy = "Run `wandb login`, or set WANDB_MODE=offline."
        raise UserError(f"Weights & Biases did not start: {error}\n{remedy}") from error
    try:  # Not `with run`, which prints a traceback for any exit, even a clean stop.
        # A resume may change settings, such as train.steps.
        run.config.update(settings, allow_val_change=True)  # type: ignore[no-untyped-call]
        # W&B's own step never goes back, so it would drop the steps that are done again after a kill.
        run.define_metric("*", step_metric="step")
        yield lambda step, numbers: run.log({"step": step, **numbers})
    finally:
        run.finish(exit_code=int(isinstance(sys.exception(), Exception)))
