"""A linear layer's two backward matmuls in int8, which has twice the rate of bf16.

The output's gradient is quantized once for both, with a scale for each token. Three things keep the error
below bf16's own. The few tokens that hold most of the gradient stay in bf16. The gradient's columns are
balanced against the weight's rows. A Hadamard rotation of each 32 columns spreads what outliers are left.
"""

from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from packtune.kernels.cpu import LANES
from packtune.kernels.cpu.simd import (
    broadcast,
    hadamard,
    jit,
    largest_magnitude,
    load,
    max_magnitude,
    store,
    total,
)
from packtune.kernels.cpu.threads import parallel, row_ranges

BF16_SHARE = 1 / 8  # of the tokens
TINY = np.float32(1e-30)  # in place of a scale of 0
HADAMARD = reduce(torch.kron, [torch.tensor([[1, 1], [1, -1]], dtype=torch.bfloat16, device="cpu")] * 5)
Array = Any  # numpy's operations on short vectors take less time than torch's.
RowRange = tuple[int, int, int]


@np.errstate(all="ignore")  # What is not finite reaches the result, and stops the run there.
def int8_gradients(gradient: Tensor, x: Tensor | None, weight: Tensor) -> list[Tensor]:
    """The gradient of the input of x W^T and, given x, that of W. 32 must divide the width of W."""
    if spare := -len(weight) % LANES:
        x_grad, *others = int8_gradients(pad(gradient, (0, spare)), x, pad(weight, (0, 0, 0, spare)))
        return [x_grad, *(weight_grad[:-spare] for weight_grad in others)]
    gradient, weight, outputs = gradient.contiguous(), weight.contiguous(), np.arange(len(weight))
    by_token, count = _squares(gradient, np.arange(len(gradient)))[0], round(BF16_SHARE * len(gradient))
    light, heavy = map(np.sort, np.split(by_token.argpartition(-count), [-count]))
    ratios = _squares(gradient, light[::4].copy())[1] ** 0.25 / _squares(weight, outputs)[0] ** 0.25
    middle = np.partition(ratios, len(ratios) // 2)[len(ratios) // 2]
    balance = torch.from_numpy((ratios / middle).clip(1 / 16, 16)).bfloat16()  # Some may be all zeros.
    rotation, blocks = HADAMARD * balance.view(-1, 1, LANES), (-1, LANES, weight.shape[1])

    codes, scales = torch.empty(len(light), len(weight), dtype=torch.int8), np.empty(len(light), np.float32)
    factors = 1 / (LANES * balance.float())
    parallel(_quantize_rotated, row_ranges(len(light)), gradient, light, factors, codes, scales)
    rows, ones = torch.from_numpy(heavy), np.ones(len(weight), np.float32)
    exact = gradient.index_select(0, rows)
    x_grad = gradient.new_empty(len(gradient), weight.shape[1]).index_copy_(0, rows, exact @ weight)
    rotated = torch.bmm(rotation, weight.view(blocks)).view_as(weight)
    _multiply(x_grad, light, scales, codes, ones, rotated, outputs)
    if x is None:
        return [x_grad]
    _multiply(rotated, outputs, ones, codes.T, scales, x.contiguous(), light)
    weight_grad = exact.T @ x.index_select(0, rows)
    weight_grad.view(blocks).baddbmm_(rotation.mT, rotated.view(blocks))
    return [x_grad, weight_grad]


def _multiply(
    out: Tensor, out_rows: Array, scales: Array, codes: Tensor, factors: Array, x: Tensor, rows: Array
) -> None:
    """out[out_rows] = diag(scales) codes diag(factors) x[rows], with a scale for each column of x."""
    tasks, right = row_ranges(len(rows)), torch.empty(len(rows), x.shape[1], dtype=torch.int8)
    maxima = np.full((len(tasks), x.shape[1]), TINY)
    parallel(_column_maxima, tasks, x, rows, factors, maxima)
    column_scales = maxima.max(axis=0) / 127
    parallel(_rescale, tasks, right, np.arange(len(rows)), x, rows, factors, 1 / column_scales)
    sums, every = torch._int_mm(codes, right), np.arange(len(codes))
    parallel(_rescale, row_ranges(len(sums)), out, out_rows, sums, every, scales, column_scales)


def _squares(x: Tensor, rows: Array) -> tuple[Array, Array]:
    """The sum of squares of each row and of each column of x[rows]."""
    tasks = row_ranges(len(rows))
    by_row, by_column = np.empty(len(rows), np.float32), np.full((len(tasks), x.shape[1]), TINY)
    parallel(_add_squares, tasks, x, rows, by_row, by_column)
    return by_row, by_column.sum(axis=0)


@jit
def _add_squares(task: RowRange, x: Array, rows: Array, by_row: Array, by_column: Array) -> None:
    for i in range(task[1], task[2]):
        row, sums = rows[i], broadcast(TINY)
        for j in range(0, x.shape[1], LANES):
            squares = load(x, row, j) * load(x, row, j)
            sums = sums + squares
            store(by_column, task[0], j, load(by_column, task[0], j) + squares)
        by_row[i] = total(sums)


@jit
def _column_maxima(task: RowRange, x: Array, rows: Array, factors: Array, maxima: Array) -> None:
    for i in range(task[1], task[2]):
        row, factor = rows[i], factors[i]
        for j in range(0, x.shape[1], LANES):
            store(maxima, task[0], j, max_magnitude(load(maxima, task[0], j), load(x, row, j) * factor))


@jit
def _quantize_rotated(
    task: RowRange, x: Array, rows: Array, factors: Array, codes: Array, scales: Array
) -> None:
    rotated = np.empty(x.shape[1], np.float32)
    for i in range(task[1], task[2]):
        row, largest = rows[i], broadcast(TINY)
        for j in range(0, x.shape[1], LANES):
            values = hadamard(load(x, row, j) * load(factors, 0, j))
            largest = max_magnitude(largest, values)
            store(rotated, 0, j, values)
        scales[i] = largest_magnitude(largest) / 127
        factor = 1 / scales[i]
        for j in range(0, x.shape[1], LANES):
            store(codes, i, j, load(rotated, 0, j) * factor)


@jit
def _rescale(task: RowRange, *arrays: Array) -> None:
    """out[out_rows] = diag(row_factors) x[rows] diag(column_factors), rounded to the dtype of `out`."""
    out, out_rows, x, rows, row_factors, column_factors = arrays
    for i in range(task[1], task[2]):
        target, row, factor = out_rows[i], rows[i], row_factors[i]
        for j in range(0, x.shape[1], LANES):
            store(out, target, j, load(x, row, j) * factor * load(column_factors, 0, j))
