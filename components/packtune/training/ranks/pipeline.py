"""Pipeline stages: each rank holds some of the layers, and only hidden states pass between them.

torch's interleaved schedule decides the order. A rank has two chunks of layers, and to run one it calls
transformers' whole model: the layers before the chunk are skipped, and the call is cut short after it.
All that is not in a layer lies on the last stage, so tied weights are one tensor on one rank. That stage
embeds a step's packs for the first, and runs the recipe's own code on each pack's last chunk.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import pad

from packtune.errors import EXPECTED, UserError
from packtune.kernels.quiet import quietly
from packtune.model import Architecture, PackedModel
from packtune.model.architecture import build_network
from packtune.model.probe.rules import TOKENS
from packtune.model.probe.trace import Trace
from packtune.packing import Pack
from packtune.training.ranks.world import World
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
        self.prefixes = tuple(f"{layer.name}." for layer in architecture.layers)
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


def map_packs[T](function: Callable[[Pack], T], packs: Sequence[Pack], world: World) -> list[T]:
    """`function` of each pack. With stages only the last one calls it, and the others get no results.

    If gradients are on, `function` must call `backward`, and the step's gradients are whole afterwards.
    """
    if world.stages == 1:
        return [function(pack.to(world.device)) for pack in packs]
    # On any error torch would print its whole schedule, on every rank.
    logging.getLogger("torch.distributed.pipelining.schedules").disabled = True
    try:
        return _Step(function, [pack.to(world.device) for pack in packs], world).run()
    except RuntimeError as error:  # torch wraps whatever a stage raises.
        if isinstance(error.__cause__, (*EXPECTED, torch.OutOfMemoryError)):
            raise error.__cause__ from None
        raise


def sums_of_packs(
    function: Callable[[Pack], dict[str, Tensor]], packs: Sequence[Pack], world: World
) -> list[dict[str, Tensor]]:
    """`map_packs`, where the other stages get zeros, so that all ranks can add up the same sums."""
    sums = map_packs(function, packs, world)
    names = world.gather(list(sums[0]) if sums else [])[-1] if world.stages > 1 else []
    return sums or [dict.fromkeys(names, torch.zeros((), device=world.device))]


class _Step:
    """One step's packs on their way through this rank's chunks.

    A message is [tokens, size]: the student's hidden state beside any teacher's, and in a last column the
    experts' load-balancing loss so far. Its tokens are padded to those of the step's longest pack.
    """

    def __init__(self, function: Callable[[Pack], Any], packs: list[Pack], world: World) -> None:
        self.function, self.packs, self.world, self.cut = function, packs, world, world.cuts[0]
        self.graded, self.results = torch.is_grad_enabled(), list[Any]()
        self.balance = self.cut.model.balance if self.graded else None
        self.widths = [cut.model.architecture.hidden_size for cut in world.cuts]
        self.shape = max(len(pack.input_ids) for pack in packs), sum(self.widths) + 8 * bool(self.balance)
        self.embedded: list[Tensor] = []  # each pack's first message, on the first and the last stage

    def run(self) -> list[Any]:
        model, is_sharded = self.cut.model, self.graded and self.world.lanes > 1
        if is_sharded:
            _set_sync(model, done=False)
        if self.balance:
            self.balance.watch_routers()
        self._embed()
        self._run_schedule()
        if self.graded:
            self._embed_backward()
        if is_sharded:  # FSDP finishes in a backward, so it gets an empty one.
            _set_sync(model, done=True)
            model.call(torch.ones((), device=self.world.device, requires_grad=True).clone).backward()
        return self.results

    def _embed(self) -> None:
        for pack in self.packs:
            if self.world.is_last_stage:
                self.embedded.append(self._message([cut.run(pack, 0, 0) for cut in self.world.cuts]))
                dist.send(self.embedded[-1].detach(), group=self.world.stage_group, group_dst=0)
            elif self.world.stage == 0:
                self.embedded.append(self._receive(self.world.stages - 1).requires_grad_(self.graded))

    def _embed_backward(self) -> None:
        world = self.world
        is_trained = world.gather(any(x.requires_grad for x in self.embedded))[-1]
        for x in self.embedded if is_trained else ():
            if world.is_last_stage:  # One backward for all packs would sum their gradients in bf16.
                x.backward(self._receive(0))
            else:
                assert x.grad is not None
                dist.send(x.grad, group=world.stage_group, group_dst=world.stages - 1)

    def _receive(self, stage: int) -> Tensor:
        message = torch.empty(self.shape, dtype=self.cut.model.dtype, device=self.world.device)
        dist.recv(message, group=self.world.stage_group, group_src=stage)
        return message

    def _run_schedule(self) -> None:
        """A schedule has one shape and one number of microbatches, so each step makes its own."""
        from torch.distributed.pipelining import PipelineStage, ScheduleInterleaved1F1B

        world, count, chunks = self.world, len(self.packs), len(self.cut.edges) - 1
        meta = partial(torch.empty, device="meta", requires_grad=self.graded)
        message = meta(self.shape, dtype=self.cut.model.dtype)
        ends = [meta(1).detach(), *[message] * (chunks - 1), meta(1)]  # into each chunk, and the loss
        stage: Any = quietly()(partial(PipelineStage, group=world.stage_group))
        stages = [stage(_Chunk(self, n), n, chunks, world.device, *ends[n : n + 2]) for n in self.cut.chunks]
        schedule = ScheduleInterleaved1F1B(stages, count, lambda x, _: x.sum(), scale_grads=False)
        run, unused = schedule.step if self.graded else schedule.eval, torch.zeros(count)
        run(*[unused] * (world.stage == 0), target=unused, number=torch.arange(count), return_outputs=False)

    def _reduce_next(self, chunk: int, *_: object) -> None:
        """The chunk's next backward is its last, so its gradients can be reduced while other chunks work."""
        layers = self.cut.model.decoder_layers
        for number in self.cut.layers_of(chunk) if self.world.lanes > 1 else ():
            layers[number].set_requires_gradient_sync(True)

    def _message(self, states: list[Tensor], carried: Tensor | None = None) -> Tensor:
        joined = torch.cat(states, dim=1)
        joined = pad(joined, (0, self.shape[1] - joined.shape[1], 0, self.shape[0] - len(joined)))
        if carried is not None:
            joined[0, -1] = carried
        return joined

    def forward(self, chunk: int, received: Tensor, number: int) -> Tensor:
        pack, is_last_backward = self.packs[number], self.graded and number == len(self.packs) - 1
        message = self.embedded[number] if chunk == 0 else received
        if is_last_chunk := chunk == len(self.cut.edges) - 2:
            message = message.detach().requires_grad_(self.graded)
        states = message[None, : len(pack.input_ids), : sum(self.widths)].split_with_sizes(self.widths, dim=2)
        inputs = [states[0].contiguous(), *(x.detach().contiguous() for x in states[1:])]
        given = zip(self.world.cuts, inputs, strict=True)
        if self.balance:
            prefixes = tuple(self.cut.prefixes[layer] for layer in self.cut.layers_of(chunk))
            self.balance.chunk = prefixes, message[0, -1].float()
        if not is_last_chunk:
            outputs = [cut.run(pack, cut.edges[chunk], cut.edges[chunk + 1], x) for cut, x in given]
            output = self._message(outputs, self.balance and self.balance.loss(pack))
            if is_last_backward:
                output.register_hook(partial(self._reduce_next, chunk))
            return output
        if is_last_backward:
            self._reduce_next(chunk)
        with ExitStack() as stack:
            for cut, x in given:
                stack.enter_context(cut.running(cut.edges[chunk], None, x))
            self.results.append(self.function(pack))
        # The recipe has done this chunk's backward. The schedule gets a loss with the same gradient.
        gradient = torch.zeros_like(message) if message.grad is None else message.grad
        return (received * gradient).sum(dtype=torch.float32)[None]


def _set_sync(model: Any, done: bool) -> None:
    """Until a step is `done`, FSDP keeps the weights gathered and the gradients whole."""
    model.set_requires_gradient_sync(done)
    model.set_is_last_backward(done)
    model.set_reshard_after_backward(done)
    model.set_reshard_after_forward(False)


class _Chunk(nn.Module):
    def __init__(self, step: _Step, chunk: int) -> None:
        super().__init__()
        self.run = partial(step.forward, chunk)

    def forward(self, received: Tensor, number: Tensor) -> Tensor:
        return self.run(received, int(number))
