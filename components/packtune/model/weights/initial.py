"""Random weights, which depend on the seed and not on devices or ranks."""

import zlib

import torch

from packtune.kernels.quiet import quietly
from packtune.model.architecture import build_network, holders_of, initialize, set_weight
from packtune.model.packed import PackedModel
from packtune.model.weights.masters import fill


@quietly()
def init_weights(model: PackedModel, seed: int) -> None:
    """Fill the weights by transformers' rules, a layer at a time."""
    weights, network = model.weights(), build_network(model.architecture.settings, torch.float32)
    layers, meta = model.architecture.layer_prefixes, network.state_dict(keep_vars=True)
    for layer in ["", *layers]:
        names = [name for name in weights if next(filter(name.startswith, layers), "") == layer]
        for name in names:
            zeros = torch.zeros_like(meta[name], device="cpu")
            set_weight(network, name, torch.nn.Parameter(zeros, requires_grad=False))
        for holder in holders_of(names):
            if f"{holder}.".startswith(layer):
                with torch.random.fork_rng(devices=[]):
                    torch.default_generator.manual_seed(named_generator(seed, holder).initial_seed())
                    initialize(network, holder)
        for name in names:
            fill(name, weights[name], network.get_parameter(name).detach())
            set_weight(network, name, torch.nn.Parameter(meta[name], requires_grad=False))


def named_generator(seed: int, name: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
