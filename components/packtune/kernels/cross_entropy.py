"""Cross-entropy through the head, a chunk of tokens at a time, so a pack's logits never exist at once."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from packtune.kernels.cpu import has_cpu_kernels
from packtune.kernels.linear import add_weight_gradient, linear

# Logits in one chunk. Each chunk costs a pass over the head's gradient, so chunks must not be small.
CHUNK_LOGITS = 2**26
GPU_CHUNK_LOGITS = 2**29
# A CPU also takes the vocabulary in blocks of about this size, whose logits stay in its cache.
VOCABULARY_BLOCK = 2048
Cap = float | None


def soft_cap(logits: Tensor, cap: Cap) -> Tensor:
    return (logits / cap).tanh() * cap if cap else logits


def softmax_and_logsumexp(logits: Tensor, cap: Cap) -> tuple[Tensor, Tensor]:
    """Each token's softmax, which may overwrite `logits`, and its fp32 logsumexp.

    For soft-capped logits the softmax comes multiplied by the cap's derivative, as the gradient needs it.
    """
    if logits.is_cpu and logits.dtype == torch.bfloat16 and not cap and has_cpu_kernels():
        from packtune.kernels.cpu.softmax import softmax_in_place

        return softmax_in_place(logits)
    probs = logits.softmax(dim=-1)
    logsumexp = logits.amax(dim=-1).float() - probs.amax(dim=-1).float().log()
    return probs.mul_(_cap_derivative(logits, cap)) if cap else probs, logsumexp


def _cap_derivative(capped: Tensor, cap: float) -> Tensor:
    return (1 - (capped / cap).square()).clamp(min=0)


def summed_loss(
    hidden: Tensor, head: Tensor, targets: Tensor, counts: Tensor, cap: Cap = None, softmax: Any = None
) -> Tensor:
    """The fp32 loss of predicting `targets` from hidden [tokens, size] through head [vocabulary, size].

    Each token counts `counts` times. Logits are soft-capped at `cap`. `softmax` may be a compiled
    `softmax_and_logsumexp`.
    """
    if torch.is_grad_enabled():
        loss: Tensor = _LossWithGradients.apply(hidden, head, targets, counts, cap, softmax)
        return loss
    return -(predictions(hidden, head, targets, cap)[0] * counts).sum()


@torch.no_grad()
def predictions(hidden: Tensor, head: Tensor, targets: Tensor, cap: Cap = None) -> tuple[Tensor, Tensor]:
    """The fp32 log-probability of each target, and whether it is the likeliest token."""
    weight, log_probs, hits = head.to(hidden.dtype), [], []
    for states, wanted in in_chunks(4 * count_chunks(hidden, head), hidden, targets):  # copied to fp32 twice
        logits = soft_cap(states @ weight.T, cap)
        log_probs.append(logits.log_softmax(dim=-1, dtype=torch.float32).gather(1, wanted[:, None])[:, 0])
        hits.append(logits.argmax(dim=-1) == wanted)
    return torch.cat(log_probs), torch.cat(hits)


def token_log_probs(
    hidden: Tensor, head: Tensor, targets: Tensor, cap: Cap = None, softmax: Any = None, keep: bool = False
) -> Tensor:
    """The fp32 log-probability of each target, the same with gradients and without.

    A trained head's gradient needs every token's softmax. Backward makes the logits again, unless `keep`.
    """
    graded = torch.is_grad_enabled()
    log_probs: Tensor = _LogProbs.apply(hidden, head, targets, cap, softmax, keep, graded)
    return log_probs


def in_chunks(count: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(tensor.tensor_split(count) for tensor in tensors), strict=True)


def count_chunks(hidden: Tensor, head: Tensor) -> int:
    return 1 + len(hidden) * len(head) // (CHUNK_LOGITS if hidden.is_cpu else GPU_CHUNK_LOGITS)


def _aligned_cuts(size: int) -> list[int]:
    """A GPU's fast matmuls need sizes that 8 divides, so an odd vocabulary's last rows are a block apart."""
    return [size // 64 * 64 - 64] if size % 8 and size > 128 else []


def _logits_without_target(states: Tensor, block: Tensor, targets: Tensor, cap: Cap) -> Tensor:
    """The logits of a block of the vocabulary. `targets` count from its start, and may lie outside it."""
    logits = linear(states, block)
    if cap:
        logits.div_(cap).tanh_().mul_(cap)
    places = torch.arange(len(states), device=states.device), targets.clamp(0, len(block) - 1)
    logits[places] = logits[places].masked_fill(places[1] == targets, -torch.inf)
    return logits


class _Scores(NamedTuple):
    """What the head makes of a chunk of tokens."""

    log_odds_against: Tensor  # each target. Its softplus is the loss.
    target_logits: Tensor
    target_weights: Tensor
    logsumexp: Tensor  # [blocks, tokens], without the target
    block_probs: tuple[Tensor, ...]


class _Head:
    """d loss / d logits = softmax - one_hot.

    The target is left out of the softmax, and its term is computed in fp32. So 1 - p never cancels in bf16,
    and the logits need no fp32 copy.
    """

    def __init__(self, hidden: Tensor, head: Tensor, cap: Cap, softmax: Any) -> None:
        pieces = 1 + len(head) // VOCABULARY_BLOCK if hidden.is_cpu else _aligned_cuts(len(head))
        parts = [block.to(hidden.dtype) for block in head.tensor_split(pieces)]
        self.blocks = list(zip(accumulate(map(len, parts), initial=0), parts, strict=False))
        self.head, self.cap, self.softmax = head, cap, softmax or softmax_and_logsumexp

    def score(self, states: Tensor, wanted: Tensor) -> _Scores:
        cap = self.cap
        logits = (_logits_without_target(states, block, wanted - start, cap) for start, block in self.blocks)
        block_probs, block_logsumexp = zip(*(self.softmax(each, cap) for each in logits), strict=True)
        logsumexp = torch.stack(block_logsumexp)
        target_weights = self.head[wanted].to(states.dtype).float()
        target_logits = soft_cap((target_weights * states).sum(dim=-1), cap)
        log_odds_against = logsumexp.logsumexp(dim=0) - target_logits
        return _Scores(log_odds_against, target_logits, target_weights, logsumexp, block_probs)

    def add_gradients(self, scores: _Scores, chunk: Sequence[Tensor], head_grad: Tensor | None) -> None:
        """Those of the chunk's loss, in which each token counts `times` times."""
        (states, wanted, states_grad, times), cap = chunk, self.cap
        # 1 - p of the target is its negative gradient, and also the sum of all other logits' gradients.
        error = (scores.log_odds_against.sigmoid() * times)[:, None]
        block_scales = error * scores.logsumexp.softmax(dim=0)[..., None]
        target_grad = -error * (_cap_derivative(scores.target_logits, cap)[:, None] if cap else 1)
        states_grad += target_grad * scores.target_weights
        if head_grad is not None:
            head_grad.index_add_(0, wanted, target_grad * states)
        for (start, block), probs, scale in zip(self.blocks, scores.block_probs, block_scales, strict=True):
            states_grad.addcmul_(linear(probs, block.T), scale)
            if head_grad is not None:
                scaled = (scale * states).to(states.dtype)
                add_weight_gradient(head_grad[start:][: len(block)], probs, scaled)


class GradientsMadeInForward(torch.autograd.Function):
    """For a loss of (hidden, head, ...) that makes the gradients while a chunk's logits are at hand.

    That is three matmuls instead of four.
    """

    @staticmethod
    def backward(ctx: Any, scale: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, head_grad = ctx.saved_tensors
        return hidden_grad * scale, None if head_grad is None else head_grad.mul_(scale), *[None] * 4


class _LossWithGradients(GradientsMadeInForward):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, counts: Tensor, *rest: Any) -> Any:
        scorer, loss = _Head(hidden, head, *rest), hidden.new_zeros((), dtype=torch.float32)
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        head_grad = torch.zeros_like(head, dtype=torch.float32) if head.requires_grad else None
        for chunk in in_chunks(count_chunks(hidden, head), hidden, targets, hidden_grad, counts):
            scores = scorer.score(*chunk[:2])
            loss += (softplus(scores.log_odds_against) * chunk[3]).sum()
            scorer.add_gradients(scores, chunk, head_grad)
            del scores  # or they would lie beside the next chunk's
        ctx.save_for_backward(hidden_grad, head_grad)
        return loss


class _LogProbs(torch.autograd.Function):
    """Through a frozen head, a token's gradient is known in forward but for its length. Nothing is kept."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, *rest: Any) -> Any:
        cap, softmax, keep, graded = rest
        scorer, hidden_grad = _Head(hidden, head, cap, softmax), torch.zeros_like(hidden, dtype=torch.float32)
        ctx.options, ctx.kept, log_probs = (cap, softmax), [], []
        for chunk in in_chunks(count_chunks(hidden, head), hidden, targets, hidden_grad):
            scores = scorer.score(*chunk[:2])
            log_probs.append(-softplus(scores.log_odds_against))
            if graded and not head.requires_grad:
                scorer.add_gradients(scores, (*chunk, hidden_grad.new_full((), -1)), None)
            elif graded and keep:
                ctx.kept.append(scores)
            del scores
        ctx.save_for_backward(*[hidden, head, targets] if head.requires_grad else [hidden_grad])
        return torch.cat(log_probs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.needs_input_grad[1]:
            return ctx.saved_tensors[0] * gradient[:, None], *[None] * 6
        hidden, head, targets = ctx.saved_tensors
        scorer = _Head(hidden, head, *ctx.options)
        hidden_grad, head_grad = (torch.zeros_like(x, dtype=torch.float32) for x in (hidden, head))
        for chunk in in_chunks(count_chunks(hidden, head), hidden, targets, hidden_grad, -gradient):
            scorer.add_gradients(ctx.kept.pop(0) if ctx.kept else scorer.score(*chunk[:2]), chunk, head_grad)
        return hidden_grad, head_grad, *[None] * 5
