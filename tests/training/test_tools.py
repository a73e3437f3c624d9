"""`packtune export` and `packtune verify`."""

import json
import shutil

import pytest
import tiny
import torch
import torch.distributed.checkpoint as dcp
from training.jobs import ROOT, Job, contents, read_weights, refuse, succeed
from transformers import AutoModelForCausalLM, AutoTokenizer

EXPORT, VERIFY = ROOT / "tools" / "export.py", ROOT / "tools" / "verify.py"


def test_a_checkpoint_exports_on_its_own(chats, tmp_path):
    """From three ranks, with a bf16 base that is gone by then and a tensor that one rank has no rows of."""
    base = tiny.write_model(tmp_path / "base", "qwen3", head_dim=2, attention_bias=True)
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(base)
    tiny.write_tokenizer(base)
    arguments = [f"model.path={base}", f"data.train={chats}", "optimizer.lr=1e-2", "train.precision=fp32"]
    succeed(*arguments, "train.steps=1", f"output_dir={tmp_path / 'one'}")
    succeed(*arguments, "train.steps=1", f"output_dir={tmp_path / 'three'}", ranks=3)
    checkpoint = shutil.copytree(tmp_path / "three/checkpoints/step-000001", tmp_path / "moved")
    for gone in (base, tmp_path / "three"):
        shutil.rmtree(gone)

    succeed(checkpoint, tmp_path / "new" / "model", script=EXPORT)
    torch.testing.assert_close(read_weights(tmp_path / "new"), read_weights(tmp_path / "one"))
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "new" / "model")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "new" / "model")
    assert model.dtype == torch.bfloat16 and tokenizer.chat_template == tiny.CHATML
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in model.generation_config.eos_token_id


def test_a_run_exports_its_latest_checkpoint_into_an_empty_folder_only(unbroken, tmp_path):
    assert "step-000009" in succeed(unbroken, ".", script=EXPORT, cwd=tmp_path)
    exported = contents(tmp_path)
    assert {path.name: data for path, data in exported.items()} == {
        path.name: data for path, data in contents(unbroken / "model").items()
    }
    assert "not an empty folder" in refuse(unbroken, tmp_path, script=EXPORT)
    assert "holds no checkpoint" in refuse(tmp_path, tmp_path / "other", script=EXPORT)
    assert contents(tmp_path) == exported


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_checkpoint_is_safetensors_and_json_that_torch_reads(unbroken):
    checkpoint = unbroken / "checkpoints" / "step-000009"
    assert {path.suffix for path in contents(checkpoint)} <= {".safetensors", ".json", ".jinja"}
    expected = read_weights(unbroken)
    weights = {name: torch.zeros_like(weight) for name, weight in expected.items()}
    dcp.load(weights, storage_reader=dcp.HuggingFaceStorageReader(str(checkpoint)))
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    manual = (ROOT / "docs" / "runs.md").read_text()
    assert all(f"`{field}`" in manual for field in json.loads((checkpoint / "state.json").read_text()))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_verify_passes_and_fails_when_attention_leaks(settings, tmp_path, precision):
    arguments = [*settings, f"train.precision={precision}", "batch.share_prefixes=false"]
    output = succeed(*arguments, script=VERIFY, cwd=tmp_path)
    assert "PASSED" in output and "Speed-up" in output
    assert not list(tmp_path.iterdir())

    leak = """
from packtune.model import attention
from packtune.packing.pack import make_documents
from packtune.training import build
attend = attention.varlen_attention
def leaky(q, k, v, documents, scoring):
    return attend(q, k, v, make_documents([len(q)]) if documents.mask is None else documents, scoring)
attention.varlen_attention = leaky
"""
    assert "cannot be trained" in refuse(*arguments, script=VERIFY, before=leak)  # by the check at start-up
    job = Job(*arguments, script=VERIFY, before=leak + "build.check_model = lambda model: None")
    assert job.wait() == [1] and "FAILED" in job.output, job.output
