"""Where each step's metrics go: `metrics.jsonl`, the progress bar and the loggers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import orjson
from tqdm import tqdm

from packtune.config import Config
from packtune.config_file import config_yaml
from packtune.training.atomic import drafting, writing
from packtune.training.loggers import open_loggers
from packtune.training.run import METRICS, Run
from packtune.training.world import World


@contextmanager
def open_log(cfg: Config, run: Run, world: World) -> Iterator[Callable[..., None]]:
    """Record the settings, and give `log(**metrics)` for the steps to come. Only rank 0 writes."""
    if not world.is_main:
        yield lambda **_: None
        return
    folder, state = run.folder, run.state
    with drafting(folder / "config.yaml") as draft:
        draft.write_text(config_yaml(cfg), encoding="utf-8")
    with (
        open_loggers(cfg.log, folder, asdict(cfg)) as log_elsewhere,
        tqdm(total=state.steps, initial=state.step, unit="step", dynamic_ncols=True) as bar,
    ):

        def log(**metrics: Any) -> None:
            with writing(folder / METRICS), (folder / METRICS).open("ab") as file:
                file.write(orjson.dumps(metrics) + b"\n")  # orjson writes NaN and infinity as null.
            log_elsewhere(metrics)
            summary = f"loss {metrics['loss']:.3f}, {metrics['valid_tokens_per_sec']:,.0f} tokens/s"
            bar.set_postfix_str(summary, refresh=False)
            bar.update()

        yield log
