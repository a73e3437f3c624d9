from functools import partial

import pytest
import tiny
import torch
from model.helpers import lora_model, with_input_gradient

from packtune.errors import UserError
from packtune.kernels.float8 import float8_linear
from packtune.model import read_architecture
from packtune.model.packed import compile_layers
from packtune.model.weights import load_model
from packtune.packing.pack import filler, pack
from packtune.training.setup import _check_float8


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    return str(tiny.write_model(tmp_path_factory.mktemp("qwen"), "qwen2"))


def use_float8(model, emulate):
    for matrix in model.architecture.matrices:
        model.get_submodule(matrix.module).matmul = float8_linear(emulate)


def gradient(model, lengths=(30, 7)):
    model.zero_grad()
    model(pack(tiny.random_samples(lengths))).backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])


def gap(result, reference):
    return (result - reference).norm() / reference.norm()


@pytest.mark.parametrize("load", [load_model, partial(lora_model, moved=False)])
def test_every_product_of_a_layer_runs_in_float8_in_shapes_that_a_gpu_takes(biased, load, monkeypatch):
    calls, scaled_mm = [], torch._scaled_mm
    monkeypatch.setattr(
        torch, "_scaled_mm", lambda *pair, **rest: calls.append(pair) or scaled_mm(*pair, **rest)
    )
    model = with_input_gradient(load(biased))
    exact = gradient(model)
    use_float8(model, emulate=False)
    rounded = gradient(model)
    assert len(calls) == 3 * 7 * len(model.decoder_layers)
    assert all(a.itemsize == b.itemsize == 1 and b.shape[0] % 16 == b.shape[1] % 16 == 0 for a, b in calls)
    assert 0.01 < gap(rounded, exact) < 0.25
    use_float8(model, emulate=True)
    assert gap(gradient(model), rounded) < 0.02


@pytest.mark.slow
def test_compiled_layers_keep_float8_for_packs_of_any_length(biased, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    torch.compiler.reset()
    eager, compiled = load_model(biased), load_model(biased)
    for model in (eager, compiled):
        use_float8(model, emulate=True)
    compile_layers(compiled)
    gradient(compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        for lengths in [(30, 7), (64,), (9, 100, 3)]:
            assert gap(gradient(compiled, lengths), gradient(eager, lengths)) < 1e-3
    torch.compiler.reset()


def test_filler_gives_zero_gradients(biased):
    model = load_model(biased)
    use_float8(model, emulate=True)
    model(filler()).backward()
    assert not any(weight.grad.any() for weight in model.parameters())


def test_a_gpu_without_float8_is_refused(biased, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    _check_float8(read_architecture(biased), torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    with pytest.raises(UserError, match="no float8"):
        _check_float8(read_architecture(biased), torch.device("cuda"))
