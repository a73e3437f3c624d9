"""Cross-entropy through the head, a chunk of rows at a time, so that a pack's logits never exist at once."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, softplus
from torch.utils.checkpoint import checkpoint

from packtune.model.product import add_weight_gradient, product

# Logits in one chunk. Each chunk costs a pass over the head's gradient, so chunks must not be small.
CHUNK_LOGITS = 2**26
GPU_CHUNK_LOGITS = 2**29
# A CPU also takes the vocabulary in blocks of about this size, whose logits stay in its cache.
VOCABULARY_BLOCK = 2048
Softmax = Callable[[Tensor], tuple[Tensor, Tensor]]


def softmax_with_log_sum(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's softmax, and its fp32 log-sum-exp. Compiled, these three kernels are one."""
    shares = logits.softmax(dim=-1)
    return shares, logits.amax(dim=-1).float() - shares.amax(dim=-1).float().log()


def summed_loss(
    hidden: Tensor, head: Tensor, targets: Tensor, counts: Tensor, softmax: Softmax = softmax_with_log_sum
) -> Tensor:
    """The fp32 loss of predicting `targets` from hidden [rows, size] through head [vocabulary, size].

    Each row counts `counts` times.
    """
    if not torch.is_grad_enabled():
        return -(token_log_probs(hidden, head, targets) * counts).sum()
    loss: Tensor = _LossWithGradients.apply(hidden, head, targets, counts, softmax)  # type: ignore[no-untyped-call]
    return loss


def token_log_probs(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """The fp32 log-probability of each target. Backward makes each chunk's logits again."""
    weight = head.to(hidden.dtype)

    def log_probs(rows: Tensor, wanted: Tensor) -> Tensor:
        logits = linear(rows, weight)
        return logits.log_softmax(dim=-1, dtype=torch.float32).gather(1, wanted[:, None])[:, 0]

    count = 4 * _count_chunks(hidden, head)  # These logits are copied to fp32 twice.
    chunks = zip(hidden.tensor_split(count), targets.tensor_split(count), strict=True)
    if not torch.is_grad_enabled():
        return torch.cat([log_probs(*chunk) for chunk in chunks])
    return torch.cat([checkpoint(log_probs, *chunk, use_reentrant=False) for chunk in chunks])


def _count_chunks(hidden: Tensor, head: Tensor) -> int:
    return 1 + len(hidden) * len(head) // (CHUNK_LOGITS if hidden.is_cpu else GPU_CHUNK_LOGITS)


def _rivals(rows: Tensor, block: Tensor, targets: Tensor) -> Tensor:
    """The logits of a block of the vocabulary, without each row's target.

    `targets` count from the block's start, and may lie outside it.
    """
    logits = product(rows, block)
    places = torch.arange(len(rows), device=rows.device), targets.clamp(0, len(block) - 1)
    logits[places] = logits[places].masked_fill(places[1] == targets, -torch.inf)
    return logits


class _LossWithGradients(torch.autograd.Function):
    """Makes the gradients while a chunk's logits are at hand: three matrix products instead of four.

    The target is kept out of the softmax, and its part is worked in fp32. So 1 - p never cancels in bf16, and
    the logits need no fp32 copy.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, counts: Tensor, softmax: Softmax
    ) -> Tensor:
        pieces = 1 + len(head) // VOCABULARY_BLOCK if hidden.is_cpu else 1
        blocks = [block.to(hidden.dtype) for block in head.tensor_split(pieces)]
        starts = list(accumulate(map(len, blocks), initial=0))[:-1]
        loss = hidden.new_zeros((), dtype=torch.float32)
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        head_grad = torch.zeros_like(head, dtype=torch.float32) if head.requires_grad else None
        chunks = (x.tensor_split(_count_chunks(hidden, head)) for x in (hidden, hidden_grad, targets, counts))
        for rows, rows_grad, wanted, times in zip(*chunks, strict=True):
            logits = (_rivals(rows, b, wanted - s) for b, s in zip(blocks, starts, strict=True))
            shares, log_sums = zip(*map(softmax, logits), strict=True)
            target_weights = head[wanted].to(rows.dtype).float()
            log_odds = torch.stack(log_sums).logsumexp(dim=0) - (target_weights * rows).sum(dim=-1)
            loss += (softplus(log_odds) * times).sum()

            # The rivals' probability pulls the target up, and pushes each block down by its part.
            pull = (log_odds.sigmoid() * times)[:, None]
            pushes = pull * torch.stack(log_sums).softmax(dim=0)[..., None]
            rows_grad -= pull * target_weights
            if head_grad is not None:
                head_grad.index_add_(0, wanted, -pull * rows)
            for block, start, share, push in zip(blocks, starts, shares, pushes, strict=True):
                rows_grad.addcmul_(product(share, block.T), push)
                if head_grad is not None:
                    add_weight_gradient(head_grad[start:][: len(block)], share, (push * rows).to(rows.dtype))
            del shares, share  # or they would lie beside the next chunk's
        ctx.save_for_backward(hidden_grad, head_grad)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, head_grad = ctx.saved_tensors
        return hidden_grad * scale, None if head_grad is None else head_grad.mul_(scale), None, None, None
