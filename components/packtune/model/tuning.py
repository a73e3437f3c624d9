"""The choices that change speed and not the result, made for the device at hand."""

import os
import shutil
import sysconfig
from pathlib import Path

import torch

from packtune.errors import UserError
from packtune.model.attention import attention_backend
from packtune.model.cost import total_cost
from packtune.model.spec import DecoderSpec
from packtune.model.tiled_attention import KEPT_KEYS

CPU_PACK_TOKENS = 8192
GPU_PACK_TOKENS = 32768
STATE_BYTES = 18  # of a weight: itself, its gradient and two moments in fp32, and a copy in bf16
# Compiling takes about as long as it saves on this many activations: 100,000 tokens of SmolLM2-135M.
COMPILING_PAYS_FROM = 2.5e10


def has_bf16(device: torch.device) -> bool:
    """Whether the device multiplies bf16 in hardware. Emulation is slower than fp32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "bf16" and device.type == "cuda" and not has_bf16(device):
        raise UserError("This GPU has no bf16. Set train.precision to auto or fp32.")
    return (
        torch.bfloat16 if precision == "bf16" or (precision == "auto" and has_bf16(device)) else torch.float32
    )


def memory_per_rank(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return memory // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def default_pack_tokens(spec: DecoderSpec, device: torch.device, dtype: torch.dtype) -> int:
    """Large, since a pass has a cost per weight and computes shared prefixes anew, but well within memory."""
    memory = memory_per_rank(device)
    # Where the whole state would not fit, it must be sharded, frozen or in fewer bits.
    spare = max(memory - STATE_BYTES * spec.parameters, memory // 4)
    tiled = attention_backend(device, dtype, spec.head_size) == "per-document"
    kept_scores = spec.heads * KEPT_KEYS // 2 if tiled else 0
    kept, attending, _ = total_cost(spec)
    token_bytes = (kept + attending * kept_scores) * dtype.itemsize
    most = GPU_PACK_TOKENS if device.type == "cuda" else CPU_PACK_TOKENS
    return min(most, max(256, spare // 3 // token_bytes // 256 * 256))


def has_compiler(device: torch.device) -> bool:
    """Whether torch.compile has what it builds with: Python's headers, and C++ or for a GPU's kernels C."""
    variable, usual = ("CC", "gcc") if device.type == "cuda" else ("CXX", "g++")
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    return header.exists() and shutil.which(os.environ.get(variable, usual)) is not None


def compilation_pays(spec: DecoderSpec, device: torch.device, tokens_left: int) -> bool:
    """Whether compiling can work here, and would win back its own time within the run."""
    if device.type != "cpu" or not has_compiler(device):
        return False
    return tokens_left * total_cost(spec)[0] > COMPILING_PAYS_FROM
