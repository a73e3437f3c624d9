"""Cross-entropy through the head, a chunk of rows at a time, so that a pack's logits never exist at once."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, softplus
from torch.utils.checkpoint import checkpoint

# Logits in one chunk. Each chunk costs a pass over the head's gradient, so chunks must not be small.
CHUNK_LOGITS = {"cpu": 2**26, "cuda": 2**29}


def summed_loss(hidden: Tensor, head: Tensor, targets: Tensor, counts: Tensor) -> Tensor:
    """The fp32 loss of predicting `targets` from hidden [rows, size] through head [vocabulary, size]."""
    if not torch.is_grad_enabled():
        return -(token_log_probs(hidden, head, targets) * counts).sum()
    loss: Tensor = _LossWithGradients.apply(hidden, head, targets, counts)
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


def _against_rivals(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's log-odds against its target, in fp32, and the direction of its gradient. Spoils `logits`.

    The loss is softplus(log-odds), and its gradient is sigmoid(log-odds) x direction. Leaving the target out of
    the softmax keeps both accurate in bf16, where 1 - p would cancel, so no fp32 copy of the logits is needed.
    """
    # Flat indices, because scatter_ on a CPU first copies all of a bf16 tensor to fp32.
    at_target = torch.arange(len(targets), device=targets.device) * logits.shape[1] + targets
    target = logits.view(-1)[at_target].float()
    logits.view(-1).index_fill_(0, at_target, -torch.inf)
    direction = logits.softmax(dim=-1)
    log_sum_exp = logits.amax(dim=-1).float() - direction.amax(dim=-1).float().log()
    direction.view(-1).index_fill_(0, at_target, -1.0)
    return log_sum_exp - target, direction


def _accumulate(total: Tensor, part: Tensor) -> None:
    """total += part. A CPU first copies `part` to fp32, so there it goes in blocks that stay in the cache."""
    rows = 2048 if total.is_cpu else len(total)
    for total_block, part_block in zip(total.split(rows), part.split(rows), strict=True):
        total_block += part_block


class _LossWithGradients(torch.autograd.Function):
    """Makes the gradients while a chunk's logits are at hand: three matrix products, not recomputing's four."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, counts: Tensor) -> Tensor:
        weight, size = head.to(hidden.dtype), _chunk_rows(hidden, head)
        loss = hidden.new_zeros((), dtype=torch.float32)
        hidden_grads = []
        head_grad = torch.zeros_like(head, dtype=torch.float32) if head.requires_grad else None
        for rows, wanted, times in zip(*(x.split(size) for x in (hidden, targets, counts)), strict=True):
            log_odds, direction = _against_rivals(linear(rows, weight), wanted)
            loss += (softplus(log_odds) * times).sum()
            strength = (log_odds.sigmoid() * times)[:, None]
            hidden_grads.append((direction @ weight) * strength)
            if head_grad is not None:
                _accumulate(head_grad, direction.T @ (rows * strength).to(rows.dtype))
        ctx.save_for_backward(torch.cat(hidden_grads), head_grad)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, head_grad = ctx.saved_tensors
        return hidden_grad * scale, None if head_grad is None else head_grad.mul_(scale), None, None
