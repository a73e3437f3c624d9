"""Pretrain on documents, from random or pretrained weights. Copy this file and make it yours."""

from collections.abc import Iterator
from functools import partial

from torchdata.nodes import BaseNode, Mapper

from packtune import training
from packtune.commands import run_recipe
from packtune.config import Config, PretrainConfig
from packtune.data import Stage, Tokenizer, filter_empty_labels, limit_length, split_ready_ids, tokenize
from packtune.objectives import Objective, Stats, balanced_cross_entropy
from packtune.packing import Step, StepRows, pack_step

# A sum over a pack, which the loop divides by the trained tokens of the whole step.
objective = Objective(balanced_cross_entropy)


def stages(cfg: Config, tokenizer: Tokenizer) -> list[Stage]:
    """Rows go through these once, into a cache. A row that one of them drops is counted."""
    return [
        partial(tokenize, tokenizer=tokenizer, train_on=cfg.data.train_on),
        partial(split_ready_ids, max_length=cfg.data.max_length),
        partial(limit_length, max_length=cfg.data.max_length, truncate=cfg.data.truncate),
        filter_empty_labels,
    ]


def main(cfg: PretrainConfig) -> None:
    # Checks the model and the data, finds any checkpoint to resume, and exports the model at the end.
    with training.open_run(cfg, stages, __file__) as run:
        if run.steps_left:
            train(run)


def train(run: training.Run) -> None:
    cfg, world, plan = run.cfg, run.world, run.plan
    model = training.build_model(run)  # transformers' model, with varlen attention, sharded and loaded
    optimizer = training.build_optimizer(model, cfg.optimizer, cfg.train.compile)

    # Every rank schedules the whole step alike, then packs its own share and makes its position ids.
    packer = partial(pack_step, cfg=plan.batch, cost=plan.cost, rank=world.rank, ranks=world.size)

    def stream(rows: StepRows) -> BaseNode[Step]:
        return training.prefetch(Mapper(rows, packer), world)

    def forward_backward(step: Step) -> Iterator[Stats]:
        for pack in training.microbatches(model, step.packs, world, plan.reduce_once):
            loss, stats = objective(model, pack)
            (loss / objective.count(step)).backward()
            yield {"loss": loss, **stats}

    evaluate = partial(training.evaluate, run, model, objective, stream)
    metrics = evaluate(prefix="initial_") if run.eval_data and run.is_at_start else {}

    loader = stream(StepRows(run.data, cfg.batch, run.state.cursor))
    meter, backoff = training.Meter(model, world), training.Backoff(model, packer, world, run.replan)
    checkpointer = training.Checkpointer(run, model, optimizer, meter)
    with checkpointer, training.open_log(cfg, run.folder, run.state, world) as log:
        for state, step in checkpointer.count(meter.timed(loader)):
            count = objective.count(step)
            step, sums = backoff.run(forward_backward, step)  # again in smaller packs, if memory runs out
            outcome = training.reduce_step(sums, count, optimizer, checkpointer.requests(), world)
            training.require_finite(outcome, state.step, step.locations)

            training.clip_gradients(optimizer, outcome.grad_norm, cfg.optimizer.max_grad_norm)
            lr = training.set_learning_rate(optimizer, cfg.optimizer, state)
            optimizer.step()
            optimizer.zero_grad()

            metrics |= meter.read(step, state)
            if run.eval_data and state.is_due(cfg.train.eval_every):
                metrics |= evaluate()
                checkpointer.keep_if_best(metrics["eval_loss"])
            log(step=state.step, **outcome.metrics, grad_norm=outcome.grad_norm, lr=lr, **metrics)
            metrics.clear()
            checkpointer.save_if_due(outcome)


if __name__ == "__main__":
    run_recipe(main, PretrainConfig)
