"""The arithmetic and the memory that a model spends on a step."""

from typing import NamedTuple

import numpy as np

from packtune.model.spec import ATTENTION, BLOCK, EARLY_MATRICES, MAMBA, MLP, SCAN_CHUNK, DecoderSpec
from packtune.packing.cost import Cost
from packtune.packing.step import Step


class LayerCost(NamedTuple):
    """What one token costs a layer, besides its way through the layer's matrices."""

    kept: int  # about how many numbers are kept for backward
    attends: bool = False
    scan: int = 0  # multiply-adds


def layer_cost(spec: DecoderSpec, kind: str) -> LayerCost:
    norm, attention = 2 * spec.hidden_size, 2 * (spec.heads + spec.kv_heads) * spec.head_size
    if spec.qk_norm:
        attention += (spec.heads + spec.kv_heads) * spec.head_size
    if kind == MAMBA and (mamba := spec.mamba):
        within = SCAN_CHUNK * (mamba.groups * mamba.state_size + mamba.size)
        states = mamba.size * mamba.state_size
        kept = norm + 4 * mamba.channels + 5 * mamba.size + 3 * mamba.heads * SCAN_CHUNK
        return LayerCost(kept + states // SCAN_CHUNK, scan=within + 2 * states)
    return {
        BLOCK: LayerCost(2 * norm + attention + 3 * spec.mlp_size, attends=True),
        ATTENTION: LayerCost(norm + attention, attends=True),
        MLP: LayerCost(norm + 2 * spec.mlp_size),
    }[kind]


def total_cost(spec: DecoderSpec) -> tuple[int, int, int]:
    """The fields of `LayerCost`, summed over the layers."""
    kept, attending, scan = map(sum, zip(*(layer_cost(spec, kind) for kind in spec.kinds), strict=True))
    return kept, attending, scan


def scheduling_cost(spec: DecoderSpec) -> Cost:
    """What the scheduler needs to know of the model."""
    kept, attending, scan = total_cost(spec)
    return Cost(
        quadratic=attending * spec.heads * spec.head_size / (spec.layer_parameters + scan),
        gathered=attending * 2 * spec.kv_heads * spec.head_size / kept,
        heads=spec.heads if attending and not scan else 0,
        recurrent=scan > 0,
    )


def step_flops(spec: DecoderSpec, step: Step, adapters: tuple[int, int] | None = None) -> float:
    """Forward and backward over all ranks, less what is skipped. Recomputing does not count.

    With `adapters` (their entries in all, and those that only trained rows meet), all else is frozen.
    """

    def products(entries: int, late: int) -> int:
        return step.computed_tokens * (entries - late) + step.scored_tokens * late

    firsts, ends = np.array(step.spans, dtype=np.float64).T
    windows = [w for w, kind in zip(spec.windows, spec.kinds, strict=True) if layer_cost(spec, kind).attends]
    pairs = 0.0
    for window in set(windows):
        # A sample of n tokens has n^2 / 2 pairs of query and key, less the triangle outside its window.
        inside = [np.square(n) - np.square(np.maximum(n - (window or np.inf), 0)) for n in (firsts, ends)]
        pairs += windows.count(window) * float((inside[1] - inside[0]).sum()) / 2
    last, head = spec.matrices(spec.kinds[-1]), spec.vocab_size * spec.hidden_size
    late = sum(inputs * outputs for name, (inputs, outputs) in last.items() if name not in EARLY_MATRICES)
    base = products(spec.layer_parameters + head, late + head)
    matrices = 4 * base + 6 * products(*adapters) if adapters else 6 * base
    return (
        matrices + 12 * pairs * spec.heads * spec.head_size + 6 * step.computed_tokens * total_cost(spec)[2]
    )
