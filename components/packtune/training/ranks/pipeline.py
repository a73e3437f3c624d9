"""Send a step's packs through the pipeline's stages. Only hidden states pass between them.

torch's interleaved schedule decides the order. The last stage embeds the packs for the first, and runs the
recipe's own code on each pack's last chunk.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import pad

from packtune.errors import EXPECTED
from packtune.kernels.quiet import quietly
from packtune.packing import Pack
from packtune.training.ranks.world import World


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
        model, is_sharded = self.cut.model, self.graded and self.world.dp_size > 1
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
                dist.send(self.embedded[-1].detach(), group=self.world.pp_group, group_dst=0)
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
                dist.send(x.grad, group=world.pp_group, group_dst=world.stages - 1)

    def _receive(self, stage: int) -> Tensor:
        message = torch.empty(self.shape, dtype=self.cut.model.dtype, device=self.world.device)
        dist.recv(message, group=self.world.pp_group, group_src=stage)
        return message

    def _run_schedule(self) -> None:
        """A schedule has one shape and one number of microbatches, so each step makes its own."""
        from torch.distributed.pipelining import PipelineStage, ScheduleInterleaved1F1B

        world, count, chunks = self.world, len(self.packs), len(self.cut.edges) - 1
        meta = partial(torch.empty, device="meta", requires_grad=self.graded)
        message = meta(self.shape, dtype=self.cut.model.dtype)
        ends = [meta(1).detach(), *[message] * (chunks - 1), meta(1)]  # into each chunk, and the loss
        stage: Any = quietly()(partial(PipelineStage, group=world.pp_group))
        stages = [stage(_Chunk(self, n), n, chunks, world.device, *ends[n : n + 2]) for n in self.cut.chunks]
        schedule = ScheduleInterleaved1F1B(stages, count, lambda x, _: x.sum(), scale_grads=False)
        run, unused = schedule.step if self.graded else schedule.eval, torch.zeros(count)
        run(*[unused] * (world.stage == 0), target=unused, number=torch.arange(count), return_outputs=False)

    def _reduce_next(self, chunk: int, *_: object) -> None:
        """The chunk's next backward is its last, so its gradients can be reduced while other chunks work."""
        layers = self.cut.model.decoder_layers
        for number in self.cut.layers_of(chunk) if self.world.dp_size > 1 else ():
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
