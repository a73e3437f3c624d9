"""The loss's softmax, in place and with each token's logits read from memory once."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packtune.kernels.cpu import LANES
from packtune.kernels.cpu.simd import LOG2_E, broadcast, exp2, if_less, jit, load, store, total
from packtune.kernels.cpu.threads import parallel, row_ranges

MINUS_INFINITY = 0xFF80  # in bf16


def softmax_in_place(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The contiguous bf16 `logits` [tokens, vocabulary] as probabilities, and their fp32 logsumexp."""
    logsumexp = torch.empty(len(logits), dtype=torch.float32)
    parallel(_softmax, row_ranges(len(logits)), logits, logsumexp)
    return logits, logsumexp


@jit
def _softmax(task: tuple[int, int, int], logits: Any, logsumexp: Any) -> None:
    whole, tail = logits.shape[1] // LANES * LANES, np.empty(LANES, np.uint16)
    row, lanes = np.empty(whole + LANES, np.float32), np.empty(LANES, np.float32)
    for i in range(task[1], task[2]):
        for j in range(LANES):
            tail[j] = logits[i, whole + j] if whole + j < logits.shape[1] else MINUS_INFINITY
        largest = broadcast(-1e30)
        for j in range(0, len(row), LANES):
            values = load(logits, i, j) if j < whole else load(tail, 0, 0)
            largest = if_less(largest, values, values, largest)
        store(lanes, 0, 0, largest)
        shift, sums = lanes.max(), broadcast(0)
        for j in range(0, len(row), LANES):
            values = exp2(((load(logits, i, j) if j < whole else load(tail, 0, 0)) - shift) * LOG2_E)
            sums = sums + values
            store(row, 0, j, values)
        logsumexp[i], factor = shift + math.log(total(sums)), 1 / total(sums)
        for j in range(0, whole, LANES):
            store(logits, i, j, load(row, 0, j) * factor)
        store(tail, 0, 0, load(row, 0, whole) * factor)
        for j in range(whole, logits.shape[1]):
            logits[i, j] = tail[j - whole]
