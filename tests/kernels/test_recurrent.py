"""The scan and the convolution on trees of samples, against a loop over each sample's tokens."""

import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import prefix_trees, random_samples, sample
from torch.nn.functional import conv1d, normalize

from packtune.kernels.cpu import has_numba
from packtune.kernels.recurrent import CHUNK, convolve, scan
from packtune.kernels.recurrent.layout import make_schedule
from packtune.packing import pack

SCAN = sys.modules[scan.__module__]
RULES = pytest.mark.parametrize("delta", [True, False], ids=["delta", "mamba2"])

NUMBA = pytest.mark.skipif(not has_numba(), reason="needs numba, on x86 Linux")


@st.composite
def long_trees(draw):
    """Samples that fork anywhere in the one before, often within a few tokens of the last fork."""
    sequences, fork = [[]], 0
    for number in range(draw(st.integers(1, 5))):
        fork = draw(st.integers(0, len(sequences[-1])) | st.integers(max(fork - 2, 0), fork + 2))
        length = draw(st.integers(1, 4) | st.sampled_from([CHUNK - 5, CHUNK, CHUNK + 1, 2 * CHUNK + 9]))
        sequences.append(sequences[-1][:fork] + [number] * length)
    return list(map(sample, sequences[1:]))


TREES = prefix_trees() | long_trees()


def one_at_a_time(function, documents, *inputs):
    """Apply `function` to each whole sample, and keep the rows that are its own."""
    rows = torch.arange(len(inputs[0])) if documents.key_rows is None else documents.key_rows
    paths = zip(rows.split(documents.key_lengths), documents.query_lengths, strict=True)
    return torch.cat([function(*(x[path] for x in inputs))[-own:] for path, own in paths])


def token_by_token(q, k, v, log_decay, beta, delta, state=0):
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1)[..., None] for x in (q, k))
    outputs = []
    for query, key, value, decay, strength in zip(q, k, v, log_decay.exp(), beta, strict=True):
        state = decay[:, None, None] * state
        written = value - (key * state).sum(1) if delta else value
        state = state + key * (strength[:, None] * written)[:, None]
        outputs.append((query * state).sum(1))
    return torch.stack(outputs), state


def scan_inputs(tokens, groups=2, speed=0.1, sizes=(5, 3)):
    random = torch.Generator().manual_seed(0)
    q, k = normalize(torch.randn(2, tokens, groups, sizes[0], generator=random), dim=-1)
    rates, beta = torch.rand(2, tokens, 4, generator=random)
    return [q, k, torch.randn(tokens, 4, sizes[1], generator=random), -speed * rates, 2 * beta]


def assert_same_with_gradients(function, reference, inputs):
    def results(function, dtype):
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
        output = function(*leaves)
        upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(dtype)
        return output, *torch.autograd.grad(output, leaves, upstream)

    for found, exact in zip(results(function, torch.float32), results(reference, torch.float64), strict=True):
        assert (found - exact).norm() <= 1e-4 * (1 + exact.norm())


def assert_scans_as_a_loop(function, documents, delta, **shape):
    assert_same_with_gradients(
        lambda *inputs: function(inputs, documents, delta),
        lambda *inputs: one_at_a_time(lambda *x: token_by_token(*x, delta)[0], documents, *inputs),
        scan_inputs(sum(documents.query_lengths), **shape),
    )


@RULES
@settings(max_examples=25)
@given(TREES, st.sampled_from([1, 2, 4]), st.sampled_from([0.01, 1, 30]), st.sampled_from([0, 2**19]))
def test_the_scan_and_its_gradients_are_those_of_a_loop(delta, samples, groups, speed, batch):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SCAN, "CPU_BATCH", batch)  # The smallest batch cuts long samples up.
        assert_scans_as_a_loop(scan, pack(samples, True).documents, delta, groups=groups, speed=speed)


@NUMBA
@RULES
@settings(max_examples=15)
@given(TREES, st.sampled_from([1, 2, 4]), st.sampled_from([0.01, 1, 30]), st.sampled_from([1, 2, 3]))
def test_the_numba_scan_and_its_gradients_are_those_of_a_loop(delta, samples, groups, speed, threads):
    documents, sizes = pack(samples, True).documents, (64, 32) if threads % 2 else (32, 96)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: threads)  # which decides the heads in a task
        patch.setattr(SCAN, "_torch", None)
        assert_scans_as_a_loop(scan, documents, delta, groups=groups, speed=speed, sizes=sizes)


@RULES
@pytest.mark.parametrize("sizes", [(5, 3), (32, 32)])
def test_a_decay_that_forgets_everything_gets_no_gradient(delta, sizes):
    """A_log's gradient is this one times the log-decay, which would magnify any rounding noise."""
    inputs = scan_inputs(70, speed=1000, sizes=sizes)
    log_decay = inputs[3].requires_grad_()
    scan(inputs, pack(random_samples([70])).documents, delta).square().sum().backward()
    assert log_decay.grad[log_decay > -10].any()
    assert log_decay.grad[log_decay < -100].abs().median() < 1e-10


@pytest.mark.parametrize(("delta", "size"), [(True, 32), (False, 32), (True, 24)], ids=str)
@pytest.mark.slow
def test_in_bf16_numba_and_torchs_delta_rule_round_only_their_results(delta, size):
    """numba takes only sizes that 32 divides."""
    if not (delta or (has_numba() and torch.cpu.get_capabilities().get("avx512_bf16"))):
        pytest.skip("needs numba and AVX512-BF16")
    q, k, v, *gates = scan_inputs(150, sizes=(size, size))
    k, documents = normalize(k + 4 * k[0], dim=-1), pack(random_samples([99, 51])).documents  # keys alike

    def results(dtype):
        leaves = [x.requires_grad_() for x in (*(x.bfloat16().to(dtype) for x in (q, k, v)), *gates)]
        output = scan(leaves, documents, delta)
        return output, *torch.autograd.grad(output, leaves, v.flip(0).bfloat16().to(dtype))

    for found, exact in zip(results(torch.bfloat16), results(torch.float32), strict=True):
        assert (found - exact).norm() < 2**-8 * exact.norm()


@given(TREES, st.integers(1, 7), st.booleans())
def test_the_convolution_and_its_gradients_are_torchs_on_each_sample(samples, taps, share):
    documents, random = pack(samples, share).documents, torch.Generator().manual_seed(0)
    shapes = (sum(documents.query_lengths), 3), (3, 1, taps), (3,)

    def reference(x, weight, bias):
        def alone(x):
            return conv1d(x.T, weight, bias, padding=taps - 1, groups=3).T[: len(x)]

        return one_at_a_time(alone, documents, x)

    inputs = [torch.randn(shape, generator=random) for shape in shapes]
    assert_same_with_gradients(lambda *inputs: convolve(*inputs, documents), reference, inputs)


@RULES
@pytest.mark.parametrize("sizes", [(5, 3), (32, 32)])
def test_backward_keeps_only_the_inputs_and_a_state_for_each_fork(delta, sizes):
    def kept_bytes(samples):
        documents, kept = pack(samples, True).documents, {}
        inputs = [x.clone().requires_grad_() for x in scan_inputs(sum(documents.query_lengths), sizes=sizes)]

        def keep(x):
            kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            scan(inputs, documents, delta)
        return sum(kept.values()) - sum(x.nbytes for x in inputs)

    assert kept_bytes([sample([n, 1]) for n in range(300)]) == kept_bytes(random_samples([600])) == 0
    assert kept_bytes([sample([1] * 70 + [n, 1]) for n in range(300)]) == 4 * sizes[0] * sizes[1] * 4


def test_short_samples_are_scanned_together_with_little_padding():
    lengths = [*range(2, 12)] * 30 + [700]
    segments, batches, _ = make_schedule(pack(random_samples(lengths)).documents, 256)
    assert len(batches) < 20
    assert sum(len(batch) * segments[batch[0]].length for batch in batches) < 1.2 * sum(lengths)


def install_fla(monkeypatch, forgets=False):
    """A stand-in with the arguments and shapes of fla-core 0.6's two kernels. Returns the list of calls."""
    calls = []

    def kernel(
        q, k, v, g, beta=None, *, scale, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu
    ):
        assert q.shape[:3] == k.shape[:3] == v.shape[:3] == g.shape and len(q) == 1 and q.dtype == v.dtype
        assert cu_seqlens.equal(cu_seqlens_cpu) and cu_seqlens.dtype == torch.long
        calls.append(bounds := cu_seqlens.tolist())
        inputs = [x[0].float() for x in (q * scale, k, v, g, torch.ones_like(g) if beta is None else beta)]
        states = [0] * (len(bounds) - 1) if initial_state is None or forgets else initial_state
        runs = [
            token_by_token(*(x[first:end] for x in inputs), beta is not None, state)
            for (first, end), state in zip(pairwise(bounds), states, strict=True)
        ]
        outputs, last = zip(*runs, strict=True)
        return torch.cat(outputs)[None].to(v.dtype), torch.stack(last) if output_final_state else None

    for name in ("gated_delta_rule", "simple_gla"):
        monkeypatch.setitem(sys.modules, f"fla.ops.{name}", SimpleNamespace(**{f"chunk_{name}": kernel}))
    return calls


@RULES
def test_fla_gets_one_call_for_each_depth_of_the_tree(monkeypatch, delta):
    calls = install_fla(monkeypatch)
    samples = [sample(ids) for ids in ([1] * 9, [1] * 6 + [2] * 4, [1] * 6 + [2, 3, 3], [4] * 5)]
    assert_scans_as_a_loop(lambda *x: SCAN._scan(*x, SCAN._fla), pack(samples, True).documents, delta)
    assert calls == [[0, 6, 11], [0, 3, 4], [0, 3, 5]]


@RULES
def test_fla_is_used_only_if_it_is_installed_and_right(monkeypatch, delta):
    def works():
        return SCAN.fla_works.__wrapped__(torch.device("cpu"), torch.bfloat16, 16, 8, delta)

    for module in ("gated_delta_rule", "simple_gla"):
        monkeypatch.setitem(sys.modules, f"fla.ops.{module}", None)
    assert not works()
    install_fla(monkeypatch, forgets=True)
    assert not works()
    install_fla(monkeypatch)
    with torch.inference_mode():
        assert works()
