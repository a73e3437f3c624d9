"""Compute a run's first step packed and padded, and compare the loss, the gradients and the speed."""

import sys
import time
from dataclasses import replace
from operator import le
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from packtune.commands.entry import friendly_errors
from packtune.commands.tools import Recipe, take_recipe, tool_parser, with_recipe
from packtune.kernels.check import SWITCHES
from packtune.launch import tune_process
from packtune.model import PackedModel
from packtune.objectives import Objective, cross_entropy
from packtune.packing import Step, StepRows, pack_step
from packtune.training.build import assemble_model
from packtune.training.plan.choose import Plan, make_plan
from packtune.training.ranks.gradients import squared_norm, sum_gradients_in_fp32
from packtune.training.ranks.world import World, local_device
from packtune.training.run.folder import Run
from packtune.training.setup import read_model, set_up
from packtune.training.state import RunState


class Result(NamedTuple):
    loss: float
    gradients: list[Tensor]
    seconds: float


class Gaps(NamedTuple):
    """Differences from a reference, as shares of its loss and of its gradient's norm."""

    loss: float
    gradients: float


LIMITS = {torch.float32: Gaps(1e-4, 1e-3), torch.bfloat16: Gaps(1e-2, 1e-1)}


def time_step(model: PackedModel, objective: Objective, step: Step, label: str) -> Result:
    packs = [pack.to(model.head.weight.device) for pack in step.packs]
    for weight in model.parameters():
        if weight.requires_grad:
            sum_gradients_in_fp32(weight)
    objective(model, packs[-1])[0].backward()  # Warm up, so that compiling is not timed.
    model.zero_grad()
    started, losses = time.perf_counter(), []
    for pack in packs:
        losses.append(objective(model, pack)[0] / objective.count(step))
        losses[-1].backward()
    loss = torch.stack(losses).sum().item()
    seconds = time.perf_counter() - started
    gradients = [weight.grad.cpu() for weight in model.parameters() if weight.grad is not None]
    print(
        f"{label}: loss {loss:.6f}, gradient norm {squared_norm(gradients).sqrt():.6f}, "
        f"{step.computed_tokens:,} tokens computed, {step.valid_tokens / seconds:,.0f} valid tokens/s",
        flush=True,
    )
    return Result(loss, gradients, seconds)


def measure_gaps(result: Result, reference: Result) -> Gaps:
    pairs = zip(result.gradients, reference.gradients, strict=True)
    apart = torch.stack([squared_norm([one - other]) for one, other in pairs]).sum()
    gradients = float((apart / squared_norm(reference.gradients)).sqrt())
    return Gaps(abs(result.loss - reference.loss) / max(abs(reference.loss), 1.0), gradients)


def passes(recipe: Recipe) -> bool:
    cfg, world = recipe.cfg, World(local_device())
    # The noise of float8 and of stochastic rounding would hide a fault.
    train = replace(cfg.train, float8=False, bf16_weights=False)
    cfg = replace(cfg, batch=replace(cfg.batch, packing=True), train=train)
    setup = set_up(cfg, recipe.stages, read_model(cfg, world.device), world)
    plan = make_plan(setup, setup.count_steps())
    print("Checking", "LoRA's gradients." if setup.lora else "all weights' gradients, as no lora key is set.")
    batch = next(StepRows(setup.data, cfg.batch))
    tokens = setup.untrained_tokens() if setup.lora else []

    def compute(plan: Plan, packing: bool) -> Result:
        SWITCHES.fused = packing and train.fused  # So the reference checks a GPU's fused kernels too.
        model = assemble_model(setup, plan, tokens).eval()  # without dropout
        plan = replace(plan, batch=replace(plan.batch, packing=packing))
        objective = recipe.objective or Objective(cross_entropy)
        if not isinstance(objective, Objective):  # It is made for a run, here one of a single step.
            run = Run(**vars(setup), folder=Path(), state=RunState(steps=1), plan=plan)
            objective = objective(replace(run, eval_data=None), model)
        step = pack_step(batch, plan.batch, plan.cost, whole=objective.whole_rows)
        label = f"{'Packed' if packing else 'Padded'}, {'fp32' if plan.dtype == torch.float32 else 'bf16'}"
        return time_step(model, objective, step, label)

    plain = replace(plan, compile=False, int8=False)  # So the reference checks those too.
    padded, packed = compute(plain, packing=False), compute(plan, packing=True)
    gaps, limits = measure_gaps(packed, padded), LIMITS[plan.dtype]
    if plan.dtype != torch.float32 and not all(map(le, gaps, limits)):
        # How much bf16 rounds depends on the model and the data, so measure it before blaming packing.
        smaller = replace(plan.batch, pack_tokens=(plan.batch.pack_tokens or 0) // 2 + 1)
        precise = replace(plain, dtype=torch.float32, batch=smaller)
        rounding = measure_gaps(padded, compute(precise, packing=False))
        limits = Gaps(max(limits.loss, 2 * rounding.loss), max(limits.gradients, 2 * rounding.gradients))
    print(f"Difference in loss:      {gaps.loss:.1e} (limit {limits.loss:.1e})")
    print(f"Difference in gradients: {gaps.gradients:.1e} (limit {limits.gradients:.1e})")
    print(f"Speed-up:                {padded.seconds / packed.seconds:.2f}x")
    return all(map(le, gaps, limits))


def verify(recipe: Recipe) -> None:
    tune_process()
    if not passes(recipe):
        sys.exit(
            "FAILED: the packed step differs from the padded one. Try train.precision=fp32 to rule out "
            "rounding, and train.compile=false. Until it passes, train with batch.packing=false."
        )
    print("PASSED: the packed step gives the padded one's update.")


if __name__ == "__main__":
    with friendly_errors():
        args = tool_parser("verify", __doc__).parse_intermixed_args()
        with_recipe(take_recipe(args), args.config, args.words, verify)
