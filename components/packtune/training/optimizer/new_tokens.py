"""Let the rows of untrained tokens catch up with the rest of a pretrained model."""

from collections.abc import Sequence
from itertools import count

import torch
from torch import Tensor
from torch.optim import Optimizer

from packtune.model import PackedModel
from packtune.model.weights import open_weights
from packtune.model.weights.masters import local_shard, read_rows, write_rows
from packtune.training.optimizer.update import step_on_masters
from packtune.training.run.folder import Run

# At the full learning rate, step n moves such a row by up to PACE / sqrt(n) of a typical row's length.
PACE = 0.2


def boost_new_tokens(optimizer: Optimizer, model: PackedModel, run: Run) -> None:
    """Raise the learning rate of the embedding's and the head's rows for tokens that are new to the model.

    An untrained stop token can be 20 nats from being said, which a fine-tuning rate would not close in time.
    """
    if not (tokens := [token for token in run.new_tokens if token not in run.adapter_tokens]):
        return
    names = " ".join(run.tokenizer.decode([token]) for token in tokens)
    run.world.say(f"Taking longer steps on tokens new to the model: {names}")

    def root_mean_squares() -> dict[str, float]:
        base = open_weights(run.architecture, run.cfg.model.path)
        tables = run.architecture.embedding, run.architecture.head
        return {name: base[name]()[:4096].float().square().mean().sqrt().item() for name in tables}

    rates = {weight: group["lr"] for group in optimizer.param_groups for weight in group["params"]}
    step_on_masters(optimizer)  # Its hooks must run before those of `_boost`.
    for name, rms in run.remember("embedding_rms", root_mean_squares).items():
        weight = model.weights().get(name.replace("weight", "row_changes") if run.lora else name)
        if weight is not None and weight.requires_grad and rates.get(weight):  # Only the last stage has it.
            rows = list(map(run.new_tokens.index, tokens)) if run.lora else tokens
            _boost(optimizer, weight, rows, PACE * rms / rates[weight], run.state.step)


def _boost(optimizer: Optimizer, weight: Tensor, rows: Sequence[int], factor: float, steps_done: int) -> None:
    first, local = local_shard(weight)
    mine = local.new_tensor([row - first for row in rows if 0 <= row - first < len(local)], dtype=torch.long)
    before: list[Tensor] = []
    steps = count(steps_done + 1)

    @torch.no_grad()
    def lengthen(*_: object) -> None:
        times = max(factor / next(steps) ** 0.5, 1)
        write_rows(weight, mine, before.pop().lerp(read_rows(weight, mine), times))

    optimizer.register_step_pre_hook(lambda *_: before.append(read_rows(weight, mine)))
    optimizer.register_step_post_hook(lengthen)
