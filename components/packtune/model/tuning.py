"""The choices that change speed and not the result, made for the device at hand."""

import os
import shutil

import torch

from packtune.errors import UserError
from packtune.model.cost import activations_per_token
from packtune.model.spec import DecoderSpec

CPU_PACK_TOKENS = 4096
GPU_PACK_TOKENS = 32768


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


def default_pack_tokens(spec: DecoderSpec, device: torch.device) -> int:
    """Large enough to spread the cost that each pass has per weight, and within a quarter of the memory."""
    if device.type == "cuda":
        memory, most = torch.cuda.get_device_properties(device).total_memory, GPU_PACK_TOKENS
    else:
        memory, most = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), CPU_PACK_TOKENS
    token_bytes = spec.layers * activations_per_token(spec) * (2 if has_bf16(device) else 4)
    return int(min(most, max(256, memory // 4 // token_bytes // 256 * 256)))


def compilation_pays(spec: DecoderSpec, device: torch.device, dtype: torch.dtype, tokens_left: int) -> bool:
    """Whether compiling can work here, and would win back its own time within the run."""
    if device.type != "cpu" or not shutil.which(os.environ.get("CXX", "g++")):
        return False
    return tokens_left * spec.layers * activations_per_token(spec) > 1e11
