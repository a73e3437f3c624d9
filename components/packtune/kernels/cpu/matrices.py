"""Small fp32 matrices, whose width 32 divides. numba's own array operations are slow on them."""

from typing import Any

import numpy as np

from packtune.kernels.cpu import LANES
from packtune.kernels.cpu.simd import broadcast, jit, load, matmul, store, total

Array = Any


@jit
def gather(x: Array, rows: Array) -> Array:
    """x[rows], filled up with zeros to 32 rows."""
    result = np.empty((LANES, x.shape[1]), np.float32)
    for i in range(LANES):
        for j in range(0, x.shape[1], LANES):
            store(result, i, j, load(x, rows[i], j) if i < len(rows) else broadcast(0))
    return result


@jit
def scatter(target: Array, rows: Array, x: Array) -> None:
    for i in range(len(rows)):
        for j in range(0, x.shape[1], LANES):
            store(target, rows[i], j, load(x, i, j))


@jit
def mm(a: Array, b: Array) -> Array:
    result = np.empty((len(a), b.shape[1]), np.float32)
    matmul(result, a, b, False)
    return result


@jit
def transposed(x: Array) -> Array:
    result = np.empty((x.shape[1], len(x)), x.dtype)
    for i in range(len(x)):
        for j in range(x.shape[1]):
            result[j, i] = x[i, j]
    return result


@jit
def scaled(x: Array, factors: Array) -> Array:
    """With a factor for each row."""
    result = np.empty_like(x)
    for i in range(len(x)):
        for j in range(0, x.shape[1], LANES):
            store(result, i, j, load(x, i, j) * factors[i])
    return result


@jit
def row_dots(a: Array, b: Array) -> Array:
    result = np.empty(len(a), np.float32)
    for i in range(len(a)):
        sums = broadcast(0)
        for j in range(0, a.shape[1], LANES):
            sums = sums + load(a, i, j) * load(b, i, j)
        result[i] = total(sums)
    return result


@jit
def column_dots(a: Array, b: Array) -> Array:
    """For 32 columns."""
    result, sums = np.empty(LANES, np.float32), broadcast(0)
    for i in range(len(a)):
        sums = sums + load(a, i, 0) * load(b, i, 0)
    store(result, 0, 0, sums)
    return result
