"""The arithmetic that a model spends on a step, and what the scheduler needs to know of that."""

from collections import Counter

import numpy as np

from packtune.model.architecture import Architecture
from packtune.packing import Cost, Step


def active_weights(architecture: Architecture) -> float:
    """The entries of the layers' matrices that one token is multiplied by."""
    return sum(matrix.inputs * matrix.outputs * matrix.uses for matrix in architecture.matrices)


def scheduling_cost(architecture: Architecture, longest_sample: int | None = None) -> Cost:
    """The cost for samples of up to `longest_sample` tokens, or of any length."""
    layers, attention = architecture.layers, architecture.attention
    work = active_weights(architecture) + sum(layer.mixer_work for layer in layers)
    # Samples on either side of such a threshold rotate their common prefix differently.
    one_rotation = all(0 < (longest_sample or 0) <= n for n in architecture.rotary_thresholds.values())
    return Cost(
        quadratic=sum(each.heads * each.head_size for each in attention) / max(work, 1),
        gathered=sum(2 * each.kv_heads * each.head_size for each in attention)
        / sum(layer.activations or layer.eager_activations for layer in layers),
        heads=max((each.heads for each in attention), default=1),
        can_share=one_rotation,
    )


def step_flops(architecture: Architecture, step: Step, adapters: float = 0) -> float:
    """Forward and backward over all ranks, less what is skipped. Recomputing does not count.

    `adapters` is how many entries of LoRA's matrices a token is multiplied by. With any, all else is frozen.
    """
    firsts, ends = np.array(step.spans, dtype=np.float64).T
    attention = 0.0
    kinds = Counter((each.window, each.heads * each.head_size) for each in architecture.attention)
    for (window, width), count in kinds.items():
        # A sample of n tokens has n^2 / 2 pairs of query and key, less the triangle outside its window.
        inside = [np.square(n) - np.square(np.maximum(n - (window or np.inf), 0)) for n in (firsts, ends)]
        attention += count * width * float((inside[1] - inside[0]).sum())
    head = architecture.vocab_size * architecture.hidden_size
    late = sum(m.size for m in architecture.matrices if m.name.startswith(f"{architecture.last_mlp}."))
    base = step.computed_tokens * (active_weights(architecture) - late) + step.scored_tokens * (head + late)
    per_token = adapters + sum(layer.mixer_work for layer in architecture.layers)
    fixed = sum(m.inputs * m.outputs * m.uses for m in architecture.matrices if m.name in architecture.frozen)
    fixed_head = head if architecture.head in architecture.frozen else 0
    frozen = fixed * step.computed_tokens + fixed_head * step.scored_tokens
    # A frozen weight needs no gradient of its own, which is one matmul of the three.
    skipped = base if adapters else min(frozen, base)
    return 6 * (base + attention + step.computed_tokens * per_token) - 2 * skipped
