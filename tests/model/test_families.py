"""Every causal model type in transformers is right or refused. docs/models.md lists the right ones."""

import re

import pytest
import torch
from families import MODEL_TYPES, small_model
from model.helpers import one_at_a_time, update
from tiny import random_samples, sample

from packtune.errors import UserError
from packtune.model import load_model, read_architecture, scheduling_cost
from packtune.packing import pack, pad
from packtune.shipped import ROOT

RIGHT = """
afmoe apertus apertus1p5_text arcee aria_text axk1 bamba beam bert bert-generation biogpt bitnet codegen
cohere cohere2 cohere2_moe ctrl cwm dbrx deepseek_v2 deepseek_v3 diffllama dots1 electra ernie ernie4_5
ernie4_5_moe exaone exaone4 exaone_moe falcon falcon_h1 flex_olmo flint fuyu gemma gemma2 gemma3 gemma3_text
gemma3n_text gemma4 gemma4_text gemma4_unified gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite got_ocr2
gpt-sw3 gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite granite_swa granitemoe granitemoe_swa granitemoehybrid
granitemoeshared helium hrm_text hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax internlm3 iquestcoder jais2
jetmoe kolibri1 laguna lfm2 lfm2_moe lfm3 llama longcat_flash mellum mimo_v2_flash minicpm3 minicpm5_moe
minimax_m2 minimax_m3_vl_text ministral ministral3 mistral mistral3 mixtral mllama modernbert-decoder moshi
moss_transcribe_diarize muse_glimmer nanochat nemotron nemotron_h olmo olmo2 olmo3 olmo_hybrid olmoe opt
param2moe persimmon phi phi3 phi4_multimodal phimoe qwen2 qwen2_5_vl qwen2_moe qwen3 qwen3_5 qwen3_5_moe
qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe roc_bert sarvam_mla sarvam_moe
seed_oss smollm3 solar_open stablelm starcoder2 vaultgemma youtu
""".split()  # noqa: SIM905
# `small_model` cannot make these. They are refused at their default size.
REFUSED_WHOLE = """
blt cohere_compass_text dots3_note dots3_note_text gemma3n gemma4_assistant gemma4_unified_assistant
inkling2_loop_text inkling2_text kolibri1_1 musicgen musicgen_melody qwen4_exp qwen4_exp_text reformer zamba
zamba2
""".split()  # noqa: SIM905

# On both sides of every window and threshold, and the last two with a prefix in common.
SAMPLES = random_samples([11, 16, 17, 5, 40])
SAMPLES.append(sample([*SAMPLES[-1].input_ids[:21], *range(3, 15)]))
COMMON = """
deepseek_v3 falcon_h1 gemma2 gemma3 gemma4 glm4_moe gpt2 gpt_oss granitemoehybrid lfm2 llama llama4_text mamba
mistral3 mixtral nemotron_h olmo3 phi3 qwen2 qwen3 qwen3_5 qwen3_moe qwen3_vl smollm3
""".split()  # noqa: SIM905


@pytest.mark.slow_after(len(COMMON))
@pytest.mark.parametrize("model_type", COMMON + sorted({*MODEL_TYPES} - {*COMMON, *REFUSED_WHOLE}))
def test_a_type_gives_transformers_loss_and_gradients_or_is_refused(model_type, tmp_path):
    oracle = small_model(model_type)
    if model_type not in RIGHT:
        oracle.config.save_pretrained(tmp_path)
        with pytest.raises(UserError, match=r"model_type \S+ cannot be trained: \w"):
            read_architecture(str(tmp_path))
        return
    oracle.save_pretrained(tmp_path)
    model, (loss, expected) = load_model(str(tmp_path)), one_at_a_time(oracle, SAMPLES)[2]
    floor = 1e-3 * torch.stack([gradient.norm() for gradient in expected.values()]).norm()
    for packed in (pack(SAMPLES, scheduling_cost(model.architecture).can_share), pad(SAMPLES)):
        found_loss, found = update(model, [packed])
        assert found_loss.item() == pytest.approx(loss.item(), rel=1e-5)
        for name, gradient in expected.items():
            assert (found.get(name, 0) - gradient).norm() < 2e-4 * (gradient.norm() + floor), name


@pytest.mark.parametrize("model_type", REFUSED_WHOLE)
def test_a_type_that_is_not_shrunk_is_refused_at_its_default_size(model_type, tmp_path):
    (tmp_path / "config.json").write_text(f'{{"model_type": "{model_type}"}}')
    with pytest.raises(UserError, match=f"{model_type}. cannot be trained"):
        read_architecture(str(tmp_path))


def test_the_manual_lists_the_types_that_are_right():
    manual = (ROOT / "docs/models.md").read_text()
    table = manual.partition("## Model types")[2].partition("\n## ")[0].splitlines()
    listed = {row.split("|")[1].strip(): re.findall("`(.+?)`", row) for row in table if row.startswith("|")}
    assert sorted(name for row in listed.values() for name in row) == sorted(RIGHT)
    assert len(RIGHT) >= 85 and {*RIGHT} <= {*MODEL_TYPES}
