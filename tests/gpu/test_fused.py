"""The Triton kernels against torch: on a GPU, or in Triton's interpreter, which test_triton.py starts."""

import os

import pytest
import torch
from families import small_model
from gpu.test_device import assert_near, branching_samples, update
from plain_attention import branching_documents, reference
from plain_attention import results as attention_results
from torch.nn import functional

from packtune.config.training import OptimizerConfig
from packtune.kernels.attention import KERNELS
from packtune.kernels.check import SWITCHES, fault
from packtune.kernels.gpu import fused
from packtune.kernels.nf4 import NF4Matrix
from packtune.kernels.quiet import import_torchao
from packtune.model import load_model
from packtune.model.fused import fuse_layers
from packtune.model.weights.masters import fill, keep_master, read_rows
from packtune.packing import pack
from packtune.training import build_optimizer, clip_gradients

GPU = torch.cuda.is_available()
pytestmark = pytest.mark.skipif(not (GPU or os.environ.get("TRITON_INTERPRET")), reason="needs a GPU")
DTYPES = pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.01)])


@pytest.fixture(autouse=True)
def on_any_device(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(fused, "wanted", lambda _: SWITCHES.fused)
    monkeypatch.setattr(fused, "_passes_check", lambda _: True)


def results(function, inputs, device="cpu", dtype=torch.float64):
    inputs = [x.to(device, dtype, copy=True).requires_grad_() for x in inputs]
    output = function(*inputs)
    upstream = torch.arange(output.numel()).cos().view(output.shape[::-1]).to(output)
    gradients = torch.autograd.grad(output, inputs, upstream.permute(*range(output.ndim)[::-1]))
    return [x.detach().cpu().double() for x in (output, *gradients)]


def test_the_start_up_check_passes(device):
    assert not any(faults := [fault(*case) for case in fused._cases(device)]), faults


@DTYPES
@pytest.mark.parametrize("shape", [(1, 7, 2 * 300), (5, 3, 2 * 24), (1, 2)])
def test_gates_match_torch_on_the_halves_of_one_matrix(device, shape, dtype, tolerance):
    def gelu(x):
        return functional.gelu(x, approximate="tanh")

    both = 3 * torch.randn(shape).bfloat16()
    both[..., 3:5] = torch.tensor([-200.0, 200])[: shape[-1] - 2]
    for curve, activation in ((fused.SILU, functional.silu), (fused.GELU_TANH, gelu)):
        found = results(lambda x, curve=curve: fused.gate(*x.chunk(2, -1), curve), [both], device, dtype)
        expected = results(lambda x, f=activation: f(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1], [both])
        assert_near(found, expected, tolerance)


@DTYPES
@pytest.mark.parametrize(
    ("heads", "size", "rotated", "head_dim"), [(7, 64, 64, 1), (2, 40, 12, 1), (1, 8, 8, 2)]
)
def test_rotating_matches_transformers(device, heads, size, rotated, head_dim, dtype, tolerance):
    from transformers.models.phi3.modeling_phi3 import apply_rotary_pos_emb

    wide, (cos, sin) = (
        torch.randn(1, 19, heads, 2 * size).bfloat16(),
        torch.randn(2, 1, 19, rotated).bfloat16(),
    )

    def with_(rotate):
        return lambda x: rotate(x[..., size:].transpose(2, head_dim), cos.to(x), sin.to(x), head_dim)

    expected = results(with_(lambda x, *rest: apply_rotary_pos_emb(x, x, *rest)[0]), [wide])
    assert_near(results(with_(fused.rotate), [wide], device, dtype), expected, tolerance)


@DTYPES
@pytest.mark.parametrize(("width", "cap"), [(20_001, None), (8193, None), (50, 30.0)])
def test_the_softmax_matches_torch_beside_a_masked_target(device, width, cap, dtype, tolerance):
    logits = (4 * torch.randn(3, width) - torch.tensor([[0], [0], [0 if cap else 100]])).bfloat16().double()
    logits[0, -1] = logits[1, 0] = -torch.inf
    slope = (1 - (logits / cap) ** 2).clamp(min=0) if cap else 1
    probs, logsumexp = fused.softmax_and_logsumexp(logits.to(device, dtype), cap)
    torch.testing.assert_close(probs.cpu().double(), logits.softmax(1) * slope, atol=0, rtol=3 * tolerance)
    torch.testing.assert_close(logsumexp.cpu(), logits.logsumexp(1).float())


@pytest.mark.parametrize(
    ("window", "heads", "size", "options"),
    [
        (None, (7, 1), 64, {}),
        (50, (4, 2), 40, {"softcap": 2.0, "scale": 0.3}),
        (None, (4, 2), 16, {"sinks": True}),
        (20, (2, 2), 512, {}),
    ],
)
def test_attention_matches_the_definition(device, window, heads, size, options):
    """The interpreter cannot multiply matrices of bf16."""
    dtype, tolerance = (torch.bfloat16, 0.02) if GPU else (torch.float32, 1e-5)
    problem = branching_documents(), window, heads, size
    found = attention_results(KERNELS["triton"], *problem, dtype, device, **options)
    assert_near(found, attention_results(reference, *problem, **options), tolerance)


@pytest.mark.parametrize(("shape", "blocks"), [((128, 256), (64, 256)), ((3, 20, 24), (32, 1))])
def test_nf4_decodes_as_torchao_does(device, shape, blocks):
    weight = torch.randn(shape)
    expected = import_torchao().quantization.to_nf4(weight.flatten(0, -2), *blocks).get_original_weight()
    matrix = NF4Matrix(weight)
    matrix.parts = [part.to(device) for part in matrix.parts]
    torch.testing.assert_close(matrix.decoded().cpu(), expected.view(shape))
    torch.testing.assert_close(matrix.decoded(torch.bfloat16).cpu(), expected.view(shape).bfloat16())


def test_masters_follow_torchs_adamw_in_fp32_even_if_one_skips_a_step(device):
    plain = [torch.randn(shape).requires_grad_() for shape in ((50, 33), (70,), (2, 3, 16))]
    narrow = [x.detach().to(device, torch.bfloat16).requires_grad_() for x in plain]
    for weight, values in zip(narrow, plain, strict=True):
        keep_master("weight", weight)
        fill("weight", weight, values.detach())
    ours = build_optimizer([{"params": narrow}], OptimizerConfig(lr=1e-3, weight_decay=0.1), False)
    theirs = torch.optim.AdamW(plain, lr=1e-3, weight_decay=0.1)
    for step, excess in enumerate([1, 4, 1, 2]):
        for one, other in zip(narrow, plain, strict=True):
            gradient = torch.randn_like(other) * 10.0**-step
            skips = step == 1 and one.ndim == 1
            one.grad, other.grad = (None, None) if skips else (gradient.to(device), gradient / excess)
        clip_gradients(ours, excess, 1.0)
        ours.step()
        theirs.step()
    assert sorted(ours.counts.values()) == sorted(int(x["step"]) for x in ours.state.values()) == [3, 4, 4]
    for one, other in zip(narrow, plain, strict=True):
        master = read_rows(one, slice(None)).view(one.shape)
        torch.testing.assert_close(master.cpu(), other.detach(), atol=1e-7, rtol=5e-7)
        fill("weight", again := one.detach().clone(), master)  # An export rounds to the same weights.
        assert again.equal(one)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gemma4_text", "qwen3_5_text", "phi3"])
def test_a_fused_and_checkpointed_model_gives_the_plain_update(device, model_type, tmp_path):
    small_model(model_type, max_position_embeddings=512).save_pretrained(tmp_path)
    model, packs = load_model(str(tmp_path), torch.float32, device), [pack(branching_samples()[:1])]
    expected = update(model, packs)
    fuse_layers(model)
    model.checkpoint_layers = 2
    assert_near(update(model, packs), expected, 1e-3)
