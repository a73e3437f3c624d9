"""x (W + B A)^T for frozen W, by merging the adapter into a short-lived copy of W.

A pack has far more rows than the adapter has columns, so that is cheaper than adding to the outputs.
"""

from typing import Any

import torch
from torch import Tensor

from packtune.model.product import product


# The compiler cannot see into an operator. If it could, it would merge once and keep the copy for backward.
@torch.library.custom_op("packtune::merged_product", mutates_args=())
def merged_product(x: Tensor, weights: list[Tensor], a: Tensor, b: Tensor, transpose: bool) -> Tensor:
    """W is `weights`, one below the other. Without `transpose`, gives x (W + B A), as backward needs."""
    merged = torch.cat(weights).addmm_(b, a)
    return product(x, merged if transpose else merged.T)


@merged_product.register_fake
def _shape(x: Tensor, weights: list[Tensor], a: Tensor, b: Tensor, transpose: bool) -> Tensor:
    return x.new_empty(x.shape[0], b.shape[0] if transpose else a.shape[1])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weights, a, b, _ = inputs
    ctx.save_for_backward(x, a, b, *weights)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    x, a, b, *weights = ctx.saved_tensors
    a_grad, b_grad = (gradient @ b).T @ x, gradient.T @ (x @ a.T)
    return merged_product(gradient, weights, a, b, False), [None] * len(weights), a_grad, b_grad, None


merged_product.register_autograd(_backward, setup_context=_remember)
