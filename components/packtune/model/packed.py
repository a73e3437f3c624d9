"""transformers' model, made for packs: varlen attention, packed mixers, and a loss with no full logits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, pad
from torch.utils.checkpoint import checkpoint

from packtune.kernels import cross_entropy
from packtune.kernels.device import compile_for_any_length, compile_layer
from packtune.kernels.divergence import Divergence, Logits, slice_sums, summed_divergence
from packtune.kernels.quiet import quietly
from packtune.model.architecture import Architecture, build_network, first_names, set_weight
from packtune.model.attention import CURRENT_PACK, packed_attention, rotate_by_sample
from packtune.model.balance import Balance
from packtune.model.layers import Linear, embedding_class, packed_experts, table_factors
from packtune.model.mixers import mixer_for
from packtune.packing import Pack


class ScoredRows:
    """The rows of the current pack that go through the head. Compiled code can read attributes."""

    rows: Tensor | None = None  # None for all


class PackedModel(nn.Module):
    """Has the modules and the parameter names of transformers' model, less what text does not pass through.

    It computes in `dtype`. It has no memory until `materialize` is called, so that it can be sharded first.
    """

    network: Any  # transformers' model
    head: Any

    def __init__(self, architecture: Architecture, dtype: torch.dtype = torch.float32) -> None:
        from transformers import AttentionInterface
        from transformers.integrations.moe import ExpertsInterface

        super().__init__()
        network = build_network(architecture.settings, dtype)
        vars(self).update({key: vars(network)[key] for key in ("_modules", "_parameters", "_buffers")})
        vars(self).update(network=network, head=network.get_output_embeddings())  # not as further children
        self.architecture, self.dtype = architecture, dtype
        self.checkpoint_layers = 0  # this many layers, from the first, keep no activations and run twice
        self.softmax: Callable[..., Any] = cross_entropy.softmax_and_logsumexp  # `compile_layers` replaces it
        self.slice_sums: Callable[..., Tensor] = slice_sums  # and this
        self.layer_forwards: list[Callable[..., Any]] = [layer.forward for layer in self.decoder_layers]
        self.balance: Balance | None = None  # in a mixture of experts, once it has memory
        self.export_dtypes: dict[str, torch.dtype] = {}  # by weight; evaluation rounds to them
        self.wait_for_save: Callable[[], None] = lambda: None  # to call before a weight is changed in place
        self.absent: set[str] = set()  # the weights that other stages of a pipeline hold
        self._head_inputs: list[Tensor] = []
        self._scored = ScoredRows()
        self._replaced: dict[Any, Any] = {self.head: self._stop_at_head}

        _drop_unused(network, architecture)
        _replace_layers(network, architecture, dtype)
        for name in architecture.frozen:
            network.get_parameter_or_buffer(name).requires_grad_(False)
        for name in (name for layer in architecture.layers for name in layer.mixers):
            module, mixer = self.get_submodule(name), mixer_for(self.get_submodule(name))
            assert mixer
            self._replaced[module] = partial(mixer.forward, module)
            for weight in map(module.get_parameter, mixer.fp32):
                weight.data = weight.data.float()
        for name, threshold in architecture.rotary_thresholds.items():
            module = self.get_submodule(name)
            self._replaced[module] = rotate_by_sample(module.forward, threshold)
        if architecture.last_mlp:
            module = self.get_submodule(architecture.last_mlp)
            self._replaced[module] = partial(_at_scored_rows, self._scored, module.forward)
        for number, layer in enumerate(self.decoder_layers):
            self._replaced[layer] = partial(self._run_layer, number)
        AttentionInterface.register("packtune", packed_attention)
        ExpertsInterface.register("packtune", packed_experts)
        self._switch(packed=True)

    @property
    def decoder_layers(self) -> list[Any]:
        return [self.get_submodule(layer.name) for layer in self.architecture.layers]

    def forward(self, pack: Pack) -> Tensor:
        """Cross-entropy, summed over the pack's trained tokens, each times its weight."""
        (hidden, head, cap), targets = self._target_logits(pack), pack.distinct
        return cross_entropy.summed_loss(hidden, head, targets.ids, targets.weights, cap, self.softmax)

    def log_probs(self, pack: Pack, keep: bool = False) -> Tensor:
        """The log-probability of each of `pack.targets`, with gradients.

        A trained head makes its logits again in backward, unless it may `keep` every target's softmax.
        """
        (hidden, head, cap), targets = self._target_logits(pack), pack.distinct
        log_probs = cross_entropy.token_log_probs(hidden, head, targets.ids, cap, self.softmax, keep)
        return log_probs[targets.inverse]

    def predictions(self, pack: Pack) -> tuple[Tensor, Tensor]:
        """The log-probability of each of `pack.targets`, and whether it is the likeliest. No gradients."""
        (hidden, head, cap), targets = self._target_logits(pack), pack.distinct
        log_probs, hits = cross_entropy.predictions(hidden, head, targets.ids, cap)
        return log_probs[targets.inverse], hits[targets.inverse]

    def divergence(self, pack: Pack, teacher: Logits, divergence: Divergence) -> tuple[Tensor, Tensor]:
        """A loss against a `teacher`'s logits and its other sums, over the trained tokens by weight."""
        targets = pack.distinct
        labels = targets.ids, targets.weights
        return summed_divergence(self._target_logits(pack), teacher, *labels, divergence, self.slice_sums)

    @torch.no_grad()
    def teach(self, pack: Pack) -> Logits:
        """What another model's `divergence` needs of this one."""
        return self._target_logits(pack)

    def _target_logits(self, pack: Pack) -> Logits:
        return Logits(*self.head_operands(pack, pack.distinct.rows), self.architecture.logit_softcap)

    def logits(self, pack: Pack) -> Tensor:
        """[tokens, vocabulary], for a look at a small pack. Training never builds this."""
        hidden, head = self.head_operands(pack)
        return cross_entropy.soft_cap(hidden @ head.to(hidden.dtype).T, self.architecture.logit_softcap)

    def head_operands(self, pack: Pack, rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Two matrices, h and W, for which h W^T is the logits at `rows` or at all, before any soft cap."""
        positions = pack.position_ids[None]
        # Fewer than two rows would need a compiled graph of their own.
        with self._computing(pack, rows if rows is None or len(rows) > 1 else pad(rows, (0, 2))):
            self.network(input_ids=pack.input_ids[None], position_ids=positions, use_cache=False)
        hidden, weight = self._head_inputs.pop()[0], self.head.weight
        hidden = (hidden if rows is None else hidden[rows]).to(self.dtype)
        # A bias and LoRA's changes are further columns, so that neither needs its own path.
        extra = [] if self.head.bias is None else [(hidden.new_ones(len(hidden), 1), self.head.bias[:, None])]
        if extra := extra + self._head_changes(hidden):
            hidden = _joined([hidden, *(left for left, _ in extra)])
            weight = _joined([weight, *(right.to(weight.dtype) for _, right in extra)])
        scale = self.architecture.logit_scale
        return hidden if scale == 1 else hidden * scale, weight

    def _head_changes(self, hidden: Tensor) -> list[tuple[Tensor, Tensor]]:
        """What LoRA adds to the head's output, as h and W."""
        table: Any = self.get_submodule(self.architecture.head.removesuffix(".weight"))  # perhaps tied
        if (tokens := getattr(self.head, "row_ids", None)) is not None:
            up, down = one_hot(tokens, len(self.head.weight)).T, table.row_changes
        elif hasattr(table, "table_lora_A"):
            up, down = table_factors(table)
        else:
            return []
        return [(hidden @ down.to(hidden.dtype).T, up)]

    def call(self, function: Callable[[], Tensor]) -> Tensor:
        """FSDP treats this as a forward pass."""
        return function()

    def reshard_all(self) -> None:
        """Free the weights that FSDP leaves gathered after a forward pass with no backward."""
        for module in (self, *self.decoder_layers):
            getattr(module, "reshard", lambda: None)()

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        if self.balance:
            self.balance.picks.zero_()

    def train(self, mode: bool = True) -> Self:
        """Only LoRA's dropout follows the mode. transformers' modules never add noise."""
        for module in self.modules():
            module.training = mode and (module is self or hasattr(module, "lora_A"))
        return self

    def materialize(self, device: torch.device | str) -> Self:
        """Give memory to what is on the meta device. The weights mean nothing until they are filled."""

        def on_device(tensor: Tensor) -> Tensor:
            return torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device)

        ties = first_names(self)
        self._apply(on_device)  # type: ignore[no-untyped-call]
        for name, first in ties.items():
            if name != first:  # Each of its modules was given a weight of its own.
                set_weight(self, name, self.get_parameter(first))
        if any(experts.router for experts in self.architecture.experts):
            self.balance = Balance(self.architecture, self, device)
        return self

    def weights(self) -> dict[str, Tensor]:
        """The parameters and the saved buffers, by name."""
        buffers = {name: x for name, x in self.named_buffers() if name in self.architecture.shapes}
        return dict(self.named_parameters()) | buffers

    def trained_state(self) -> dict[str, Tensor]:
        """What a checkpoint holds of the model. Unless it has adapters, that is all of it."""
        state = self.weights()
        if any(name.endswith("lora_A") for name in (*state, *self.absent)):
            state = {name: x for name, x in state.items() if name not in self.architecture.shapes}
        return state | ({"expert_picks": self.balance.last_picks} if self.balance else {})

    def unpacked_logits(self, input_ids: Tensor) -> Tensor:
        """What transformers' own forward pass makes of [samples, tokens], on these weights."""
        return self.unpacked(lambda network: network(input_ids=input_ids, use_cache=False).logits)

    @quietly()
    def unpacked(self, call: Callable[[Any], Tensor]) -> Tensor:
        """`call` with transformers' model, which meanwhile has its own attention and mixers."""

        def add_changes(_: object, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            return sum((h @ up.to(h.dtype).T for h, up in self._head_changes(inputs[0])), output)

        self._switch(packed=False)
        try:
            with self.head.register_forward_hook(add_changes):
                return call(self.network)
        finally:
            self._switch(packed=True)

    @quietly()
    def _switch(self, packed: bool) -> None:
        # transformers' loop over experts cannot take weights that are quantized, or stored in another dtype.
        weights = self.weights()
        stacked = (weights.get(matrix.name) for matrix in self.architecture.matrices if matrix.experts)
        plain = all(weight is not None and weight.dtype == self.dtype for weight in stacked)
        self.network.set_attn_implementation("packtune" if packed else "eager")
        self.network.set_experts_implementation("packtune" if packed or not plain else "eager")
        for module, forward in self._replaced.items():
            if packed:
                module.forward = forward
            else:
                del module.forward

    def _stop_at_head(self, hidden: Tensor) -> Tensor:
        self._head_inputs.append(hidden)
        return hidden.detach()[..., :0]

    def _run_layer(self, number: int, *args: Any, **options: Any) -> Any:
        pack, rows, forward = CURRENT_PACK.get(), self._scored.rows, self.layer_forwards[number]
        if number >= self.checkpoint_layers or not torch.is_grad_enabled():
            return forward(*args, **options)

        def run(*args: Any) -> Any:
            with self._computing(pack, rows):  # The second time is in backward, perhaps after another pack.
                return forward(*args, **options)

        return checkpoint(run, *args, use_reentrant=False)

    @contextmanager
    def _computing(self, pack: Pack, rows: Tensor | None) -> Iterator[None]:
        token, before, self._scored.rows = CURRENT_PACK.set(pack), self._scored.rows, rows
        try:
            yield
        finally:
            CURRENT_PACK.reset(token)
            self._scored.rows = before


def _at_scored_rows(
    scored: ScoredRows, mlp: Callable[..., Tensor], x: Tensor, *more: Any, **options: Any
) -> Tensor:
    """The last MLP's output is needed only for the tokens that go through the head."""
    if (rows := scored.rows) is None or more or options or x.ndim != 3:
        return mlp(x, *more, **options)
    output = mlp(x[:, rows])
    # Where a shared prefix forks, a row is listed twice, and only one copy may carry its gradient.
    first = torch.full(x.shape[1:2], len(rows), device=x.device)
    first.scatter_reduce_(0, rows, torch.arange(len(rows), device=x.device), "amin")
    return pad(output, (0, 0, 0, 1)).index_select(1, first)


def _joined(matrices: list[Tensor]) -> Tensor:
    """Side by side, and padded to a width that the matmul kernels like."""
    spare = -sum(matrix.shape[1] for matrix in matrices) % 8
    return torch.cat([*matrices[:-1], pad(matrices[-1], (0, spare))], dim=1)


def _drop_unused(network: Any, architecture: Architecture) -> None:
    """Towers and the like get no memory, gradient or shard. An export copies them from the base model."""
    saved = network.state_dict(keep_vars=True)
    used = {id(saved[name]) for name in architecture.shapes}
    for name, tensor in saved.items():
        if id(tensor) not in used:
            set_weight(network, name, None)


def _replace_layers(network: Any, architecture: Architecture, dtype: torch.dtype) -> None:
    for module in network.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear
        elif isinstance(module, nn.Embedding) and module.weight is not None:
            module.__class__, module.compute_dtype = embedding_class(type(module)), dtype  # type: ignore[assignment, arg-type]
    for matrix in architecture.matrices:
        if matrix.transposed and not matrix.experts:
            module = network.get_submodule(matrix.module)
            module.__class__, module.transposed = Linear, True
    for attention in architecture.attention:
        network.get_submodule(attention.module).packed_window = attention.window


def compile_layers(model: PackedModel) -> None:
    """Compile each layer but for its attention and experts, a divergence, and on a GPU the loss's softmax.

    Layers of a kind share the same code, and the token count is symbolic, so a few graphs serve all packs.
    """
    trained = [any(weight.requires_grad for weight in layer.parameters()) for layer in model.decoder_layers]
    model.layer_forwards = list(map(compile_layer, model.layer_forwards, trained))
    model.slice_sums = compile_for_any_length(slice_sums)
    plain = cross_entropy.softmax_and_logsumexp
    fused = compile_for_any_length(plain, split_reductions=False)  # or a small first chunk would split all
    # A CPU's logits are in its cache anyway.
    model.softmax = lambda x, cap: (plain if x.is_cpu or len(x) < 2 else fused)(x, cap)
