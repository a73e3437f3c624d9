"""Cross-entropy through the head, a chunk of rows at a time, so that a pack's logits never exist at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

# Logits in one chunk. Each chunk costs a pass over the head's gradient, so chunks must not be small.
CHUNK_LOGITS = {"cpu": 2**26, "cuda": 2**29}

Score = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def score(logits: Tensor, targets: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The summed loss of logits [rows, vocabulary], each row taken `counts` times, and its gradient."""
    log_probs = logits.log_softmax(dim=-1, dtype=torch.float32)
    loss = -(log_probs.gather(1, targets[:, None])[:, 0] * counts).sum()
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    gradient = log_probs.exp_().sub_(is_target.float()).mul_(counts[:, None])
    return loss, gradient.to(logits.dtype)


def summed_loss(
    hidden: Tensor, head: Tensor, targets: Tensor, counts: Tensor, score: Score = score
) -> Tensor:
    """The fp32 loss of predicting `targets` from hidden [rows, size] through head [vocabulary, size]."""
    if not torch.is_grad_enabled():
        return -(token_log_probs(hidden, head, targets) * counts).sum()
    loss: Tensor = _LossWithGradients.apply(hidden, head, targets, counts, score)
    return loss


def token_log_probs(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """The fp32 log-probability of each target. Backward makes each chunk's logits again."""

    def log_probs(rows: Tensor, weight: Tensor, wanted: Tensor) -> Tensor:
        return linear(rows, weight).log_softmax(dim=-1, dtype=torch.float32).gather(1, wanted[:, None])[:, 0]

    weight, size = head.to(hidden.dtype), _chunk_rows(hidden, head)
    chunks = zip(hidden.split(size), targets.split(size), strict=True)
    if not torch.is_grad_enabled():
        return torch.cat([log_probs(rows, weight, wanted) for rows, wanted in chunks])
    return torch.cat(
        [checkpoint(log_probs, rows, weight, wanted, use_reentrant=False) for rows, wanted in chunks]
    )


def _chunk_rows(hidden: Tensor, head: Tensor) -> int:
    """Rows per chunk, evened out so that the last chunk is no scrap."""
    most = max(1, CHUNK_LOGITS.get(hidden.device.type, CHUNK_LOGITS["cpu"]) // len(head))
    rows = max(1, len(hidden))
    return -(-rows // -(-rows // most))


class _LossWithGradients(torch.autograd.Function):
    """Makes the gradients while a chunk's logits are at hand: three matrix products, where recomputing takes four."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, counts: Tensor, score: Score
    ) -> Tensor:
        weight, size = head.to(hidden.dtype), _chunk_rows(hidden, head)
        loss = hidden.new_zeros((), dtype=torch.float32)
        hidden_grads = []
        head_grad = torch.zeros_like(head, dtype=torch.float32) if head.requires_grad else None
        for rows, wanted, times in zip(
            hidden.split(size), targets.split(size), counts.split(size), strict=True
        ):
            chunk_loss, logits_grad = score(linear(rows, weight), wanted, times)
            loss += chunk_loss
            hidden_grads.append(logits_grad @ weight)
            if head_grad is not None:
                head_grad += logits_grad.T @ rows
        ctx.save_for_backward(torch.cat(hidden_grads), head_grad)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, head_grad = ctx.saved_tensors
        return hidden_grad * scale, None if head_grad is None else head_grad * scale, None, None, None
