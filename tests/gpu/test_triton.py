"""What Triton can show without a GPU: that the kernels compute right, and that they compile for one."""

import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from gpu.bench import launches, stand_ins

from packtune.kernels.gpu import fused

pytestmark = pytest.mark.slow

triton = pytest.importorskip("triton")
NAMES = {"gate", "rotate", "softmax", "nf4", "adamw", "by_queries", "by_keys"}
SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}  # the most for one program


@pytest.mark.skipif(torch.cuda.is_available(), reason="they run on the GPU")
def test_the_kernels_match_torch_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).with_name("test_fused.py")]
    result = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout


def compile_launch(capability, name, args, constants):
    """What Triton does at a launch, up to loading the binary."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    kernel, target = (
        getattr(import_module("packtune.kernels.gpu.triton_kernels"), name),
        GPUTarget("cuda", capability, 32),
    )
    backend = make_backend(target)
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*args, **constants)
    options, *source = kernel._pack_args(backend, constants, *bound)
    return triton.compile(ASTSource(kernel, *source), target, vars(options))


@pytest.fixture(scope="module")
def kernels():
    """Each distinct launch of the start-up check, and of steps at real widths."""
    with launches.as_on_a_gpu(counter := launches.Launches()):
        for kernel, _, inputs in fused._cases(launches.META):
            kernel(*inputs)
    found = counter.triton
    steps = [(name, 2, []) for name in ("0.5B", "experts")] + [("delta-net", 4, []), ("wide-heads", 6, [])]
    for name, layers, settings in [*steps, ("8B", 1, ["lora.quantize=nf4"])]:
        config = stand_ins.CONFIGS[name] | {"num_hidden_layers": layers}
        found += [
            each for part in launches.count_step(config, 512, settings).values() for each in part.triton
        ]
    return {
        repr((name, constants, [x for x in args[:-1] if not torch.is_tensor(x)])): (name, args, constants)
        for name, args, constants in found
    }


@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_of_a_step_compile(kernels, capability):
    assert {name for name, *_ in kernels.values()} == NAMES
    for key, launch in kernels.items():
        binary = compile_launch(capability, *launch)
        assert binary.asm["cubin"] and f".target sm_{capability}" in binary.asm["ptx"], key
        assert binary.metadata.shared <= SHARED_BYTES[capability], key
        assert "st.global.v4" in binary.asm["ptx"] or "rotate" in key, key  # 16 bytes at a time


@pytest.mark.skipif(not os.environ.get("PACKTUNE_TEST_INDUCTOR"), reason="takes minutes and a CUDA build")
@pytest.mark.parametrize("capability", ["80", "90"])
@pytest.mark.parametrize(
    "step", ["0.5B optimizer.state=8bit", "0.6B lora.quantize=nf4", "experts", "delta-net", "wide-heads"]
)
def test_inductors_kernels_compile(step, capability):
    command = [sys.executable, Path(__file__).with_name("offline_inductor.py"), capability, *step.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    print(count := int(result.stdout), "kernels")
    assert count > 5
