"""Compute a run's first step packed and padded, and compare the loss, the gradients and the speed."""

import argparse
import sys
import time
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from packtune.config import Config
from packtune.config_file import load_config
from packtune.data.load import load_data
from packtune.data.stages import standard_stages
from packtune.data.tokenizer import load_tokenizer
from packtune.launch import friendly_errors, keep_freed_memory
from packtune.model.cost import scheduling_cost
from packtune.model.decoder import Decoder, compile_layers
from packtune.model.spec import read_spec
from packtune.model.weights import empty_decoder, init_weights, load_weights
from packtune.packing.step import Step, pack_step
from packtune.packing.steps import StepRows, count_steps
from packtune.training.gradients import backward, squared_norm
from packtune.training.runtime import require_known_tokens, start_runtime
from packtune.training.state import RunState
from packtune.training.world import World, local_device

# The most that rounding explains, as a share of the padded loss and of the padded gradient's norm.
LIMITS = {torch.float32: (1e-4, 1e-3), torch.bfloat16: (1e-2, 1e-1)}


class Result(NamedTuple):
    loss: float
    gradients: list[Tensor]
    seconds: float


def compute(model: Decoder, step: Step, device: torch.device) -> Result:
    backward(model(step.packs[0].to(device))).item()  # Warm up, so that compiling is not timed.
    model.zero_grad()
    started = time.perf_counter()
    losses = [backward(model(pack.to(device)) / step.loss_tokens) for pack in step.packs]
    loss = torch.stack(losses).sum().item()
    seconds = time.perf_counter() - started
    gradients = [weight.grad.cpu() for weight in model.parameters() if weight.grad is not None]
    model.zero_grad()
    return Result(loss, gradients, seconds)


def describe(name: str, step: Step, result: Result) -> str:
    return (
        f"{name}: loss {result.loss:.6f}, gradient norm {squared_norm(result.gradients).sqrt():.6f}, "
        f"{step.computed_tokens:,} tokens computed, {step.valid_tokens / result.seconds:,.0f} valid tokens/s"
    )


def compare(packed: Result, padded: Result, dtype: torch.dtype) -> bool:
    pairs = zip(packed.gradients, padded.gradients, strict=True)
    apart = torch.stack([squared_norm([one - other]) for one, other in pairs]).sum()
    loss_gap = abs(packed.loss - padded.loss) / max(padded.loss, 1.0)
    gradient_gap = float((apart / squared_norm(padded.gradients)).sqrt())
    loss_limit, gradient_limit = LIMITS[dtype]
    print(f"Difference in loss:      {loss_gap:.1e} (limit {loss_limit:.0e})")
    print(f"Difference in gradients: {gradient_gap:.1e} (limit {gradient_limit:.0e})")
    print(f"Speed-up:                {padded.seconds / packed.seconds:.2f}x")
    return loss_gap <= loss_limit and gradient_gap <= gradient_limit


def verify(cfg: Config) -> bool:
    world = World(local_device())
    spec = read_spec(cfg.model.path)
    cfg.data.max_length = cfg.data.max_length or spec.context_length
    data, _ = load_data(cfg.data, standard_stages(cfg.data, load_tokenizer(cfg.tokenizer)), cfg.train.seed)
    require_known_tokens(spec, [data])
    cfg.batch.packing = True
    steps = cfg.train.steps or count_steps(data, cfg.batch, cfg.train.epochs)
    runtime = start_runtime(cfg, spec, data, RunState(steps=steps), world)
    cfg.batch.pack_tokens = runtime.pack_tokens

    model = empty_decoder(spec, runtime.dtype).to_empty(device=world.device)
    model.checkpoint_layers = spec.layers if cfg.train.activation_checkpointing else 0
    if cfg.model.init == "random":
        init_weights(model, cfg.train.seed)
    else:
        load_weights(model, cfg.model.path)

    batch = next(StepRows(data, cfg.batch))
    step = pack_step(batch, replace(cfg.batch, packing=False))
    print(f"The first step has {step.rows:,} rows and {step.valid_tokens:,} tokens.", flush=True)
    padded = compute(model, step, world.device)
    print(describe("Padded", step, padded), flush=True)
    if runtime.compile:  # Only now, so that the reference checks the compiler too.
        compile_layers(model)
    step = pack_step(batch, cfg.batch, scheduling_cost(spec))
    packed = compute(model, step, world.device)
    print(describe("Packed", step, packed))
    return compare(packed, padded, runtime.dtype)


def main() -> None:
    parser = argparse.ArgumentParser(prog="packtune verify", description=__doc__, allow_abbrev=False)
    parser.add_argument("--config", help="a YAML file, or the name of one that ships")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="as in batch.size=8")
    args = parser.parse_intermixed_args()
    cfg = load_config(Config, args.config, args.overrides)
    keep_freed_memory()
    if not verify(cfg):
        sys.exit(
            "FAILED: the packed step differs from the padded one. Try train.precision=fp32 to rule out "
            "rounding, and train.compile=false. Until it passes, train with batch.packing=false."
        )
    print("PASSED: the packed step gives the padded one's update.")


if __name__ == "__main__":
    with friendly_errors():
        main()
