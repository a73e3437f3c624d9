"""Where each step's metrics go: `metrics.jsonl`, the progress bar and the loggers."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import orjson
from tqdm import tqdm

from packtune.atomic import drafting, writing
from packtune.config import Config
from packtune.config.load import config_yaml
from packtune.training.ranks.world import World
from packtune.training.reporting.history import METRICS
from packtune.training.reporting.loggers import open_loggers
from packtune.training.state import RunState

SECONDS_BETWEEN_LINES = 10


@contextmanager
def open_log(cfg: Config, folder: Path, state: RunState, world: World) -> Iterator[Callable[..., None]]:
    """Record the settings, and give `log(**metrics)` for the steps to come. Only rank 0 writes."""
    if not world.is_main:
        yield lambda **_: None
        return
    with drafting(folder / "config.yaml") as draft:
        draft.write_text(config_yaml(cfg), encoding="utf-8")
    loggers = open_loggers(cfg.log, folder, asdict(cfg), state.step)
    with loggers as log_elsewhere, show_progress(state.step, state.steps) as show:

        def log(**metrics: Any) -> None:
            with writing(folder / METRICS), (folder / METRICS).open("ab") as file:
                file.write(orjson.dumps(metrics) + b"\n")  # orjson writes NaN and infinity as null.
            log_elsewhere(metrics)
            for key, step in (("initial_samples", metrics["step"] - 1), ("samples", metrics["step"])):
                for each in metrics.get(key, ()):
                    world.say("After step {}, {row}: {prompt_end!r}\n  -> {answer!r}".format(step, **each))
            show(metrics["step"], "loss {loss:.3f}, {valid_tokens_per_sec:,.0f} tokens/s".format(**metrics))

        yield log


@contextmanager
def show_progress(done: int, steps: int) -> Iterator[Callable[[int, str], None]]:
    """Give `show(step, note)`: a bar on a terminal, and elsewhere a plain line now and then."""
    started, shown = time.monotonic(), -math.inf

    def show(step: int, note: str) -> None:
        nonlocal shown
        bar.set_postfix_str(note, refresh=False)
        bar.update()
        if bar.disable and ((now := time.monotonic()) > shown + SECONDS_BETWEEN_LINES or step == steps):
            line = tqdm.format_meter(step, steps, now - started, 0, unit="step", postfix=note, initial=done)
            shown = now
            with suppress(OSError):  # Ctrl-C ends the `tee` of a pipe at once, and the run has yet to save.
                os.write(2, f"{line}\n".encode())

    with tqdm(total=steps, initial=done, unit="step", dynamic_ncols=True, disable=None) as bar:
        yield show
