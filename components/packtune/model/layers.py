"""What packtune puts in place of a model's linear layers, embeddings and experts."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, embedding_bag

from packtune.kernels.linear import grouped_linear, linear


class Linear(nn.Linear):
    """Computes in the dtype of its input, on packtune's matmul."""

    matmul: Callable[[Tensor, Tensor], Tensor] = staticmethod(linear)  # float8 replaces it
    transposed = False

    def forward(self, x: Tensor) -> Tensor:
        output = self.project(x.reshape(-1, x.shape[-1]))
        output = output if self.bias is None else output + self.bias.to(x.dtype)
        return output.view(*x.shape[:-1], output.shape[1])

    def project(self, x: Tensor) -> Tensor:
        return self.matmul(x, (self.weight.T if self.transposed else self.weight).to(x.dtype))


class Embedding(nn.Embedding):
    """Gives `compute_dtype`. Under LoRA it adds `row_changes` to the rows `row_ids`, or a low-rank table."""

    compute_dtype: torch.dtype

    def forward(self, ids: Tensor) -> Tensor:
        if ids.is_cpu:  # A CPU would sum a token's gradients in bf16, and such a sum soon stops growing.
            distinct, inverse = ids.unique(return_inverse=True)
            rows = embedding(inverse, super().forward(distinct).float())
        else:
            rows = super().forward(ids)
        if (tokens := getattr(self, "row_ids", None)) is not None:
            rows = rows + (ids[..., None] == tokens).float() @ self.get_parameter("row_changes").float()
        elif hasattr(self, "table_lora_A"):
            up, down = table_factors(self)
            rows = rows + embedding(ids, up.float()) @ down.float()
        return rows.to(self.compute_dtype)


def table_factors(table: Any) -> tuple[Tensor, Tensor]:
    """An adapted embedding or head adds the product of these, [vocabulary, rank] and [rank, width]."""
    return table.table_lora_B, table.table_lora_A * table.lora_scale


@cache
def embedding_class(own: type) -> type:
    """`Embedding`, beneath whatever a model's `own` class does with the rows, such as scaling them."""
    return Embedding if own is nn.Embedding else type(own.__name__, (own, Embedding), {})


def project_experts(module: Any, name: str, x: Tensor, counts: Tensor) -> Tensor:
    """Multiply x, whose tokens are sorted by expert, by the weight `name` of an experts module."""
    weight = getattr(module, name)
    if adapter := getattr(module, f"{name}_lora", None):
        output: Tensor = adapter(x, weight, counts)
        return output
    return grouped_linear(x, (weight.mT if module.is_transposed else weight).to(x.dtype), counts)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def packed_experts(
    module: Any, x: Tensor, chosen: Tensor, weights: Tensor, project: Callable[..., Tensor] = project_experts
) -> Tensor:
    """For transformers' `ExpertsInterface`: each token's `chosen` experts [tokens, k], by `weights`."""
    experts, order = chosen.flatten().sort(stable=True)
    counts = experts.new_zeros(module.num_experts).index_add_(0, experts, torch.ones_like(experts))

    def layer(name: str, x: Tensor) -> Tensor:
        output = project(module, name, x, counts)
        if not module.has_bias:
            return output
        return output + embedding(experts, getattr(module, f"{name}_bias").float()).to(x.dtype)

    def weighted(states: Tensor) -> Tensor:
        return (states * weights.flatten().gather(0, order)[:, None]).to(x.dtype)

    routes = order // chosen.shape[1], order.argsort().view(chosen.shape)
    states = route(x, routes, True)
    if module.has_gate:
        states = module._apply_gate(layer("gate_up_proj", states))
    else:
        states = module.act_fn(layer("up_proj", states))
    normed = getattr(module, "has_post_expert_norm", False)
    if not (normed or module.has_bias):  # Weights then commute with down_proj, whose input is the narrower.
        return route(layer("down_proj", weighted(states)), routes, False)
    states = layer("down_proj", states.to(x.dtype))
    states = module._apply_post_expert_norm(states, experts) if normed else states
    return route(weighted(states), routes, False)


class _Route(torch.autograd.Function):
    """Copy each token to its experts' rows, or sum those rows by token. Each is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, routes: tuple[Tensor, Tensor], to_experts: bool) -> Tensor:
        ctx.back, (tokens, rows) = (routes, not to_experts), routes
        return x.index_select(0, tokens) if to_experts else embedding_bag(rows, x.detach(), mode="sum")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return route(grad, *ctx.back), None, None


route: Callable[..., Tensor] = _Route.apply
