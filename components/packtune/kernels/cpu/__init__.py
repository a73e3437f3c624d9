"""Kernels in numba for x86 CPUs. Each has a plain version as its reference.

Their modules are imported at first use, since numba takes a while to load.
"""

import sys
from functools import cache
from importlib.util import find_spec

import torch

LANES = 32  # floats in a vector; the kernels take widths that this divides


@cache
def has_numba() -> bool:
    """Whether numba's kernels can run here, on torch's threads."""
    if not (torch.cpu.get_capabilities().get("avx2") and sys.platform == "linux" and find_spec("numba")):
        return False
    from packtune.kernels.cpu.threads import OPENMP

    return hasattr(OPENMP, "GOMP_parallel") and torch.backends.mkldnn.is_available()


@cache
def has_cpu_kernels() -> bool:
    """Those for bf16 and int8. With AMX, oneDNN's bf16 has several times the rate of their instructions."""
    features = torch.cpu.get_capabilities()
    fits = features.get("avx512_bf16") and features.get("avx512_vnni") and not features.get("amx_bf16")
    return bool(fits and has_numba() and torch.ops.mkldnn._is_mkldnn_bf16_supported())
