"""The objective on held-out rows, for the very model that an export would hold, and a few of its answers."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from packtune.config.batch import BatchConfig
from packtune.data.store.dataset import Dataset
from packtune.kernels.linear import linear
from packtune.kernels.rounding import dithered
from packtune.model import PackedModel
from packtune.model.generation import generate
from packtune.model.lora import LowRank
from packtune.model.weights.masters import local_shard
from packtune.objectives import Objective, Stats
from packtune.packing import Pack, Step, StepRows
from packtune.training.ranks.pipeline import sums_of_packs
from packtune.training.ranks.world import World
from packtune.training.run.folder import Run

SAMPLE_TOKENS, DOCUMENT_PROMPT = 128, 32


def evaluate(
    run: Run,
    model: PackedModel,
    objective: Objective,
    stream: Callable[[StepRows], Iterable[Step]],
    prefix: str = "",
) -> dict[str, Any]:
    """The `scores` on the run's held-out rows, which `stream` packs, and any `samples`."""
    sources = held_out_steps(run.eval_data, run.plan.batch, run.world)
    with as_exported(model, run.cfg.train.float8):
        steps = ((name, stream(rows)) for name, rows in sources.items())
        found: dict[str, Any] = scores(model, objective, steps, run.world)
    if run.eval_data and run.cfg.log.samples:
        found["samples"] = _sample(run, model, run.eval_data)
    return {prefix + name: value for name, value in found.items()}


def held_out_steps(data: Dataset | None, batch: BatchConfig, world: World) -> Mapping[str, StepRows]:
    """Each source's rows once, in steps that fill a few packs, however small the training batch is."""
    cfg = BatchConfig(tokens=min(4 * (batch.pack_tokens or 1), 2**16) * world.size)
    named = zip(data.names, data.sources, strict=True) if data else ()
    return {name: StepRows(Dataset([source]), cfg, epochs=1) for name, source in named if len(source)}


@torch.no_grad()
def scores(
    model: PackedModel, objective: Objective, sources: Iterable[tuple[str, Iterable[Step]]], world: World
) -> dict[str, float]:
    """`eval_loss` and the objective's other means. Of several sources, each also gets `eval_loss/NAME`."""

    def score(pack: Pack) -> Stats:
        loss, stats = objective(model, pack)
        return {"loss": loss, **stats}

    totals, counts, means = dict[str, float](), Counter[str](), {}
    for source, steps in sources:
        sums: dict[str, torch.Tensor] = {}
        for step in steps:
            counts[source] += objective.count(step)
            for each in sums_of_packs(score, step.packs, world):
                sums = {name: x.double() + sums.get(name, 0) for name, x in each.items()}
        for name, total in zip(sums, world.sum(*sums.values()), strict=True):
            totals[name] = totals.get(name, 0) + total
            means[f"eval_{name}/{source}"] = total / counts[source]
    overall = {f"eval_{name}": total / counts.total() for name, total in totals.items()}
    return overall | means if len(counts) > 1 else overall


def _sample(run: Run, model: PackedModel, data: Dataset) -> list[dict[str, str]]:
    """Greedy answers to evenly spaced rows, the same ones each time."""
    samples, tokenizer, count = [], run.tokenizer, min(run.cfg.log.samples, len(data))
    for row in (data[number * len(data) // count] for number in range(count)):
        ids, trained = row.samples[0]
        first = int(np.flatnonzero(trained)[0])
        prompt = ids[: first if first > 1 else min(len(ids) // 2, DOCUMENT_PROMPT)].tolist()
        answer = generate(
            model.eval(), prompt, tokenizer.stop_ids, SAMPLE_TOKENS, synced_gpus=run.world.size > 1
        )
        texts = {"prompt_end": tokenizer.decode(prompt[-SAMPLE_TOKENS:]), "answer": tokenizer.decode(answer)}
        samples.append({"row": str(row.location), **texts})
    model.train().reshard_all()
    return samples


@contextmanager
def as_exported(model: PackedModel, float8: bool) -> Iterator[None]:
    """Merge adapters, round weights as the export does and multiply without float8, for a while."""
    narrow = {name: dtype for name, dtype in model.export_dtypes.items() if dtype.itemsize == 2}

    def change(module: Any, name: str, value: Any) -> None:
        stack.callback(setattr, module, name, getattr(module, name))
        setattr(module, name, value)

    with ExitStack() as stack:
        stack.callback(model.train)
        for module in model.eval().modules():
            if float8 and hasattr(module, "matmul"):
                change(module, "matmul", linear)
            if isinstance(module, LowRank) and (dtype := narrow.pop(module.matrix.name, None)):
                change(module, "export_dtype", dtype)
                stack.enter_context(torch.compiler.set_stance("force_eager"))
        for name, weight in model.named_parameters():
            if name in narrow and weight.dtype == torch.float32:  # bf16 weights need no rounding.
                first, shard = local_shard(weight)
                model.wait_for_save()
                stack.callback(shard.copy_, shard.clone())  # There is room, since no gradients are held now.
                shard.copy_(dithered(shard, narrow[name], name, first))
        stack.callback(model.reshard_all)
        yield
