from dataclasses import replace

import pytest
import torch

from packtune.model import tuning
from packtune.model.spec import DecoderSpec

CPU = torch.device("cpu")
SMOL = DecoderSpec(49152, 576, 1536, 9, 3, 64, (None,) * 30, 8192, tied_embeddings=True)


@pytest.mark.parametrize(
    ("features", "dtype"), [({"avx512_bf16": True}, torch.bfloat16), ({}, torch.float32)]
)
def test_bf16_is_used_only_where_the_cpu_has_it(monkeypatch, features, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert tuning.compute_dtype("auto", CPU) == dtype
    assert tuning.compute_dtype("fp32", CPU) == torch.float32


def test_packs_shrink_with_less_memory_wider_numbers_and_a_larger_model(monkeypatch):
    def tokens(gigabytes, spec=SMOL, dtype=torch.bfloat16):
        monkeypatch.setattr(tuning, "memory_per_rank", lambda _: gigabytes * 2**30)
        return tuning.default_pack_tokens(spec, CPU, dtype)

    assert tokens(512) == tokens(32) > tokens(8) > tokens(8, dtype=torch.float32)
    assert tokens(8) > tokens(8, replace(SMOL, mlp_size=8192)) >= 256


def test_only_long_runs_compile_and_never_without_a_compiler_or_headers(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "sh")
    monkeypatch.setattr(tuning.sysconfig, "get_path", lambda *_: str(tmp_path))
    assert not tuning.compilation_pays(SMOL, CPU, 2_000_000)
    (tmp_path / "Python.h").touch()
    assert tuning.compilation_pays(SMOL, CPU, 2_000_000)
    assert not tuning.compilation_pays(SMOL, CPU, 10_000)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not tuning.compilation_pays(SMOL, CPU, 2_000_000)
