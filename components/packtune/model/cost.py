"""The arithmetic that a model spends on a step."""

import numpy as np

from packtune.model.spec import DecoderSpec
from packtune.packing.cost import Cost
from packtune.packing.step import Step


def scheduling_cost(spec: DecoderSpec) -> Cost:
    """What the scheduler needs to know of the model."""
    return Cost(
        quadratic=spec.heads * spec.head_size / spec.layer_parameters,
        gathered=2 * spec.kv_heads * spec.head_size / activations_per_token(spec),
    )


def activations_per_token(spec: DecoderSpec) -> int:
    """About how many numbers one layer keeps of each token for backward."""
    return 4 * spec.hidden_size + 2 * (spec.heads + spec.kv_heads) * spec.head_size + 3 * spec.mlp_size


def step_flops(spec: DecoderSpec, step: Step, adapters: tuple[int, int] | None = None) -> float:
    """Forward and backward over all ranks, less what is skipped. Recomputing does not count.

    With `adapters` (their entries in a layer, before its attention and after), all else is frozen.
    """

    def products(before: int, after: int, head: int = 0) -> int:
        per_computed = spec.layers * (before + after) - after
        return step.computed_tokens * per_computed + step.scored_tokens * (after + head)

    firsts, ends = np.array(step.spans, dtype=np.float64).T
    pairs = 0.0
    for window in set(spec.windows):
        # A sample of n tokens has n^2 / 2 pairs of query and key, less the triangle outside its window.
        inside = [np.square(n) - np.square(np.maximum(n - (window or np.inf), 0)) for n in (firsts, ends)]
        pairs += spec.windows.count(window) * float((inside[1] - inside[0]).sum()) / 2
    before, head = spec.qkv_parameters, spec.vocab_size * spec.hidden_size
    base = products(before, spec.layer_parameters - before, head)
    matrices = 4 * base + 6 * products(*adapters) if adapters else 6 * base
    return matrices + 12 * pairs * spec.heads * spec.head_size
