"""What the device at hand can do, and compiling for it."""

import logging
import os
import shutil
import sysconfig
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from packtune.errors import UserError
from packtune.kernels.check import cause_of, going_on_without

NVIDIA_FILES = ("dev/nvidia[0-9]*", "usr/lib/wsl/lib/nvidia-smi")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def require_visible_gpu() -> None:
    """Where torch finds no GPU: refuse to train on the CPU if there is an NVIDIA card that was not hidden."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not hidden and any(any(Path("/").glob(pattern)) for pattern in NVIDIA_FILES):
        start_gpu(0)


def start_gpu(index: int) -> None:
    """Make it the current device, and run a first kernel on it."""
    try:
        torch.cuda.init()
        torch.cuda.set_device(index)
        torch.ones(1, device="cuda").item()
    except (AssertionError, RuntimeError) as error:
        raise UserError(
            f"This machine has an NVIDIA GPU, but torch {torch.__version__} cannot use it. Install a build "
            "of torch for this GPU and for the CUDA version that nvidia-smi shows (pytorch.org/get-started), "
            f"or a newer driver. To use the CPU, set CUDA_VISIBLE_DEVICES=-1. torch says: {error}"
        ) from None
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        try:  # Packs vary in size, which would fragment segments of a fixed size.
            torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
            torch.cuda.empty_cache()
            torch.ones(1, device="cuda").item()
        except RuntimeError as error:  # Some virtual GPUs cannot map memory.
            torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
            going_on_without("expandable segments", cause_of(error))


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """The values that this rank holds, without the cost of DTensor's `to_local`."""
    return getattr(tensor, "_local_tensor", tensor).detach()


def has_bf16(device: torch.device) -> bool:
    """Whether the device multiplies bf16 in hardware. Emulation is slower than fp32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    present = any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))
    return present and torch.ops.mkldnn._is_mkldnn_bf16_supported()  # ONEDNN_MAX_CPU_ISA can forbid them.


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "bf16" and device.type == "cuda" and not has_bf16(device):
        raise UserError("This GPU has no bf16. Set train.precision to auto or fp32.")
    bf16 = precision == "bf16" or (precision == "auto" and has_bf16(device))
    return torch.bfloat16 if bf16 else torch.float32


def has_compiler(device: torch.device) -> bool:
    """Whether torch.compile has what it builds with: Python's headers, and C++ or else C and Triton."""
    variable, usual = ("CC", "gcc") if device.type == "cuda" else ("CXX", "g++")
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    on_gpu = device.type == "cuda"
    if on_gpu and not (find_spec("triton") and torch.cuda.get_device_capability(device)[0] >= 8):
        return False  # Triton supports no older GPU.
    return os.access(header, os.R_OK) and shutil.which(os.environ.get(variable, usual)) is not None


def survive_compile_errors() -> None:
    """From here on, what fails to compile runs uncompiled, after one line that says why."""
    torch._dynamo.config.suppress_errors = True
    torch._functorch.config.force_non_lazy_backward_lowering = True  # or backward could fail later, uncaught
    logging.getLogger("torch._dynamo.convert_frame").addFilter(_shorten_compile_error)


def _shorten_compile_error(record: logging.LogRecord) -> bool:
    if error := record.exc_info and record.exc_info[1]:
        going_on_without("compiling", cause_of(getattr(error, "inner_exception", error)))
    return not error


def compile_for_any_length(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    torch._dynamo.config.recompile_limit = 64  # Past the limit a layer would run uncompiled.
    # This fusion is chosen by three thresholds on the tokens, and crossing any would compile the layer again.
    return torch.compile(function, dynamic=True, options=options | {"triton.mix_order_reduction": False})


def compile_layer(forward: Callable[..., Any], trained: bool) -> Callable[..., Any]:
    graphs = compile_for_any_length(forward)

    def run(x: torch.Tensor, *args: Any, **others: Any) -> Any:
        if x.shape[1] < 2:  # One token would need a graph of its own.
            return forward(x, *args, **others)
        if trained and not torch.is_grad_enabled():
            # So would evaluation. That graph would also round otherwise, and DPO's reference must not.
            with torch.enable_grad():
                return tree_map_only(torch.Tensor, torch.Tensor.detach, run(x.detach(), *args, **others))
        # And so would each way of being a view, and LoRA's first layer, whose input needs no gradient.
        x = torch.ops.aten._unsafe_view(x, x.shape)
        x = x.requires_grad_().clone() if trained and not x.requires_grad else x
        torch._dynamo.mark_static(x, x.ndim - 1)  # Triton reads rows of a known width in wider loads.
        return graphs(x, *args, **others)

    return run
