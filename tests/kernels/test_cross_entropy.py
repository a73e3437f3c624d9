import pytest
import torch
from torch.nn.functional import cross_entropy

from packtune.kernels.cross_entropy import soft_cap, summed_loss, token_log_probs
from packtune.kernels.divergence import Logits, summed_divergence


def results(loss_of, hidden, head):
    hidden, head = hidden.clone().requires_grad_(), head.clone().requires_grad_()
    loss = loss_of(hidden, head)
    return [x.double() for x in (loss, *torch.autograd.grad(loss / 7, (hidden, head)))]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize("confidence", [0, 14, -200], ids=["unsure", "nearly certain", "utterly wrong"])
def test_loss_and_gradients_stay_accurate_however_sure_the_model_is(dtype, tolerance, confidence):
    torch.manual_seed(0)
    head = (torch.randn(5000, 256) / 16).bfloat16().float()
    targets, counts = torch.randint(5000, (40,)), torch.randint(0, 4, (40,))
    hidden = (torch.randn(40, 256) / 4 + confidence * head[targets]).to(dtype)
    if confidence < 0:
        tolerance *= 5  # Large logits are rounded more coarsely.

    def exact(hidden, head):
        return (cross_entropy(hidden @ head.T, targets, reduction="none") * counts).sum()

    found = results(lambda *inputs: summed_loss(*inputs, targets, counts), hidden, head)
    for one, expected in zip(found, results(exact, hidden.double(), head.double()), strict=True):
        assert (one - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("cap", [0.5, 30.0])
def test_soft_capped_logits_give_the_loss_and_gradients_of_the_definition(cap):
    torch.manual_seed(0)
    hidden, head = 3 * torch.randn(40, 32), torch.randn(5000, 32)
    targets, counts = torch.randint(5000, (40,)), torch.randint(0, 4, (40,))

    def exact(hidden, head):
        return (cross_entropy(cap * (hidden @ head.T / cap).tanh(), targets, reduction="none") * counts).sum()

    found = results(lambda *inputs: summed_loss(*inputs, targets, counts, cap), hidden, head)
    for one, expected in zip(found, results(exact, hidden.double(), head.double()), strict=True):
        assert (one - expected).norm() < 1e-5 * expected.norm()


def test_a_frozen_head_gets_no_gradient_work():
    hidden, head = torch.randn(6, 8, requires_grad=True), torch.randn(20, 8)
    with torch.profiler.profile() as profile:
        summed_loss(hidden, head, torch.arange(6), torch.ones(6)).backward()
    assert sum(event.name == "aten::mm" for event in profile.events()) == 2


@pytest.mark.parametrize("cap", [None, 5.0])
@pytest.mark.parametrize(
    ("trained", "keep", "matmuls"), [(True, False, 4), (True, True, 3), (False, False, 2)]
)
def test_log_probs_take_any_gradient_and_need_no_second_logits(monkeypatch, cap, trained, keep, matmuls):
    monkeypatch.setattr("packtune.kernels.cross_entropy.CHUNK_LOGITS", 3000)  # three chunks
    torch.manual_seed(0)
    hidden, head = torch.randn(40, 32, requires_grad=True), torch.randn(200, 32, requires_grad=trained)
    targets, gradient, inputs = torch.randint(200, (40,)), torch.randn(40), (hidden, head)[: 1 + trained]
    expected = -cross_entropy(soft_cap(hidden @ head.T, cap), targets, reduction="none")
    with torch.profiler.profile() as profile:
        found = token_log_probs(hidden, head, targets, cap, keep=keep)
        gradients = torch.autograd.grad(found, inputs, gradient)
    assert sum(event.name in ("aten::mm", "aten::addmm_") for event in profile.events()) == 3 * matmuls
    exact = torch.autograd.grad(expected, inputs, gradient)
    torch.testing.assert_close((found, gradients), (expected, exact), rtol=1e-4, atol=1e-4)
    with torch.no_grad():
        assert token_log_probs(hidden, head, targets, cap).equal(found)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
def test_a_divergence_in_chunks_is_that_of_the_whole_logits(monkeypatch, dtype, tolerance):
    monkeypatch.setattr("packtune.kernels.cross_entropy.CHUNK_LOGITS", 3000)
    monkeypatch.setattr("packtune.kernels.divergence.SLICE_LOGITS", 700)
    torch.manual_seed(0)
    hidden, head = torch.randn(40, 32).to(dtype), torch.randn(208, 32) / 4  # padded beyond the teacher's
    teacher = Logits(torch.randn(40, 16).to(dtype), torch.randn(200, 16) / 4, cap=2.0)
    targets, counts = torch.randint(200, (40,)), torch.randn(40) + 1

    def kl(ours, theirs, _):
        return (theirs.softmax(-1) * (theirs.log_softmax(-1) - ours.log_softmax(-1))).sum(-1)[None]

    def exact(hidden, head):
        theirs = soft_cap(teacher.hidden.double() @ teacher.head.double().T, 2.0)
        return kl(soft_cap(hidden @ head[:200].T, 5.0), theirs, None)[0] @ counts.double()

    def chunked(hidden, head):
        return summed_divergence(Logits(hidden, head, 5.0), teacher, targets, counts, kl)[0]

    with torch.profiler.profile(record_shapes=True) as profile:
        found = results(chunked, hidden, head)
    assert not any([40, 200] in event.input_shapes for event in profile.events())
    for one, expected in zip(found, results(exact, hidden.double(), head.double()), strict=True):
        assert (one - expected).norm() < tolerance * expected.norm()
