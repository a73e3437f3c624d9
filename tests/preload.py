"""What the server of `training.jobs` does once, so that the processes that it forks start at once."""

import gc
import importlib

from packtune.data.store.describe import hash_data_package
from packtune.kernels.cpu import has_numba
from packtune.kernels.quiet import import_torchao, quietly
from packtune.model import read_architecture
from packtune.model.weights.layout import group_keys
from packtune.shipped import ROOT

MODULES = """pytest torch._dynamo torch.distributed.checkpoint torch.distributed.fsdp
torch.distributed.pipelining packtune.commands.cli packtune.commands.validate packtune.training
packtune.data.tokens.spm transformers.generation pyarrow.parquet numpy.ma training.jobs"""

with quietly():
    for name in MODULES.split():
        importlib.import_module(name)
    import_torchao()
hash_data_package()
group_keys(read_architecture(str(ROOT / "configs/tiny_llama")).network, [])
if has_numba():
    from numba.core.registry import cpu_target

    importlib.import_module("packtune.kernels.cpu.simd")
    cpu_target.target_context.refresh()
gc.freeze()  # A collection in a fork would copy every page of the server's objects.
