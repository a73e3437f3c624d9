import sys
import types
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from plain_attention import branching_documents, plain, reference, results
from tiny import prefix_trees, random_samples

from packtune.kernels import attention, tiled_attention
from packtune.kernels.attention import KERNELS, attention_backend, attention_fault
from packtune.kernels.check import SWITCHES, going_on_without
from packtune.kernels.tiled_attention import Scoring
from packtune.model.attention import varlen_attention
from packtune.packing.pack import make_documents, pack, pad
from packtune.packing.prefixes import sort_by_prefix

CPU = torch.device("cpu")
OPTIONS = [{"softcap": 0.7}, {"sinks": True}, {"scale": 1.0, "softcap": 2.0, "sinks": True}]
OPTIONS += [{"value_size": 5}, {"value_size": 12, "scale": 0.2}]


@given(
    prefix_trees(longest_branch=25),
    st.booleans(),
    st.sampled_from([None, 1, 3, 20]),
    st.sampled_from([(4, 2), (3, 1), (2, 2)]),
    st.sampled_from([1, 4, 32]),
    st.just({}) | st.sampled_from(OPTIONS),
)
def test_any_tree_of_documents_matches_the_definition_in_any_tiles(
    samples, share, window, heads, align, options
):
    documents = pack(sort_by_prefix(samples), share).documents
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"ALIGN": align, "CALL_SCORES": 40, "TILE_SCORES": 500, "KEPT_KEYS": 12}.items():
            patch.setattr(tiled_attention, name, value)
        found = results(varlen_attention, documents, window, heads, **options)
    torch.testing.assert_close(
        found, results(reference, documents, window, heads, **options), atol=2e-5, rtol=1e-4
    )


@pytest.mark.parametrize("options", [{}, *OPTIONS], ids=str)
def test_the_dense_mask_matches_the_definition(options):
    documents = pad(random_samples([9, 20])).documents
    found, expected = (results(attend, documents, 6, **options) for attend in (varlen_attention, reference))
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)


def test_what_is_kept_for_backward_grows_linearly_with_length():
    def kept_bytes(length):
        sizes = []
        qkv = [torch.randn(length, 1, 16, requires_grad=True) for _ in range(3)]
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            varlen_attention(*qkv, make_documents([length]))
        return sum(sizes)

    short, middle, long = (kept_bytes(length) for length in (2048, 4096, 6144))
    assert long - middle == middle - short == 3 * 2048 * 16 * 4


# Each release's module, and the parameters that its flash_attn_varlen_func starts with, in their order.
BOUNDS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
RELEASES = {
    "flash-attn 2": (
        "flash_attn",
        f"q, k, v, {BOUNDS}, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), "
        "softcap=0.0, alibi_slopes=None, deterministic=False",
    ),
    "flash-attn 3": (
        "flash_attn_interface",
        f"q, k, v, {BOUNDS}, seqused_q=None, seqused_k=None, softmax_scale=None, causal=False, qv=None, "
        "q_descale=None, k_descale=None, v_descale=None, window_size=(-1, -1), attention_chunk=0, "
        "softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False",
    ),
    "flash-attn 4": (
        "flash_attn.cute",
        "q, k, v, qv=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None, "
        "min_seqlen_k=None, seqused_q=None, seqused_k=None, gather_kv_indices=None, page_table=None, "
        "softmax_scale=None, causal=False, window_size=(None, None), learnable_sink=None, softcap=0.0, "
        "num_splits=1, pack_gqa=None, deterministic=False",
    ),
}


def install_flash_attn(monkeypatch, release, aligned_with_last_keys=True, can_be_deterministic=True):
    """A stand-in with the signature and conventions of that release."""

    def attend(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, window_size, **rest):
        assert causal and rest.get("qv") is None and (can_be_deterministic or not rest["deterministic"])
        assert (max_seqlen_q, max_seqlen_k) == (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max())
        cu_seqlens_k = cu_seqlens_k if aligned_with_last_keys else cu_seqlens_q
        fourth = release == "flash-attn 4"
        left = -1 if fourth and window_size[0] is None else window_size[0]
        scoring = rest["softmax_scale"], rest["softcap"], rest.get("learnable_sink")
        output = plain(q, k, v, cu_seqlens_q.tolist(), cu_seqlens_k.tolist(), left, *scoring)
        return (output, None) if fourth else output

    module, parameters = RELEASES[release]
    function = eval(f"lambda {parameters}: attend(**locals())", {"attend": attend})
    monkeypatch.setitem(sys.modules, module, types.SimpleNamespace(flash_attn_varlen_func=function))


def passes_check(*problem, **scoring):
    return attention_fault(*problem, **scoring) is None


@pytest.mark.parametrize("correct", [True, False])
@pytest.mark.parametrize("release", RELEASES)
def test_flash_attn_is_used_only_if_it_gives_the_right_answer(monkeypatch, release, correct):
    install_flash_attn(monkeypatch, release, aligned_with_last_keys=correct)
    with torch.no_grad():
        assert passes_check(KERNELS[release], CPU, torch.bfloat16, 64) == correct


@pytest.mark.parametrize("release", RELEASES)
def test_flash_attn_gets_soft_caps_and_only_its_fourth_release_gets_sinks(monkeypatch, release):
    install_flash_attn(monkeypatch, release)
    assert passes_check(KERNELS[release], CPU, torch.bfloat16, 16, softcap=True)
    assert passes_check(KERNELS[release], CPU, torch.bfloat16, 16, sinks=True) == (release == "flash-attn 4")


def test_the_newest_release_that_imports_and_works_in_this_mode_is_chosen(monkeypatch):
    def chosen(deterministic=False, wanted="auto"):
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: deterministic)
        return attention._first_that_works.__wrapped__((wanted, deterministic), CPU, torch.bfloat16, 16)

    for module, _ in RELEASES.values():
        monkeypatch.setitem(sys.modules, module, None)
    assert chosen() == "per-document"
    for release in RELEASES:
        install_flash_attn(monkeypatch, release, can_be_deterministic=release != "flash-attn 4")
        assert chosen() == release
    assert chosen(deterministic=True) == "flash-attn 3"
    assert chosen(wanted="flash-attn-2") == "flash-attn 2"
    assert chosen(wanted="per-document") == "per-document"
    assert chosen(wanted="varlen_attn") == "flash-attn 4"  # A CPU has none.


def test_a_backend_that_fails_says_why_unless_it_is_only_not_installed(monkeypatch, caplog):
    def said(wanted):
        going_on_without.cache_clear()
        caplog.clear()
        attention._first_that_works.__wrapped__((wanted, False), CPU, torch.bfloat16, 16)
        return caplog.text

    def missing(module):
        raise ModuleNotFoundError(f"No module named '{module}'")

    with monkeypatch.context() as patch:
        patch.setattr(attention, "import_module", missing)
        assert (
            "flash-attn" not in said("auto") and "without torch varlen_attn for heads of 16: " in caplog.text
        )
        assert "without flash-attn 3 for heads of 16: ModuleNotFoundError" in said("flash-attn-3")
    install_flash_attn(monkeypatch, "flash-attn 4", aligned_with_last_keys=False)
    assert "without flash-attn 4 for heads of 16: its results are" in said("auto")


def test_a_check_in_inference_mode_may_keep_the_bounds_for_backward():
    def keeping_bounds(q, k, v, documents, scoring):
        zeros = q.sum() * documents.cu_seqlens_q[:1]
        return KERNELS["per-document"](q, k, v, documents, scoring) + zeros

    with torch.inference_mode():
        assert attention_fault(keeping_bounds, CPU, torch.bfloat16, 16) is None


def test_running_out_of_memory_does_not_count_against_a_backend():
    with pytest.raises(torch.OutOfMemoryError):
        attention_fault(Mock(side_effect=torch.OutOfMemoryError), CPU, torch.bfloat16, 16)


@pytest.mark.parametrize("major", [8, 10, 12])
def test_flash_attn_3_is_never_called_on_a_gpu_that_is_no_hopper(monkeypatch, major):
    monkeypatch.setitem(sys.modules, "flash_attn_interface", module := Mock())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 0))
    with pytest.raises(NotImplementedError, match="Hopper"):
        KERNELS["flash-attn 3"](Mock(is_cuda=True), None, None, None, Scoring())
    assert not module.mock_calls


def test_a_shared_key_sums_the_gradients_of_a_thousand_branches():
    keys = torch.zeros(1, 1, 8, dtype=torch.bfloat16, requires_grad=True)
    documents = make_documents([1], [1000], torch.zeros(1000, dtype=torch.int64))
    attention._gather_keys(keys, keys, documents)[0].sum().backward()
    assert (keys.grad == 1000).all()


def test_torch_varlen_attn_is_called_as_it_expects(monkeypatch):
    # The real function checks its arguments and gives shapes on meta tensors, without a GPU.
    documents = branching_documents().to("meta")
    q, k, v = (torch.empty(sum(documents.query_lengths), n, 64, device="meta").bfloat16() for n in (4, 2, 2))
    assert KERNELS["torch varlen_attn"](q, k, v, documents, Scoring(8)).shape == q.shape

    def stand_in(q, k, v, cu_seqlens_q, cu_seqlens_k, max_q, max_k, scale, window_size):
        assert window_size[1] == 0 and q.shape[2] % 8 == 0
        return plain(q, k, v, cu_seqlens_q.tolist(), cu_seqlens_k.tolist(), window_size[0], scale)

    monkeypatch.setattr(attention, "_varlen_attn", lambda: stand_in)
    assert passes_check(KERNELS["torch varlen_attn"], CPU, torch.bfloat16, 64)
    assert not passes_check(KERNELS["torch varlen_attn"], CPU, torch.bfloat16, 100)
    assert not passes_check(KERNELS["torch varlen_attn"], CPU, torch.bfloat16, 64, softcap=True)
    assert not passes_check(KERNELS["torch varlen_attn"], CPU, torch.bfloat16, 64, sinks=True)


@pytest.mark.parametrize(
    ("device", "dtype", "chosen"),
    [
        ("cuda", torch.bfloat16, "fused"),
        ("cuda", torch.float32, "per-document"),
        ("cpu", torch.bfloat16, "per-document"),
    ],
)
def test_flash_kernels_are_tried_only_on_a_gpu_in_bf16(monkeypatch, device, dtype, chosen):
    monkeypatch.setattr(attention, "_first_that_works", lambda *_: "fused")
    assert attention_backend(torch.device(device), dtype, 48) == chosen  # The CPU's kernel takes no 48.


def test_the_setting_reaches_the_choice(monkeypatch):
    monkeypatch.setattr(attention, "_first_that_works", lambda mode, *_: mode[0])
    monkeypatch.setattr(SWITCHES, "attention", "flash-attn-2")
    assert attention_backend(torch.device("cuda"), torch.bfloat16, 64) == "flash-attn-2"
