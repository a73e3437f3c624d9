"""Spread a model over the ranks with FSDP2, and feed it. On one process, FSDP is not used."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torchdata.nodes import BaseNode, Mapper, Prefetcher

from packtune.model import PackedModel
from packtune.model.split_attention import form_groups
from packtune.packing import Pack, Step
from packtune.training.ranks.world import World


def shard(model: PackedModel, world: World) -> None:
    """Split each weight along dimension 0 over the ranks of a replica. Layers are gathered as they run."""
    if world.dp_size == 1:
        return
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

    shape = (world.stages, world.replicas, world.dp_size // world.replicas)
    mesh = init_device_mesh(world.device.type, shape, mesh_dim_names=("stage", "replica", "shard"))
    mesh = mesh["replica", "shard"]
    # NCCL connects a group at its first use, with memory that torch's cache may hold by then.
    splitting = list(form_groups().values()) if world.stages == 1 else []  # A pipeline splits no sample.
    for group in (*mesh.get_all_groups(), *splitting, *filter(None, [world.dp_group])):
        dist.all_reduce(values := torch.zeros(group.size(), device=world.device), group=group)
        if group in splitting:
            dist.all_to_all_single(torch.empty_like(values), values, group=group)
    # FSDP takes trained weights of one dtype, and no scalars. The few others stay whole on every rank.
    usual = max(model.parameters(), key=lambda weight: weight.numel() * weight.requires_grad).dtype
    whole = {w for w in model.parameters() if w.ndim == 0 or (w.requires_grad and w.dtype != usual)}
    policy = MixedPrecisionPolicy(reduce_dtype=torch.float32, cast_forward_inputs=False)
    mesh = mesh if world.replicas > 1 else mesh["shard"]
    for module in (*model.decoder_layers, model):
        sharded = fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=whole)
        # The loss is already divided by the count of all ranks, so gradients are summed.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
    for method in ("log_probs", "predictions", "divergence", "teach", "logits", "unpacked", "call"):
        register_fsdp_forward_method(model, method)


def prefetch(steps: BaseNode[Step], world: World) -> BaseNode[Step]:
    """Make steps ahead of time on a thread, and for a GPU in pinned memory."""

    def pin(step: Step) -> Step:  # torchdata's PinMemory sets the thread count, which makes layers recompile.
        with torch.cuda.device(world.device):
            return step.pin_memory()

    return Prefetcher(Mapper(steps, pin) if world.device.type == "cuda" else steps, prefetch_factor=2)


def microbatches(model: Any, packs: Sequence[Pack], world: World, reduce_once: bool) -> Iterator[Pack]:
    """A step's packs, on the device. Before each, it tells FSDP what to communicate.

    With `reduce_once`, weights are gathered in the first microbatch and gradients reduced in the last.
    Without it, each microbatch does both, and only the sum over replicas waits for the last.
    """
    for number, pack in enumerate(packs, 1):
        last = number == len(packs)
        if world.size > 1 and world.stages == 1:  # A pipeline sees to this itself.
            model.set_requires_gradient_sync(last or not reduce_once)
            model.set_requires_all_reduce(last)
            model.set_reshard_after_backward(last or not reduce_once)
            for layer in model.decoder_layers:
                layer.set_reshard_after_forward(not reduce_once)
        yield pack.to(world.device)


def zeros_sharded_like(weight: Any, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Zeros that are as long as `weight` in dimension 0, and sharded as it is."""
    if not hasattr(weight, "device_mesh"):
        return torch.zeros(shape, dtype=dtype, device=weight.device)
    from torch.distributed.tensor import zeros

    return zeros(*shape, dtype=dtype, device_mesh=weight.device_mesh, placements=weight.placements)
