"""Count the kernels that an uncompiled GPU step launches, and the bytes that they move. It needs no GPU.

    python tools/bench/launches.py 0.5B 0.6B --top 10

The step runs on the meta device, which takes a GPU's branches. An operator that is no view counts as one
launch, which reads each input and writes each output once. The bytes leave out matmuls and flash attention.
"""

import argparse
import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from stand_ins import CONFIGS
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from packtune.config import Config, ConfigWithLora
from packtune.config.load import load_config
from packtune.data import Sample
from packtune.kernels.check import SWITCHES
from packtune.kernels.gpu import fused
from packtune.kernels.nf4 import NF4Matrix
from packtune.model import read_architecture
from packtune.packing import Cost, pack
from packtune.training import build, build_optimizer, clip_gradients, reduce_step
from packtune.training.plan.choose import Plan
from packtune.training.ranks.world import World
from packtune.training.setup import Setup

META = torch.device("meta")
MATMULS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "_grouped_mm", "_varlen_attn", "_varlen_attn_backward"}
MATMULS |= {"triton by_queries", "triton by_keys"}
FREE = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "_unsafe_view"}
OVERWRITE = {"copy_", "fill_", "zero_", "zeros_like", "ones_like", "new_zeros", "new_ones"}  # read no `self`
GATHER = {"index", "index_select", "embedding", "gather"}  # read only what they give
SCATTER = {"index_put_", "index_add_", "index_fill_"}  # touch only what they are given
LAUNCHES = {"_varlen_attn_backward": 3, "rms_norm_backward": 2}


class OnMeta(torch.Generator):
    device = META


class Launches(TorchDispatchMode):
    """The launches and bytes of each operator on the meta device."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.launches, self.bytes = Counter[str](), Counter[str]()
        self.triton: list[tuple[Any, ...]] = []  # each launch's kernel, arguments and constants

    def of(self, work: Callable[[], None]) -> "Launches":
        """A copy that holds only what `work` does."""
        self.launches, self.bytes, self.triton = Counter(), Counter(), []
        work()
        return copy(self)

    def note(self, name: str, *moved: Any) -> None:
        tensors = [x for x in tree_leaves(moved) if isinstance(x, Tensor) and x.is_meta]
        distinct = [
            np.prod([n for n, step in zip(x.shape, x.stride(), strict=True) if step]) for x in tensors
        ]
        self.launches[name] += LAUNCHES.get(name, 1) if tensors else 0
        if name not in MATMULS:
            self.bytes[name] += sum(int(n) * x.itemsize for n, x in zip(distinct, tensors, strict=True))

    def launch(self, kernel: str, _grid: Any, *args: Any, **constants: Any) -> None:
        in_place = {"softmax": args[:1], "adamw": args[:4]}.get(kernel)
        self.note(f"triton {kernel}", args, in_place)
        self.triton.append((kernel, args, constants))

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        if name == "nf4_decode":  # On the meta device the operator would only give a shape.
            with self:
                return (fused.decode_nf4 if fused.usable(META) else fused.plain_nf4)(*args)
        output = function(*args, **kwargs)
        if name == "_fused_adamw_":
            self.note(name, args[:4], args[0], args[2:4])
        elif name in GATHER | SCATTER:
            self.note(name, args[1:], [output if name in GATHER else args[1:]] * 2)
        elif not function.is_view and name not in FREE:
            self.note(name, args[name in OVERWRITE :], output)
        return output


def _quantize(model: Any, _path: str) -> None:
    """Give QLoRA's matrices NF4 parts of the right sizes."""
    for module in filter(lambda module: hasattr(module, "matrix"), model.modules()):
        if module.matrix.name not in model.weights():
            module.quantized = nf4 = NF4Matrix(torch.randn(256, 64))
            nf4.shape, runs = list(model.architecture.shapes[module.matrix.name]), module.matrix.size // 2**14
            shapes = (runs * 2**13,), (256,), (runs, 256), (runs,), ()
            nf4.parts = [x.new_empty(n, device=META) for x, n in zip(nf4.parts, shapes, strict=True)]


@contextmanager
def as_on_a_gpu(counter: Launches) -> Iterator[None]:
    """Pass the start-up checks, which need values, and stand in for the kernels that only CUDA has."""

    class RMSNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, weight: Tensor | None) -> Tensor:
            ctx.save_for_backward(x, weight)
            counter.note("rms_norm", x, x)
            return torch.empty_like(x)

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
            (x, weight), trained = ctx.saved_tensors, ctx.needs_input_grad[1]
            counter.note("rms_norm_backward", grad.contiguous(), [x] * (4 if trained else 2))
            return torch.empty_like(x), torch.empty_like(weight) if trained else None

    def rms_norm(x: Tensor, shape: Any, weight: Any = None, eps: Any = None) -> Any:
        is_eager = x.is_meta and not torch.compiler.is_compiling()
        fused_norm: Any = RMSNorm.apply
        return fused_norm(x.contiguous(), weight) if is_eager else torch.rms_norm(x, shape, weight, eps)

    def backend(_mode: Any, _device: Any, _dtype: Any, size: int, softcap: bool, sinks: bool) -> str:
        return "triton" if size > 256 or softcap or sinks else "torch varlen_attn"

    def addmm(*args: Any, plain: Any = torch.addmm, **options: Any) -> Any:
        if "out_dtype" not in options:
            return plain(*args, **options)
        counter.note("addmm", args)
        return options["out"]

    stand_ins = {
        "torch.addmm": addmm,
        "torch.nn.functional.rms_norm": rms_norm,
        "torch.Tensor.__int__": lambda x: 1 if x.is_meta else int(x.item()),
        "torch.Tensor.tolist": lambda x: [1] * len(x) if x.is_meta else torch._C.TensorBase.tolist(x),
        "packtune.kernels.check.SWITCHES.fused": True,
        "torch.optim.adam._device_dtype_check_for_fused": lambda *_: None,
        "packtune.kernels.attention._first_that_works": backend,
        "packtune.kernels.gpu.fused._passes_check": lambda _: True,
        "packtune.kernels.gpu.fused.launch": counter.launch,
        "packtune.kernels.linear._adds_in_fp32": lambda *_: True,
        "packtune.kernels.recurrent.scan.fla_works": lambda *_: False,
        "packtune.training.build.check_model": lambda _: None,
        "packtune.training.build.load_weights": _quantize,
        "packtune.training.build.init_adapters": lambda *_: None,
    }
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            module, _, key = name.rpartition(".")
            stack.enter_context(patch.object(resolve_name(module), key, stand_in))
        yield


def make_step(config: dict[str, Any], tokens: int, settings: list[str]) -> dict[str, Callable[[], None]]:
    """A microbatch of samples of 256 tokens, all trained, and the update. It needs `as_on_a_gpu`."""
    schema = ConfigWithLora if any(each.startswith("lora.") for each in settings) else Config
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        cfg = load_config(schema, None, [f"model.path={folder}", "data.train=unread", *settings])
        setup = Setup(cfg, World(META), read_architecture(folder), None, None, None)  # type: ignore[arg-type]
    ids = np.random.default_rng(0).integers(config["vocab_size"], size=(tokens // 256, 256), dtype=np.int32)
    packed = pack([Sample(each, np.arange(256) > 0) for each in ids]).to(META)
    SWITCHES.fused, compiled = cfg.train.fused, bool(cfg.train.compile)
    model = build.assemble_model(setup, Plan(torch.bfloat16, cfg.batch, Cost(), 0, compiled, False), [])
    with patch("torch.Generator", lambda _: OnMeta()):
        optimizer = build_optimizer(model, cfg.optimizer, compiled)

    def update() -> None:
        reduce_step([{"loss": torch.ones((), device=META)}], 1, optimizer, (False, False), setup.world)
        clip_gradients(optimizer, 2.0, 1.0)
        optimizer.step()

    return {"microbatch": lambda: (model(packed) / tokens).backward(), "update": update}


def count_step(config: dict[str, Any], tokens: int, settings: list[str]) -> dict[str, Launches]:
    """The counts of a second step, whose microbatch adds to gradients and whose optimizer has its state."""
    with as_on_a_gpu(counter := Launches()):
        parts = make_step(config, tokens, settings)
        with counter:
            return {name: counter.of(work) for name, work in [*parts.items()] * 2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", choices=CONFIGS)
    parser.add_argument("--tokens", type=int, default=8192, help="in the microbatch")
    parser.add_argument("--set", nargs="+", default=[], metavar="key=value", help="as in lora.rank=16")
    parser.add_argument("--top", type=int, default=0, help="also list so many operators, by their bytes")
    args = parser.parse_args()
    for name in args.models:
        for part, count in count_step(CONFIGS[name], args.tokens, args.set).items():
            print(f"{name}, {part}: {count.launches.total():,} launches, {count.bytes.total() / 1e9:.1f} GB")
            for operator, size in count.bytes.most_common(args.top):
                print(f"  {operator:30} {count.launches[operator]:6,} {size / 1e9:8.2f}")


if __name__ == "__main__":
    main()
