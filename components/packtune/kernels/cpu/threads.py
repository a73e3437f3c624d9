"""Run a kernel on torch's own OpenMP threads.

They keep spinning for a while after each operation, so any second pool, numba's too, would fight them for the
cores.
"""

import ctypes
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

OPENMP = ctypes.CDLL(torch._C.__file__)  # Its symbols include those of the libraries that it links.


def parallel(kernel: Any, tasks: Iterable[Any], *arguments: Any) -> None:
    """Call `kernel(task, *arguments)` for each task, with tensors as arrays. It must release the GIL."""
    arrays = [_array(x) if isinstance(x, torch.Tensor) else x for x in arguments]
    waiting, done, errors = list(tasks), [], []
    queue = iter(waiting)

    def work(_: Any) -> None:
        try:
            done.extend([kernel(task, *arrays) for task in queue])
        except BaseException as error:  # ctypes would only print it.
            errors.append(error)

    OPENMP.GOMP_parallel(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(work), None, torch.get_num_threads(), 0)
    if errors or len(done) < len(waiting):
        raise errors[0] if errors else KeyboardInterrupt


def row_ranges(rows: int) -> list[tuple[int, int, int]]:
    """A task for each thread: its number, and the bounds of its part of the `rows`."""
    count = torch.get_num_threads()
    return [(n, n * rows // count, (n + 1) * rows // count) for n in range(count)]


def _array(tensor: torch.Tensor) -> Any:
    """`Tensor.numpy` would fix the size of the storage for good, and FSDP frees a weight by shrinking it."""
    return np.from_dlpack((tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).detach())
