"""Pretrain on documents, from random or pretrained weights. Copy this file and make it yours."""

from functools import partial
from itertools import islice

from torchdata.nodes import BaseNode, Mapper, PinMemory, Prefetcher

from packtune.config import PretrainConfig
from packtune.data.dataset import Dataset
from packtune.data.filters import filter_empty_labels, limit_length, split_ready_ids
from packtune.data.load import load_data
from packtune.data.rows import Stage
from packtune.data.tokenize import tokenize
from packtune.data.tokenizer import load_tokenizer
from packtune.launch import run_recipe
from packtune.model.cost import scheduling_cost
from packtune.model.decoder import compile_layers
from packtune.model.spec import DecoderSpec, read_spec
from packtune.model.vocabulary import fit_vocabulary
from packtune.model.weights import empty_decoder, init_weights, load_weights
from packtune.packing.step import Step, pack_step
from packtune.packing.steps import Cursor, StepRows, count_steps
from packtune.training.checkpoint import load_checkpoint
from packtune.training.evaluation import evaluate
from packtune.training.gradients import backward, reduce_step, require_finite
from packtune.training.identity import default_output_dir, identify
from packtune.training.loggers import check_loggers
from packtune.training.meter import Meter
from packtune.training.metrics import open_log
from packtune.training.optimizer import build_optimizer, clip_gradients, set_learning_rate
from packtune.training.precision import check_device, lower_precision
from packtune.training.run import Run, finish_run, open_run
from packtune.training.runtime import require_known_tokens, seed_step, start_runtime
from packtune.training.saver import Saver
from packtune.training.sharding import microbatches, shard
from packtune.training.world import World, join_world


def main(cfg: PretrainConfig) -> None:
    check_loggers(cfg.log)
    with join_world(cfg.parallel.replicas) as world:
        spec = read_spec(cfg.model.path)
        tokenizer = load_tokenizer(cfg.tokenizer, cfg.model.path)
        spec = fit_vocabulary(spec, tokenizer)
        check_device(cfg.train, spec, world.device)
        cfg.data.max_length = cfg.max_length_for(spec.context_length)
        cfg.output_dir = cfg.output_dir or default_output_dir(cfg, __file__)

        stages: list[Stage] = [
            partial(tokenize, tokenizer=tokenizer, train_on=cfg.data.train_on),
            partial(split_ready_ids, max_length=cfg.data.max_length),
            partial(limit_length, max_length=cfg.data.max_length, truncate=cfg.data.truncate),
            filter_empty_labels,
        ]
        data, eval_data = load_data(cfg.data, stages, cfg.train.seed, not world.is_main, spec.vocab_size)
        require_known_tokens(spec, [data, eval_data])

        steps = cfg.train.steps or count_steps(data, cfg.batch, cfg.train.epochs)
        identity = identify(cfg, __file__, spec, tokenizer, data, eval_data)
        with open_run(cfg, identity, steps, tokenizer, world) as run:
            if run.state.step < steps:
                train(cfg, spec, data, eval_data, run, world)
            finish_run(run, world)


def train(
    cfg: PretrainConfig,
    spec: DecoderSpec,
    data: Dataset,
    eval_data: Dataset | None,
    run: Run,
    world: World,
) -> None:
    state = run.state
    runtime = start_runtime(cfg, spec, data, state, world)
    cfg.batch.pack_tokens = runtime.pack_tokens

    model = empty_decoder(spec, runtime.dtype)
    model.checkpoint_layers = spec.layers if cfg.train.activation_checkpointing else 0
    lower_precision(model, cfg.train, [], world)
    if runtime.compile:
        compile_layers(model)
    shard(model, world)
    model.to_empty(device=world.device)
    weights = dict(model.named_parameters())
    optimizer = build_optimizer(model, cfg.optimizer, cfg.train.compile)
    if run.checkpoint:
        load_checkpoint(run.checkpoint, weights, optimizer)
    elif cfg.model.init == "random":
        init_weights(model, cfg.train.seed)
    else:
        load_weights(model, cfg.model.path)
    world.barrier()

    pack_for_this_rank = partial(
        pack_step, cfg=cfg.batch, cost=scheduling_cost(spec), rank=world.rank, ranks=world.size
    )

    def stream(rows: Dataset, start: Cursor, epochs: int | None = None) -> BaseNode[Step]:
        batches = StepRows(rows, cfg.batch, start, epochs)
        steps = Prefetcher(Mapper(batches, pack_for_this_rank), prefetch_factor=2)
        return PinMemory(steps, "cuda") if world.device.type == "cuda" else steps

    metrics: dict[str, float | None] = {}
    if eval_data and state.step == 0:
        metrics["initial_eval_loss"] = evaluate(model, stream(eval_data, Cursor(), epochs=1), world)

    loader = islice(stream(data, state.cursor), state.steps - state.step)
    meter = Meter(spec, world, runtime.dtype)
    saver = Saver(run, cfg.checkpoint, weights, optimizer, meter, world)
    with saver, open_log(cfg, run, world) as log:
        for step in meter.timed(loader):
            state = state.after(step)
            seed_step(cfg.train.seed, state.step, world)
            packs = microbatches(model, step.packs, world, runtime.reduce_once)
            losses = [backward(model(pack) / step.loss_tokens) for pack in packs]
            outcome = reduce_step(losses, optimizer, saver.requests(), world)
            require_finite(outcome, state.step, step.locations)

            clip_gradients(optimizer, outcome.grad_norm, cfg.optimizer.max_grad_norm)
            lr = set_learning_rate(optimizer, cfg.optimizer, state.step, state.steps)
            optimizer.step()
            optimizer.zero_grad()

            metrics |= meter.read(step, state)
            if eval_data and state.is_due(cfg.train.eval_every):
                metrics["eval_loss"] = evaluate(model, stream(eval_data, Cursor(), epochs=1), world)
            log(step=state.step, loss=outcome.loss, grad_norm=outcome.grad_norm, lr=lr, **metrics)
            metrics.clear()
            if state.is_due(cfg.checkpoint.every) or outcome.save:
                saver.save(state)
            if outcome.stop:
                saver.exit(state)


if __name__ == "__main__":
    run_recipe(main, PretrainConfig)
