"""Cut a model into pipeline stages, so that each rank holds only some of the layers.

A rank has two chunks of layers, and to run one it calls transformers' whole model: the layers before the
chunk are skipped, and the call is cut short after it. All that is not in a layer lies on the last stage, so
tied weights are one tensor on one rank.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from packtune.errors import UserError
from packtune.kernels.quiet import quietly
from packtune.model import Architecture, PackedModel
from packtune.model.architecture import build_network
from packtune.model.probe.rules import TOKENS
from packtune.model.probe.trace import Trace
from packtune.packing import Pack
from packtune.training.setup import Setup


def chunk_edges(architecture: Architecture, chunks: int, length: float, trained_share: float) -> list[int]:
    """The first layer of each chunk, and the end. Chunks cost about the same, the last with the head."""
    costs = [
        sum(m.inputs * m.outputs * m.uses for m in layer.matrices)
        + sum(each.heads * each.head_size * min(length, each.window or length) for each in layer.attention)
        + layer.mixer_work
        for layer in architecture.layers
    ]
    costs[-1] += trained_share * architecture.vocab_size * architecture.hidden_size
    before, edges = np.cumsum([0, *costs]), [len(costs)]
    for left in range(chunks - 1, 0, -1):  # From the end, since the head may be more than its share.
        nearest = np.abs(before - before[edges[0]] * left / (left + 1)).argmin()
        edges.insert(0, int(np.clip(nearest, left, edges[0] - 1)))
    return [0, *edges]


@quietly()
def _check_cuts(architecture: Architecture, edges: list[int]) -> list[Any]:
    """Refuse a model in which more than the hidden state passes an edge. Gives what each layer returns.

    In a trace, every embedding of the first token is NaN. Taken out at an edge, it must not reach the head.
    """
    network = Trace(build_network(architecture.settings, torch.bfloat16)).network
    layers, ids = [network.get_submodule(layer.name) for layer in architecture.layers], torch.arange(TOKENS)
    inputs, outputs, ends = list[Any](), list[Any](), list[Tensor]()
    poison = torch.where(ids > 0, 1, torch.nan)[:, None]
    for table in (module for module in network.modules() if isinstance(module, nn.Embedding)):
        table.register_forward_hook(lambda _, __, rows: rows * poison.to(rows))
    network.get_output_embeddings().register_forward_pre_hook(lambda _, x: ends.append(x[0]))
    for layer in layers:
        layer.register_forward_pre_hook(lambda _, x: inputs.append(x and x[0].shape))
        layer.register_forward_hook(lambda _, __, output: outputs.append(output))
    for edge in edges[:-1]:
        del inputs[:], outputs[:]
        with layers[edge].register_forward_pre_hook(lambda _, x: x and (x[0].nan_to_num(), *x[1:])):
            network(input_ids=ids[None] + 3, position_ids=ids[None], use_cache=False)
        if ends.pop().isnan().any() or inputs != [(1, TOKENS, architecture.hidden_size)] * len(layers):
            raise UserError(
                f"{architecture.path} cannot be cut into stages: more than a hidden state passes into layer "
                f"{edge} or beyond, such as shared keys or layers' own embeddings. Unset parallel.stages."
            )
    return outputs


class _Edge(Exception):
    """Carries the hidden state out of the model, at the first layer that is not to run."""


class _Gated:
    """Mixed into a layer's class, so that a skipped layer does not reach FSDP's hooks."""

    def __call__(self: Any, *args: Any, **options: Any) -> Any:
        return self.gate(super().__call__, *args, **options)  # type: ignore[misc]


@cache
def _gated(layer_class: type) -> type:
    return type(layer_class.__name__, (_Gated, layer_class), {})


class Cut:
    """One rank's share of a model. Make it before the model is sharded or given memory."""

    def __init__(self, model: PackedModel, setup: Setup) -> None:
        self.model, self.world, architecture, world = model, setup.world, model.architecture, setup.world
        self.edges = chunk_edges(architecture, _count_chunks(setup), *_usual_sample(setup))
        self.chunks = range(world.stage, len(self.edges) - 1, world.stages)
        self.own = {number for chunk in self.chunks for number in self.layers_of(chunk)}
        self.span: tuple[int, int | None, Tensor | None] | None = None  # the arguments of `running`
        outputs = _check_cuts(architecture, self.edges)
        for number, (layer, output) in enumerate(zip(model.decoder_layers, outputs, strict=True)):
            rest = [None] * (len(output) - 1) if isinstance(output, tuple) else None
            layer.__class__, layer.gate = _gated(layer.__class__), partial(self._gate, number, rest)
        self.prefixes = architecture.layer_prefixes
        self._drop({name for name in {*model.state_dict(), *architecture.shapes} if not self._holds(name)})
        if not world.cuts and not any(weight.requires_grad for weight in model.parameters()):
            raise UserError(f"Stage {world.stage} has nothing to train. Freeze less, or use fewer stages.")
        world.cuts.append(self)

    def layers_of(self, chunk: int) -> range:
        return range(self.edges[chunk], self.edges[chunk + 1])

    def _holds(self, name: str) -> bool:
        if name.startswith(self.prefixes):
            return any(name.startswith(self.prefixes[number]) for number in self.own)
        return self.world.is_last_stage

    def _drop(self, names: set[str]) -> None:
        """Other stages' weights become views of one short vector, and are no longer parameters."""
        self.model.absent, noise = names, torch.arange(2**12, device=self.world.device).square().sin() / 20
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if name in names:
                path, _, key = name.rpartition(".")
                values = noise.repeat(1 + sum(tensor.shape) // len(noise)).to(tensor.dtype)
                delattr(module := self.model.get_submodule(path), key)
                setattr(module, key, values.as_strided(tensor.shape, [1] * tensor.ndim))

    def _gate(self, number: int, rest: Any, call: Any, x: Tensor, *args: Any, **options: Any) -> Any:
        if self.span is None:
            raise UserError("With parallel.stages, the model runs only inside Backoff.run and evaluate.")
        first, end, given = self.span
        if number == end:
            raise _Edge(x)
        if number < first or number not in self.own:
            return x if rest is None else (x, *rest)
        return call(given if number == first and given is not None else x, *args, **options)

    @contextmanager
    def running(self, first: int, end: int | None, given: Tensor | None) -> Iterator[None]:
        """Meanwhile the model runs its own layers from `first`, whose input is `given`, up to `end`."""
        self.span = first, end, given
        try:
            yield
        finally:
            self.span = None

    def run(self, pack: Pack, first: int, end: int, given: Tensor | None = None) -> Tensor:
        """The input of layer `end` [tokens, size], where that of layer `first` is `given`."""

        def until_the_edge() -> Any:
            try:
                self.model.head_operands(pack)
            except _Edge as edge:
                return edge.args[0][0].to(self.model.dtype, copy=True)  # FSDP warns of a view.

        is_student = self is self.world.cuts[0]
        with self.running(first, end, given), torch.set_grad_enabled(is_student and torch.is_grad_enabled()):
            return self.model.call(until_the_edge)


def _count_chunks(setup: Setup) -> int:
    """Two for each rank, if the student and any teacher have the layers for that."""
    if cuts := setup.world.cuts:
        return len(cuts[0].edges) - 1
    models = [setup.architecture, setup.teacher.architecture] if setup.teacher else [setup.architecture]
    layers, stages = min(len(model.layers) for model in models), setup.world.stages
    if layers < stages:
        raise UserError(f"parallel.stages is {stages}, and a model has only {layers} layers. Lower it.")
    return stages * min(2, layers // stages)


def _usual_sample(setup: Setup) -> tuple[float, float]:
    """The mean length of a token's sample, and the share of tokens that is trained."""
    rows = (setup.data[row] for row in range(0, len(setup.data), 1 + len(setup.data) // 200))
    lengths, trained = np.array([(len(x), np.count_nonzero(t)) for row in rows for x, t in row.samples]).T
    return lengths @ lengths / lengths.sum(), trained.sum() / lengths.sum()
