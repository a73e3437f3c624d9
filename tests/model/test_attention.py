import sys
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import prefix_trees, random_samples, sample

from packtune.model import attention, tiled_attention
from packtune.model.attention import KERNELS, attention_backend, passes_check, varlen_attention
from packtune.packing.pack import make_documents, pack
from packtune.packing.prefixes import sort_by_prefix

CPU = torch.device("cpu")


def plain(q, k, v, query_bounds, key_bounds, left):
    """Attention from its definition. A query sees `left` keys before its own; -1 is all."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    rows = []
    for d in range(len(query_bounds) - 1):
        for row in range(query_bounds[d], query_bounds[d + 1]):
            own = key_bounds[d + 1] - (query_bounds[d + 1] - row)
            seen = slice(key_bounds[d] if left < 0 else max(key_bounds[d], own - left), own + 1)
            weights = (torch.einsum("hd,khd->hk", q[row], k[seen]) / q.shape[2] ** 0.5).softmax(dim=-1)
            rows.append(torch.einsum("hk,khd->hd", weights, v[seen]))
    return torch.stack(rows)


def reference(q, k, v, documents, window):
    rows = slice(None) if documents.key_rows is None else documents.key_rows
    bounds = documents.query_bounds.tolist(), documents.key_bounds.tolist()
    return plain(q, k[rows], v[rows], *bounds, window - 1 if window else -1)


def results(attend, documents, window, heads=(4, 2), size=8, dtype=torch.float32, device=CPU):
    random = torch.Generator().manual_seed(0)
    shapes = [(sum(documents.query_lengths), n, size) for n in (heads[0], heads[1], heads[1], heads[0])]
    *qkv, upstream = (
        torch.randn(shape, generator=random).to(device, dtype).requires_grad_() for shape in shapes
    )
    output = attend(*qkv, documents.to(device), window)
    return [x.float().cpu() for x in (output, *torch.autograd.grad(output, qkv, upstream))]


def branching_documents():
    trunk = random_samples([150])[0].input_ids.tolist()
    samples = [
        sample(trunk),
        sample([*trunk[:70], *[1] * 45]),
        sample(trunk[:9]),
        *random_samples([2, 33, 40], 1),
    ]
    return pack(sort_by_prefix(samples), share_prefixes=True).documents


@given(
    prefix_trees(longest_branch=25),
    st.booleans(),
    st.sampled_from([None, 1, 3, 20]),
    st.sampled_from([(4, 2), (3, 1), (2, 2)]),
    st.sampled_from([1, 4, 32]),
)
def test_any_tree_of_documents_matches_the_definition_in_any_tiles(samples, share, window, heads, align):
    documents = pack(sort_by_prefix(samples), share).documents
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"ALIGN": align, "CALL_SCORES": 40, "TILE_SCORES": 500, "KEPT_KEYS": 12}.items():
            patch.setattr(tiled_attention, name, value)
        found = results(varlen_attention, documents, window, heads)
    torch.testing.assert_close(found, results(reference, documents, window, heads), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_each_installed_backend_matches_the_definition_in_bf16(device, backend, window):
    if not torch.cuda.is_available() if device == "cuda" else backend != "per-document":
        pytest.skip("needs a GPU")
    if backend == "flash-attn":
        pytest.importorskip("flash_attn")
    documents = branching_documents()
    found = results(KERNELS[backend], documents, window, size=64, dtype=torch.bfloat16, device=device)
    for one, expected in zip(found, results(reference, documents, window, size=64), strict=True):
        assert (one - expected).norm() < 0.015 * expected.norm()


def test_what_is_kept_for_backward_grows_linearly_with_length():
    def kept_bytes(length):
        sizes = []
        qkv = [torch.randn(length, 1, 16, requires_grad=True) for _ in range(3)]
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            varlen_attention(*qkv, make_documents([length]))
        return sum(sizes)

    short, middle, long = (kept_bytes(length) for length in (2048, 4096, 6144))
    assert long - middle == middle - short == 3 * 2048 * 16 * 4


def install_flash_attn(monkeypatch, aligned_with_last_keys=True):
    """A stand-in with the signature and conventions of flash-attn 2."""

    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1),
        softcap=0.0, alibi_slopes=None, deterministic=False,
    ):  # fmt: skip
        assert causal
        assert (max_seqlen_q, max_seqlen_k) == (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max())
        key_bounds = cu_seqlens_k if aligned_with_last_keys else cu_seqlens_q
        return plain(q, k, v, cu_seqlens_q.tolist(), key_bounds.tolist(), window_size[0])

    module = types.SimpleNamespace(flash_attn_varlen_func=flash_attn_varlen_func)
    monkeypatch.setitem(sys.modules, "flash_attn", module)


@pytest.mark.parametrize("correct", [True, False])
def test_flash_attn_is_used_only_if_it_gives_the_right_answer(monkeypatch, correct):
    install_flash_attn(monkeypatch, aligned_with_last_keys=correct)
    with torch.no_grad():
        assert passes_check(KERNELS["flash-attn"], CPU, torch.bfloat16, 64) == correct


def test_a_flash_attn_that_does_not_import_fails_the_check(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    assert not passes_check(KERNELS["flash-attn"], CPU, torch.bfloat16, 64)


def test_torch_varlen_attn_is_called_as_it_expects(monkeypatch):
    # The real function checks its arguments and gives shapes on meta tensors, without a GPU.
    documents = branching_documents().to("meta")
    q, k, v = (torch.empty(sum(documents.query_lengths), n, 64, device="meta").bfloat16() for n in (4, 2, 2))
    assert KERNELS["torch varlen_attn"](q, k, v, documents, 8).shape == q.shape

    def stand_in(q, k, v, query_bounds, key_bounds, max_q, max_k, window_size):
        assert window_size[1] == 0 and q.shape[2] % 8 == 0
        return plain(q, k, v, query_bounds.tolist(), key_bounds.tolist(), window_size[0])

    monkeypatch.setattr(attention, "_varlen_attn", lambda: stand_in)
    assert passes_check(KERNELS["torch varlen_attn"], CPU, torch.bfloat16, 64)
    assert not passes_check(KERNELS["torch varlen_attn"], CPU, torch.bfloat16, 100)


@pytest.mark.parametrize(
    ("device", "dtype", "working", "chosen"),
    [
        ("cuda", torch.bfloat16, ["flash-attn", "torch varlen_attn"], "flash-attn"),
        ("cuda", torch.bfloat16, ["torch varlen_attn"], "torch varlen_attn"),
        ("cuda", torch.bfloat16, [], "per-document"),
        ("cuda", torch.float32, ["flash-attn"], "per-document"),
        ("cpu", torch.bfloat16, ["flash-attn"], "per-document"),
    ],
)
def test_the_first_backend_that_works_is_chosen(monkeypatch, device, dtype, working, chosen):
    monkeypatch.setattr(attention, "passes_check", lambda kernel, *_: kernel in map(KERNELS.get, working))
    assert attention_backend.__wrapped__(torch.device(device), dtype, 64) == chosen
