"""The throughput meter: what each step did, and how fast."""

import re
import resource
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from packtune.kernels.device import device_name
from packtune.model import PackedModel
from packtune.model.cost import step_flops
from packtune.model.lora import LowRank
from packtune.packing.step import Step
from packtune.training.ranks.world import World
from packtune.training.state import RunState

# Dense bf16 TFLOP/s from the maker's data sheets. The first match wins.
PEAK_TFLOPS = {"H[12]00 NVL": 835, "H100 PCIe": 756, "H[12]00": 989, "B200": 2250, "A100": 312, "L40S": 362}
PEAK_TFLOPS |= {"GH200": 989, "L4": 121, "A10": 125, "RTX 3090": 71, "RTX 4090": 165, "RTX 5090": 210}


def peak_tflops(device_name: str, dtype: torch.dtype) -> float | None:
    exactly = r"\b{}\b(?! (Laptop|D|Ti))"
    known = (peak for name, peak in PEAK_TFLOPS.items() if re.search(exactly.format(name), device_name))
    return next(known, None) if dtype == torch.bfloat16 else None


def peak_memory_gb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


class Meter:
    """Times each step from when it is asked of the loader until `read`."""

    def __init__(self, model: PackedModel, world: World) -> None:
        self.architecture, self.world = model.architecture, world
        pairs = [(m.matrix, m.lora_A) for m in model.modules() if isinstance(m, LowRank)]
        self.adapters = sum(a.shape[-2] * (m.inputs + m.outputs) * m.uses for m, a in pairs if a is not None)
        self.adapters += sum(w.numel() for name, w in model.named_parameters() if "table_lora_A" in name)
        self.peak = peak_tflops(device_name(world.device), model.dtype)
        self.started = self.data_wait = 0.0

    def timed(self, steps: Iterable[Step]) -> Iterator[Step]:
        self.started = time.perf_counter()
        for step in steps:
            self.data_wait = time.perf_counter() - self.started
            yield step
            self.started = time.perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        since = time.perf_counter()
        yield
        self.started += time.perf_counter() - since

    def read(self, step: Step, state: RunState) -> dict[str, float | None]:
        """The counts and speeds of `step`, which led to `state`."""
        seconds = time.perf_counter() - self.started
        tflops = step_flops(self.architecture, step, self.adapters) / seconds / self.world.size / 1e12
        return {
            "epoch": state.epochs,
            "rows": step.rows,
            "microbatches": len(step.packs),
            "split_samples": step.split_samples,
            "valid_tokens": step.valid_tokens,
            "loss_tokens": step.loss_tokens,
            "computed_tokens": step.computed_tokens,
            "total_valid_tokens": state.total_valid_tokens,
            "total_loss_tokens": state.total_loss_tokens,
            "valid_tokens_per_sec": step.valid_tokens / seconds,
            "valid_tokens_per_sec_per_gpu": step.valid_tokens / seconds / self.world.size,
            "step_time": seconds,
            "data_wait": self.data_wait,
            "tflops_per_gpu": tflops,
            "mfu": tflops / self.peak if self.peak else None,
            "peak_memory_gb": peak_memory_gb(self.world.device),
        }
