"""A loss that compares a model's logits with a teacher's. Only a chunk of either exists at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packtune.kernels.cross_entropy import Cap, GradientsMadeInForward, count_chunks, in_chunks, soft_cap
from packtune.kernels.linear import add_weight_gradient, linear

# Logits that are in fp32 at once. On a CPU they stay in its cache.
SLICE_LOGITS, GPU_SLICE_LOGITS = 2**19, 2**25
# From the student's and the teacher's fp32 logits and the targets, to [sums, tokens]. The first is the loss.
Divergence = Callable[[Tensor, Tensor, Tensor], Tensor]


class Logits(NamedTuple):
    """Stands for soft_cap(hidden head^T, cap)."""

    hidden: Tensor
    head: Tensor
    cap: Cap = None


def slice_sums(divergence: Divergence, caps: tuple[Cap, Cap], *tensors: Tensor) -> Tensor:
    """The sums over a few tokens, from the two models' logits, the targets and their counts."""
    ours, theirs, wanted, times = tensors
    pair = soft_cap(ours.float(), caps[0]), soft_cap(theirs.float(), caps[1])
    return (divergence(*pair, wanted) * times).sum(dim=1)


def summed_divergence(
    student: Logits,
    teacher: Logits,
    targets: Tensor,
    counts: Tensor,
    divergence: Divergence,
    sums_of: Callable[..., Tensor] = slice_sums,
) -> tuple[Tensor, Tensor]:
    """The loss and the other sums of `divergence` over the tokens, each of which counts `counts` times.

    Heads are often padded to different sizes, so only the tokens that both have are compared.
    `sums_of` may be a compiled `slice_sums`.
    """
    (hidden, head, cap), size = student, min(len(student.head), len(teacher.head))
    teacher = teacher._replace(head=teacher.head.detach()[:size].to(teacher.hidden.dtype))
    options = partial(sums_of, divergence, (cap, teacher.cap)), torch.is_grad_enabled()
    sums: tuple[Tensor, Tensor] = _DivergenceWithGradients.apply(
        hidden, head if len(head) == size else head[:size], teacher, targets, counts, options
    )
    return sums


class _DivergenceWithGradients(GradientsMadeInForward):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, teacher: Logits, *rest: Any) -> Any:
        targets, counts, (sums_of, graded) = rest
        weight, sums = head.detach().to(hidden.dtype), []
        hidden_grad = torch.zeros_like(hidden)
        head_grad = torch.zeros_like(head, dtype=torch.float32) if graded and head.requires_grad else None
        chunks = in_chunks(count_chunks(hidden, head), hidden, hidden_grad, teacher.hidden, targets, counts)
        for states, states_grad, teacher_states, *labels in chunks:
            logits, taught = linear(states, weight), linear(teacher_states, teacher.head)
            slices = 1 + logits.numel() // (SLICE_LOGITS if logits.is_cpu else GPU_SLICE_LOGITS)
            for ours, theirs, wanted, times in in_chunks(slices, logits, taught, *labels):
                with torch.set_grad_enabled(graded):
                    leaf = ours.detach().requires_grad_()
                    summed = sums_of(leaf, theirs.detach(), wanted.detach(), times.detach())
                    gradient = torch.autograd.grad(summed[0], leaf)[0] if graded else ours
                ours.copy_(gradient)  # The logits make way for their gradient.
                sums.append(summed.detach())
            if graded:
                states_grad.copy_(linear(logits, weight.T))
            if head_grad is not None:
                add_weight_gradient(head_grad, logits, states)
            del logits, taught, ours, theirs, leaf, gradient, summed  # Make room for the next chunk's.
        ctx.save_for_backward(hidden_grad, head_grad)
        total = torch.stack(sums).sum(dim=0)
        ctx.mark_non_differentiable(others := total[1:].clone())
        return total[0].clone(), others
