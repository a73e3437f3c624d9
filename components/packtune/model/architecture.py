"""All that packtune knows of a model before it has weights, and building the model from that."""

import copy
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn

from packtune.errors import UserError
from packtune.kernels.quiet import quietly


class Matrix(NamedTuple):
    """The weight of a linear layer, or one weight of all the experts in a layer."""

    name: str  # of the parameter
    inputs: int
    outputs: int
    transposed: bool = False  # stored as [inputs, outputs]
    router: bool = False
    adaptable: bool = True
    experts: int = 0
    uses: int = 1  # by each token; for experts, how many of them a token is sent to

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def short_name(self) -> str:
        """What lora.target_modules calls it, such as q_proj, or gate_up_proj for experts."""
        return self.name.removesuffix(".weight").rpartition(".")[2]

    @property
    def size(self) -> int:
        return self.inputs * self.outputs * max(self.experts, 1)


class Attention(NamedTuple):
    module: str
    heads: int
    kv_heads: int
    head_size: int
    window: int | None  # how many tokens a query sees, itself included
    softcap: bool
    sinks: bool


@dataclass
class Layer:
    """A decoder layer, the unit that is sharded, compiled and checkpointed. Costs are for one token."""

    name: str
    matrices: list[Matrix] = field(default_factory=list)
    attention: list[Attention] = field(default_factory=list)
    mixers: list[str] = field(default_factory=list)  # the modules that carry a state from token to token
    mixer_work: int = 0  # their multiply-adds, besides those of `matrices`
    activations: float = 0  # values that are kept for backward when compiled
    eager_activations: float = 0  # and when not
    eager_bytes: float = 0  # of those, in a bf16 model, which keeps some in fp32


class Experts(NamedTuple):
    module: str
    router: str | None  # the module whose weight scores the experts
    size: int  # how many there are


@dataclass(frozen=True, eq=False)
class Architecture:
    """Read off transformers' own model by `read_architecture`. Names are those of that model."""

    path: str
    config: dict[str, Any]  # config.json, as it was when it was read
    settings: Any  # the same, as transformers' config class
    shapes: dict[str, torch.Size]  # of each parameter and saved buffer that text passes through
    layers: tuple[Layer, ...]
    experts: list[Experts]
    embedding: str  # the names of these two weights, which are the same if they are tied
    head: str
    logit_scale: float
    logit_softcap: float | None
    rotary_thresholds: dict[str, int]  # the modules that rotate a sample otherwise if it is longer than this
    longest_sample: int | None  # the most that can be computed right
    new_tokens: int = 0  # rows that the embedding and the head have beyond those of the checkpoint
    frozen: frozenset[str] = frozenset()  # the weights that are neither trained nor adapted

    @cached_property
    def network(self) -> Any:
        """transformers' whole model on the meta device, towers included. It is for reading, not changing."""
        return build_network(self.settings, torch.bfloat16)

    @property
    def vocab_size(self) -> int:
        return min(self.shapes[self.embedding][0], self.shapes[self.head][0])

    @property
    def hidden_size(self) -> int:
        return self.shapes[self.head][1]

    @property
    def context_length(self) -> int | None:
        return context_length(self.settings)

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def tables(self) -> set[str]:
        """The names of the embedding's weight and the head's, or their one name if they are tied."""
        return {self.embedding, self.head}

    @property
    def layer_prefixes(self) -> tuple[str, ...]:
        return tuple(f"{layer.name}." for layer in self.layers)

    @property
    def matrices(self) -> list[Matrix]:
        return [matrix for layer in self.layers for matrix in layer.matrices]

    @property
    def quantizable(self) -> list[Matrix]:
        """Routers are small, and their errors would send tokens to other experts."""
        return [matrix for matrix in self.matrices if not matrix.router]

    @property
    def attention(self) -> list[Attention]:
        return [attention for layer in self.layers for attention in layer.attention]

    @property
    def last_mlp(self) -> str | None:
        """The dense MLP that ends the last layer, if there is one. No other token depends on its output."""
        last = self.layers[-1]
        inside = [matrix.name.startswith(f"{last.name}.mlp.") for matrix in last.matrices]
        is_plain = len(last.attention) + len(last.mixers) == 1 and not any(m.experts for m in last.matrices)
        return f"{last.name}.mlp" if is_plain and any(inside) and not inside[0] else None

    @property
    def dropout(self) -> list[str]:
        """The settings for dropout and router noise that are on. packtune trains without either."""
        on = [key for key, x in self.settings.get_text_config().to_dict().items() if type(x) is float and x]
        return [key for key in on if re.search("dropout|pdrop|jitter_noise", key)]


def freeze(architecture: Architecture, patterns: Sequence[str]) -> Architecture:
    """`architecture`, with the weights frozen in whose dotted names a glob matches whole parts."""
    frozen, names = set[str](), first_names(architecture.network) if patterns else {}
    for pattern in patterns:
        globs = [pattern]
        if span := re.search(r"\[(\d{1,3})-(\d{1,3})\]", pattern):  # A glob reads [0-15] as 0, 1 or 5.
            globs = [pattern.replace(span[0], str(n), 1) for n in range(int(span[1]), int(span[2]) + 1)]
        matched = {names[name] for glob in globs for name in names if fnmatchcase(f".{name}.", f"*.{glob}.*")}
        if not matched:
            examples = f"{architecture.embedding} and {list(architecture.shapes)[-3]}"
            raise UserError(f"train.freeze: {pattern!r} matches no weight. They have names like {examples}.")
        frozen |= matched & architecture.shapes.keys()
    if frozen and frozen >= dict(architecture.network.named_parameters()).keys() & architecture.shapes.keys():
        raise UserError("train.freeze matches every weight, which leaves nothing to train.")
    return replace(architecture, frozen=frozenset(frozen)) if frozen else architecture


def context_length(settings: Any) -> int | None:
    return getattr(settings.get_text_config(), "max_position_embeddings", None)


def auto_class(settings: Any) -> Any:
    """transformers' class that loads the whole checkpoint, or None if that is not a causal language model."""
    import transformers

    causal = type(settings) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    multimodal = type(settings) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if multimodal and (settings.get_text_config() is not settings or not causal):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM if causal else None


@quietly()
def build_network(settings: Any, dtype: torch.dtype) -> Any:
    """transformers' model, with its weights on the meta device and its computed buffers on the CPU."""
    from transformers.initialization import meta_device_safe_creation_ops

    options = {"attn_implementation": "eager", "experts_implementation": "eager", "trust_remote_code": False}
    with torch.device("meta"), meta_device_safe_creation_ops():
        network = auto_class(settings).from_config(copy.deepcopy(settings), dtype=dtype, **options)
    saved, in_fp32 = network.state_dict(keep_vars=True), network._keep_in_fp32_modules_strict or ()
    for name, weight in saved.items():
        if weight.is_floating_point() and any(re.search(part, name) for part in in_fp32):
            weight.data = weight.data.float()
    computed = {name: x for name, x in network.named_buffers(remove_duplicate=False) if name not in saved}
    for name, buffer in computed.items():
        set_weight(network, name, torch.empty_like(buffer, device="cpu"))
    for module in holders_of(computed):  # One further out may fill a buffer, as with Falcon-H1's multipliers.
        initialize(network, module)
    return network.eval()  # In training mode it would add dropout and router noise.


def holders_of(names: Iterable[str]) -> list[str]:
    """The modules around these weights, innermost first: a module's rule may overrule its children's."""
    holders = {name.rsplit(".", n)[0] for name in names for n in range(1, name.count(".") + 1)}
    return sorted(holders, key=lambda name: (-name.count("."), name))


def first_names(network: nn.Module) -> dict[str, str]:
    """For each name of a parameter or saved buffer, the first of its names. Tied weights have several."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(x), name) for name, x in network.state_dict(keep_vars=True).items()}


def set_weight(network: nn.Module, name: str, value: torch.Tensor | None) -> None:
    module, _, key = name.rpartition(".")
    setattr(network.get_submodule(module), key, value)


@torch.no_grad()
def initialize(network: Any, name: str) -> None:
    """Fill the module `name` as transformers does, by the rule of the innermost model that holds it."""
    parts = name.split(".")
    holders = [network.get_submodule(".".join(parts[:n])) for n in range(len(parts) + 1)]
    rule = next(holder for holder in reversed(holders) if hasattr(holder, "_init_weights"))
    rule._init_weights(holders[-1])
