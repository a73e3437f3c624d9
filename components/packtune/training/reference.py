"""DPO's reference: what the model thought of each pair before its first step. It needs no second model."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.metadata import version
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from packtune.data import Row
from packtune.data.files.find import find_files
from packtune.data.store.cache import Cache
from packtune.data.store.describe import hash_value
from packtune.data.store.token_store import hash_row
from packtune.errors import UserError
from packtune.model import PackedModel
from packtune.model.weights import load_weights
from packtune.objectives.preference import Reference, score_answers
from packtune.packing import StepRows, pack_step
from packtune.packing.steps import Batch
from packtune.training.build import start_adapters
from packtune.training.evaluation import held_out_steps
from packtune.training.ranks.pipeline import map_packs
from packtune.training.run.base_digest import BASE_WEIGHTS, has_weights
from packtune.training.run.checkpoint import load_saved_weights
from packtune.training.run.folder import Run
from packtune.training.run.identity import ADAPTER, MODEL_CONFIG

ROWS_IN_ENTRY = 4096  # of the cache, which is the most that a stop in the middle loses
DECIDING = [BASE_WEIGHTS, MODEL_CONFIG, ADAPTER]  # the keys of a run's identity that bear on the scores
DECIDING += ["lora.quantize", "train.float8", "train.bf16_weights", "train.qat"]

Scores = dict[int, list[float]]  # by a row's key, the log-probabilities of its two answers


def score_reference(run: Run, model: PackedModel) -> Reference:
    """Score the rows that `run` trains or evaluates on, or find their scores in the data's cache.

    Call it before the first update. Rows are packed as they will be in training, so that they round alike.
    """
    world, identity, scores = run.world, run.state.identity, Scores()
    path = run.cfg.data.train_sources()[0].path
    cache = Cache(path, find_files(path), run.cfg.data.cache_dir)
    scorer = [
        *map(identity.get, DECIDING),
        run.lora and run.lora.adapter and run.lora.scale,
        run.architecture.vocab_size,
        str(run.plan.dtype),
        version("transformers"),
    ]
    bar = tqdm(desc="Scoring with the reference", unit=" pairs", delay=1, disable=not world.is_main or None)
    scored = 0
    with bar, ExitStack() as stack:
        if run.lora and run.lora.adapter and run.lora.dropout:  # Fresh adapters add nothing to drop.
            stack.callback(model.eval().train)
        for keys, batches in _new_rows(run):
            description = {"reference": scorer, "rows": hash_value(keys)}
            entry = cache.find(description) if identity else None  # `verify` has no identity.
            if all(world.gather(bool(entry))) and entry:
                scores.update(zip(keys, np.load(entry[0] / "scores.npy").tolist(), strict=True))
                continue
            if run.checkpoint and not scored:
                stack.enter_context(_at_its_start(run, model, run.checkpoint))
            own = Scores()
            for batch in batches:
                own |= _score(run, model, batch)
                bar.update(len(batch.rows))
            model.reshard_all()
            for each in world.gather(own):
                scores |= each
            scored += len(keys)
            if identity:
                cache.get(description, partial(_write, [scores[key] for key in keys]))
    if identity:
        world.say(f"The reference scored {scored:,} pairs, and {len(scores) - scored:,} were in the cache.")
    return lambda row: scores[_key(row)]


def _key(row: Row) -> int:
    return hash_row([*(x for ids, trained in row.samples for x in (ids, trained != 0)), np.array(row.chosen)])


def _new_rows(run: Run) -> Iterator[tuple[list[int], list[Batch]]]:
    """The run's steps without the rows that came before, in groups, with each group's keys."""
    data, seen, epochs = run.data, set[int](), 1
    if data.weights:  # A blend may take several epochs to draw all of a source.
        draws = np.array(data.weights) / sum(data.weights) * len(data)
        epochs += math.ceil(max(list(map(len, data.sources)) / draws))
    steps: Iterable[Batch]
    for steps in (
        islice(StepRows(data, run.cfg.batch, epochs=epochs), run.state.steps - run.state.schedule_start),
        chain(*held_out_steps(run.eval_data, run.plan.batch, run.world).values()),
    ):
        keys: list[int] = []
        batches: list[Batch] = []
        for batch in steps:
            if new := {key: row for row in batch.rows if (key := _key(row)) not in seen}:
                seen.update(new)
                keys += new
                batches.append(Batch(list(new.values())))
            if len(keys) >= ROWS_IN_ENTRY:
                yield keys, batches
                keys, batches = [], []
        if keys:
            yield keys, batches


@torch.no_grad()
def _score(run: Run, model: PackedModel, batch: Batch) -> Scores:
    """This rank's share of a step."""
    world, plan = run.world, run.plan
    packs = pack_step(batch, plan.batch, plan.cost, world.rank, world.size, whole=True).packs
    scored = map_packs(lambda pack: (pack.whole_rows, score_answers(model, pack)[0]), packs, world)
    return {_key(row): pair for rows, pairs in scored for row, pair in zip(rows, pairs.tolist(), strict=True)}


@contextmanager
def _at_its_start(run: Run, model: PackedModel, checkpoint: Path) -> Iterator[None]:
    """Give a resumed model the base's weights, or its first adapters, for a while."""
    if run.lora:
        start_adapters(run, model, run.new_tokens)
    elif has_weights(run.cfg.model.path):
        load_weights(model, run.cfg.model.path)
    else:
        raise UserError(
            "Some of the reference's scores are not in the cache, and making them needs the weights that "
            f"the run began with. Put those back in {run.cfg.model.path}, or set model.path to them."
        )
    run.world.barrier()  # Loading may take longer than a collective waits.
    yield
    load_saved_weights(checkpoint, model)


def _write(scores: list[list[float]], folder: Path) -> dict[str, Any]:
    np.save(folder / "scores.npy", scores)
    return {}
