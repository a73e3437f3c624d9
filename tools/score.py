"""Score a model's cross-entropy on data.eval, and list the rows of highest loss, which are often bad data."""

import argparse
import heapq
import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import numpy as np
import orjson
from torch import Tensor
from tqdm import tqdm

from packtune.commands.entry import friendly_errors
from packtune.commands.tools import tool_parser
from packtune.config import Config, PretrainConfig
from packtune.config.load import first_word, key_types, load_shipped_config
from packtune.config.model_file import stated_context
from packtune.config.text import dump_yaml, read_yaml
from packtune.data import Location, load_data, load_tokenizer, standard_stages
from packtune.data.store.dataset import Dataset
from packtune.errors import UserError, printable
from packtune.launch import tune_process
from packtune.model import PackedModel, scheduling_cost
from packtune.model.fused import fuse_layers
from packtune.objectives import Objective, Stats
from packtune.packing import Pack, Step, StepRows, pack_step
from packtune.packing.steps import Batch
from packtune.shipped import user_path
from packtune.training.evaluation import held_out_steps, scores
from packtune.training.ranks.world import World, local_device
from packtune.training.run.identity import EVAL_DATA
from packtune.training.run.results import Result, open_result
from packtune.training.run.resume import RECORD, read_saved
from packtune.training.state import RunState

PACK_TOKENS = 4096  # No activations are kept, so this fits wherever the model does.


def read_settings(args: argparse.Namespace, result: Result) -> Config:
    """By default a run's model is scored with the run's settings, and always with its own tokenizer."""
    own = json.dumps(result.tokenizer, ensure_ascii=False)
    words = [f"model.path={own}", f"tokenizer.path={own}", *args.words]
    with NamedTemporaryFile("w", encoding="utf-8", suffix=".yaml") as file:
        if not args.config and (saved := Path(args.model).expanduser() / "config.yaml").exists():
            # This leaves out a recipe's own keys, and the template, which the model has by now.
            known, given = key_types(PretrainConfig).keys() - {"tokenizer.chat_template"}, read_yaml(saved)
            given += [(f"{name}.{key}", x[key]) for name, x in given if isinstance(x, dict) for key in x]
            print(dump_yaml({key: value for key, value in given if key in known}), file=file, flush=True)
            args.config = file.name
        cfg = load_shipped_config(args.config, words, trains=False)
    return cfg.for_context(stated_context(result.architecture.config))


def rows_to_score(cfg: Config, result: Result, folder: Path, thinned_anew: bool) -> Dataset:
    """data.eval, which may be the very file that was trained on, or else the rows that a run held out.

    If they are `thinned_anew` by another data.eval_tokens, they cannot be compared with the run's.
    """
    data = replace(cfg.data, train=cfg.data.eval, eval=None) if cfg.data.eval else cfg.data
    if not (cfg.data.eval or (data.train and (data.eval_share or data.split))):
        raise UserError("Name the data to score, as in data.eval=my.jsonl.")
    stages = standard_stages(
        data, load_tokenizer(cfg.tokenizer, cfg.tokenizer.path), isinstance(cfg, PretrainConfig)
    )
    setting, size = "data.eval" if cfg.data.eval else "data.train", result.architecture.vocab_size
    is_run = (folder / RECORD).exists() and not cfg.data.eval
    run = read_saved(folder)[0] if is_run else RunState(split_by_position=False)
    every, held = load_data(data, stages, cfg.train.seed, False, size, run.split_by_position, setting)
    rows = held or every
    if held and not thinned_anew and run.identity.get(EVAL_DATA) not in (None, held.fingerprint):
        raise UserError(
            "These are not the rows that the run held out, so it may have trained on some. Its data or "
            "settings have changed, or its recipe has stages of its own. Name the rows with data.eval."
        )
    if rows.longest_sample > (most := result.architecture.longest_sample or sys.maxsize):
        raise UserError(f"This model can take samples of up to {most:,} tokens. Set data.max_length={most}.")
    return rows


def score(cfg: Config, model: PackedModel, data: Dataset, world: World, worst: int) -> dict[str, Any]:
    batch = replace(cfg.batch, pack_tokens=cfg.batch.pack_tokens or PACK_TOKENS)
    cost = scheduling_cost(model.architecture, data.longest_sample)
    by_row: dict[Location, Any] = defaultdict(float)  # the summed loss and the trained tokens

    def stream(steps: StepRows) -> Iterator[Step]:
        for rows, _ in steps:  # A pack lists the rows that it holds whole, so each sample becomes one.
            singles = [replace(row, samples=(sample,)) for row in rows for sample in row.samples]
            yield pack_step(Batch(singles), batch, cost, whole=True)
            bar.update(len(rows))

    def cross_entropy(model: PackedModel, pack: Pack) -> tuple[Tensor, Stats]:
        log_probs, hits = model.predictions(pack)
        counts = [np.count_nonzero(row.samples[0].trained) for row in pack.whole_rows]
        for row, own in zip(pack.whole_rows, log_probs.cpu().split(counts), strict=True):
            by_row[row.location] += np.array([-float(own.sum()), len(own)])
        return -(log_probs * pack.weights).sum(), {"accuracy": hits.sum()}

    with tqdm(total=len(data), unit=" rows", disable=None) as bar:
        sources = ((name, stream(steps)) for name, steps in held_out_steps(data, batch, world).items())
        means = scores(model, Objective(cross_entropy), sources, world)
    rows: Iterator[dict[str, Any]] = (
        {"file": file, "line": int(line), "loss": float(loss / tokens), "tokens": int(tokens)}
        for (file, line), (loss, tokens) in by_row.items()
    )
    totals = {"rows": len(data), "loss_tokens": int(sum(tokens for _, tokens in by_row.values()))}
    return means | totals | {"worst_rows": heapq.nlargest(worst, rows, key=lambda row: row["loss"])}


def main() -> None:
    parser = tool_parser("eval", __doc__, "MODEL key=value")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    parser.add_argument("--worst", type=int, default=10, metavar="N", help="rows to list; default: 10")
    parser.add_argument("--base", metavar="MODEL", help="for an adapter: its base model, if that has moved")
    args = parser.parse_intermixed_args()
    if not args.words or ("=" in args.words[0] and not Path(args.words[0]).exists()):
        raise UserError("Name a model, a run, a checkpoint or an adapter: packtune eval MODEL data.eval=FILE")
    args.model = user_path(args.words.pop(0))
    if unread := [word for word in args.words if first_word(word) in ("model", "lora")]:
        raise UserError(f"eval scores MODEL as it is, so remove {unread[0]}. MODEL may be an adapter.")
    tune_process()
    with redirect_stdout(sys.stderr if args.json else sys.stdout):
        result, world = open_result(args.model, args.base and user_path(args.base)), World(local_device())
        cfg = read_settings(args, result)
        thinned_anew = any(word.startswith("data.eval_tokens=") for word in args.words)
        data = rows_to_score(cfg, result, Path(args.model).expanduser(), thinned_anew)
        fuse_layers(model := result.load(cfg.train.precision, world.device))
        found = score(cfg, model, data, world, args.worst)
    if args.json:
        print(orjson.dumps(found).decode())
        return
    rows = found.pop("worst_rows")
    lines = [
        f"{name:<14} {x:,}" if isinstance(x, int) else f"{name:<14} {x:.4f}" for name, x in found.items()
    ]
    lines += ["", "Highest loss   Tokens  Row"] * bool(rows)
    lines += ["{loss:12.3f} {tokens:8,}  {file}:{line}".format(**row) for row in rows]
    print(printable("\n".join(lines)))


if __name__ == "__main__":
    with friendly_errors():
        main()
