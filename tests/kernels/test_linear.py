import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from packtune.kernels.linear import FEWEST_ROWS, ONEDNN_TYPES, _AccumulatingLinear, grouped_linear, linear
from packtune.training.ranks.gradients import sum_gradients_in_fp32


@pytest.fixture(autouse=True, params=["torch", "oneDNN"])
def matmul(request, monkeypatch):
    """Both paths, whichever this CPU would take."""
    if request.param == "oneDNN" and not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    chosen = {*ONEDNN_TYPES, torch.float32} if request.param == "oneDNN" else set()
    monkeypatch.setattr("packtune.kernels.linear.ONEDNN_TYPES", list(chosen))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 5e-3)])
@pytest.mark.parametrize("rows", [0, 1, FEWEST_ROWS - 1, FEWEST_ROWS, 1001])
@pytest.mark.parametrize(("inputs", "outputs"), [(96, 128), (67, 401), (450, 3)])
def test_a_matmul_and_its_gradients_match_float64(dtype, tolerance, rows, inputs, outputs):
    torch.manual_seed(0)
    x, weight, bias, upstream = (
        torch.randn(shape).to(dtype)
        for shape in ((rows, 2 * inputs), (outputs, inputs), outputs, (rows, outputs))
    )

    def results(multiply, dtype):
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in (x, weight, bias)]
        output = multiply(leaves[0][:, :inputs], leaves[1]) + leaves[2]  # Rows that are not contiguous, too.
        return [output, *torch.autograd.grad(output, leaves, upstream.to(dtype))]

    for found, expected in zip(
        results(linear, dtype), results(functional.linear, torch.float64), strict=True
    ):
        assert (found.dtype, found.shape) == (dtype, expected.shape)
        assert (found - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("counts", [[3, 0, 5], [0, 0, 1], [FEWEST_ROWS * 3, 0, 7]], ids=str)
@pytest.mark.parametrize("inputs", [16, 7])
def test_a_grouped_matmul_and_its_gradients_match_one_weight_for_each_token(counts, inputs):
    torch.manual_seed(0)
    x, weight = (torch.randn(shape, requires_grad=True) for shape in ((sum(counts), inputs), (3, 8, inputs)))
    counts, upstream = torch.tensor(counts), torch.randn(len(x), 8)
    each = torch.einsum("ti,toi->to", x, weight.repeat_interleave(counts, dim=0))
    found, expected = (
        [output, *torch.autograd.grad(output, (x, weight), upstream)]
        for output in (grouped_linear(x, weight, counts), each)
    )
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


def test_the_input_is_not_kept_for_a_frozen_weight():
    x, weight, kept = torch.randn(500, 8, requires_grad=True), torch.randn(4, 8), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: kept.append(saved.numel()) or saved, lambda t: t
    ):
        linear(x, weight).sum().backward()
    assert kept == [weight.numel()]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_gpus_linear_sums_microbatches_in_place_also_for_a_weight_that_is_used_twice(checkpointed):
    torch.manual_seed(0)
    weight, inputs = torch.randn(16, 16).bfloat16().requires_grad_(), torch.randn(3, 20, 16).bfloat16()
    sum_gradients_in_fp32(weight)
    exact, given = weight.detach().double().requires_grad_(), []
    weight.register_hook(given.append)

    def twice(x):
        return _AccumulatingLinear.apply(_AccumulatingLinear.apply(x, weight), weight)

    for x in inputs:
        (checkpoint(twice, x, use_reentrant=False) if checkpointed else twice(x)).square().sum().backward()
        (x.double() @ exact.T @ exact.T).square().sum().backward()
    assert (weight.grad - exact.grad).norm() < 0.01 * exact.grad.norm()
    assert sum(each is not None for each in given) == 1  # Autograd saw only the first microbatch's.
