"""The numba kernels, against their definitions in fp32 or float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from plain_attention import branching_documents, reference, results
from tiny import prefix_trees

from packtune.kernels.attention import FALLBACK, FUSED_CPU, attention_backend
from packtune.kernels.cpu import has_cpu_kernels
from packtune.kernels.cross_entropy import softmax_and_logsumexp
from packtune.kernels.linear import int8_linear, linear, linear_plus
from packtune.kernels.tiled_attention import Scoring, tiled_attention
from packtune.model.attention import varlen_attention
from packtune.packing.pack import make_documents, pack
from packtune.packing.prefixes import sort_by_prefix

pytestmark = pytest.mark.skipif(not has_cpu_kernels(), reason="needs AVX-512's bf16 instructions")
BF16 = torch.bfloat16


@pytest.fixture(params=[1, 3], ids="{} threads".format)
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def distance(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30))


def assert_attention_matches(definition, documents, window, heads, size, **scoring):
    def widened(q, k, v, *rest):
        return definition(q.float(), k.float(), v.float(), *rest).to(BF16)

    found, expected = (
        results(attend, documents, window, heads, size, BF16, **scoring)
        for attend in (varlen_attention, widened)
    )
    for one, other in zip(found, expected, strict=True):
        torch.testing.assert_close(one, other, atol=0.02 * max(1, other.abs().max().item()), rtol=0)
        assert (one - other).norm() < 0.01 * other.norm() + 1e-3


def test_only_plain_bf16_attention_is_fused():
    cpu = torch.device("cpu")
    assert attention_backend(cpu, BF16, 96) == FUSED_CPU
    for problem in [(torch.float32, 64), (BF16, 80), (BF16, 64, True), (BF16, 64, False, True)]:
        assert attention_backend(cpu, *problem) == FALLBACK


@given(
    prefix_trees(longest_branch=40),
    st.booleans(),
    st.sampled_from([None, 2, 20]),
    st.sampled_from([(4, 2), (3, 1), (2, 2)]),
)
def test_attention_on_any_tree_of_documents_matches_the_definition(samples, share, window, heads):
    assert_attention_matches(reference, pack(sort_by_prefix(samples), share).documents, window, heads, 32)


@pytest.mark.parametrize("window", [None, 5, 130])
@pytest.mark.parametrize(
    ("heads", "size", "scale"), [((7, 1), 96, None), ((40, 1), 32, 0.5), ((2, 2), 256, None)]
)
def test_attention_over_several_blocks_of_keys_and_pieces(threads, window, heads, size, scale):
    for documents in (branching_documents(), make_documents([500, 1])):
        assert_attention_matches(tiled_attention, documents, window, heads, size, scale=scale)


def test_no_other_document_and_no_later_token_changes_an_output_by_a_bit():
    torch.manual_seed(0)
    qkv, documents = torch.randn(3, 90, 2, 32).to(BF16), make_documents([50, 40])
    changed = qkv.clone()
    changed[:, 21:50] *= 1000
    one, other = (varlen_attention(*x, documents, Scoring()) for x in (qkv, changed))
    assert torch.equal(one[:21], other[:21]) and torch.equal(one[50:], other[50:])


@pytest.mark.parametrize("width", [1, 31, 64, 1967])
def test_softmax_matches_float64_at_any_width(threads, width):
    torch.manual_seed(0)
    logits = (5 * torch.randn(7, width) + torch.tensor([0, 0, 0, 0, 0, 300, -300])[:, None]).to(BF16)
    logits[0, 1:2] = -torch.inf
    probs, logsumexp = softmax_and_logsumexp(logits.clone(), None)
    torch.testing.assert_close(probs.double(), logits.double().softmax(1), atol=1e-25, rtol=2**-8 + 1e-5)
    torch.testing.assert_close(logsumexp.double(), logits.double().logsumexp(1), atol=1e-4, rtol=0)


def linear_problem(tokens=700):
    """As in a real model, tokens differ in their weight, and some channels are far larger than others."""
    torch.manual_seed(0)
    x, weight, upstream = torch.randn(tokens, 256), torch.randn(288, 256), torch.randn(tokens, 288)
    x[:, 3] *= 100
    upstream[:, ::50] *= 30
    upstream *= 1e-6 * torch.randn(tokens, 1).exp()
    upstream[::9] = upstream[:, 7] = weight[11] = x[:, 20] = 0
    return x.to(BF16), weight.to(BF16), upstream.to(BF16)


def linear_results(multiply, x, weight, upstream):
    leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
    output = multiply(*leaves)
    return output, *torch.autograd.grad(output, leaves, upstream)


@pytest.mark.parametrize(("transposed", "outputs"), [(False, 288), (True, 288), (False, 274)])
def test_int8_leaves_the_forward_alone_and_gives_gradients_to_about_a_percent(threads, transposed, outputs):
    x, weight, upstream = linear_problem()
    weight, upstream = weight[:outputs], upstream[:, :outputs]
    weight = weight.T.contiguous().T if transposed else weight
    found, pure = (linear_results(multiply, x, weight, upstream) for multiply in (int8_linear, linear))
    exact = linear_results(torch.nn.functional.linear, x.double(), weight.double(), upstream.double())
    assert torch.equal(found[0], pure[0])
    for n in (1, 2):
        assert distance(pure[n], exact[n]) < distance(found[n], exact[n]) < 0.015
    assert not found[1][::9].any()
    assert max(map(distance, found[1], exact[1])) < 0.03  # for the lightest token too


def test_int8_with_a_frozen_weight_or_compiled_gives_the_same_input_gradient():
    x, weight, upstream = linear_problem()
    expected = linear_results(int8_linear, x, weight, upstream)
    compiled = torch.compile(int8_linear, backend="aot_eager", fullgraph=True, dynamic=True)
    assert all(map(torch.equal, linear_results(compiled, x, weight, upstream), expected))
    assert torch.equal(
        torch.autograd.grad(int8_linear(x.requires_grad_(), weight), x, upstream)[0], expected[1]
    )


@pytest.mark.parametrize("int8", [False, True])
def test_an_adapted_linear_layer_matches_float64_and_uses_int8_only_if_asked(int8):
    x, weight, upstream = linear_problem()
    inputs = x, torch.randn(len(x), 8).to(BF16), 30 * torch.randn(len(weight), 8).to(BF16)

    def results(multiply, dtype):
        leaves = [each.to(dtype, copy=True).requires_grad_() for each in inputs]
        output = multiply(leaves[0], weight.to(dtype), *leaves[1:])
        return output.detach(), *torch.autograd.grad(output, leaves, upstream.to(dtype))

    found = results(lambda *given: linear_plus(*given, int8), BF16)
    exact = results(lambda x, weight, narrow, up: x @ weight.T + narrow @ up.T, torch.float64)
    assert max(map(distance, found, exact)) < 0.015
    assert torch.equal(found[1], linear_results(int8_linear if int8 else linear, x, weight, upstream)[1])


def test_int8_gives_zeros_for_zeros():
    x, weight, upstream = linear_problem()
    assert not any(grad.any() for grad in linear_results(int8_linear, x, weight, 0 * upstream)[1:])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("operand", [0, 2], ids=["input", "gradient"])
def test_int8_does_not_hide_what_is_not_finite(bad, operand):
    problem = linear_problem()
    lightest = problem[2].float().norm(dim=1).argsort()[100]
    problem[operand][lightest, 5] = bad
    assert not linear_results(int8_linear, *problem)[2].isfinite().all()


def test_a_kernels_error_reaches_the_caller(threads):
    from packtune.kernels.cpu.threads import parallel

    with pytest.raises(ZeroDivisionError):
        parallel(lambda task: 1 / task, [2, 1, 0, 3])
