"""Distillation and weighted rows, against plain formulas on transformers' models."""

import json
import re
import shutil

import pytest
import tiny
import torch
from training.jobs import (
    NO_WEIGHTS,
    RECIPE,
    ROOT,
    STOP,
    Job,
    assert_same_run,
    in_step,
    read_metrics,
    refuse,
    succeed,
)
from transformers import AutoModelForCausalLM

DISTILL, COMMAND = ROOT / "recipes/distill.py", ROOT / "components/packtune/__main__.py"


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Of another family and width, with soft-capped logits and a head that is padded."""
    folder = tmp_path_factory.mktemp("teacher")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "vocab_size": 400}
    tiny.write_tokenizer(tiny.write_model(folder, "gemma2", final_logit_softcapping=3.0, **sizes))
    return folder


def forward_kl(ours, theirs, _):
    return (theirs.softmax(-1) * (theirs.log_softmax(-1) - ours.log_softmax(-1))).sum(-1)


def hard(ours, _, targets):
    return torch.nn.functional.cross_entropy(ours, targets, reduction="none")


def mixed(ours, theirs, targets):
    return 0.7 * 4 * forward_kl(theirs / 2, ours / 2, None) + 0.3 * hard(ours, None, targets)


MIXED = ["distill.kl=reverse", "distill.temperature=2", "distill.cross_entropy=0.3"]


@pytest.mark.parametrize(
    ("formula", "options", "ranks"),
    [(forward_kl, [], 1), (forward_kl, [], 3), (mixed, MIXED, 1), (hard, None, 2)],
    ids=["forward", "three ranks", "reverse and mixed", "weights in fine-tuning"],
)
@pytest.mark.slow_after(2)
def test_ten_steps_follow_the_formula(tiny_model, teacher, tmp_path, formula, options, ranks):
    """Rows have weights and share trained tokens. On several ranks the longest are split."""
    rows = []
    for n, (ids, trained) in enumerate(tiny.random_samples([12, 7, 70, 20] * 10)):
        row = {"input_ids": [5, 6, 7, *ids.tolist()], "completion_mask": [0, 1, 1, *trained.tolist()]}
        rows.append(row | {"weight": [1, 0.5, 2, -1, 1][n % 5]})
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = [f"model.path={tiny_model}", f"data.train={file}", f"output_dir={tmp_path / 'run'}"]
    settings += ["data.shuffle=false", "batch.size=4", "batch.pack_tokens=48", "train.precision=fp32"]
    settings += ["optimizer.lr=1e-3", "optimizer.schedule=constant", "optimizer.warmup=0"]
    settings += [] if options is None else [f"teacher.path={teacher}", *options]
    succeed(*settings, script=RECIPE if options is None else DISTILL, ranks=ranks)
    lines = read_metrics(tmp_path / "run")
    assert lines[0]["split_samples"] == (ranks > 1) and ("kl" in lines[0]) == (options == MIXED)

    student = AutoModelForCausalLM.from_pretrained(tiny_model)
    oracle = AutoModelForCausalLM.from_pretrained(teacher, attn_implementation="eager").requires_grad_(False)
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-3, weight_decay=0)
    for line, first in zip(lines, range(0, 40, 4), strict=True):
        losses = []
        for row in rows[first : first + 4]:
            ids, trained = torch.tensor(row["input_ids"]), torch.tensor(row["completion_mask"][1:]).bool()
            logits = (model(ids[None]).logits[0, :-1, :384] for model in (student, oracle))
            losses.append(row["weight"] * formula(*logits, ids[1:])[trained])
        (loss := torch.cat(losses).mean()).backward()
        norm = torch.nn.utils.clip_grad_norm_(student.parameters(), 1)
        assert [line["loss"], line["grad_norm"]] == pytest.approx([loss.item(), norm.item()], rel=1e-4)
        optimizer.step()
        optimizer.zero_grad()


def test_adapters_learn_from_a_quantized_teacher_and_resume_only_with_the_same(settings, teacher, tmp_path):
    teacher = shutil.copytree(teacher, tmp_path / "teacher")
    settings = [*settings, f"teacher.path={teacher}", "teacher.quantize=nf4", "lora.rank=4", "train.steps=4"]
    succeed(*settings, f"output_dir={tmp_path / 'whole'}", script=DISTILL)
    first, *_, last = read_metrics(tmp_path / "whole")
    assert last["eval_loss"] < first["initial_eval_loss"] and (tmp_path / "whole/adapter").exists()

    settings.append(f"output_dir={tmp_path / 'broken'}")
    assert Job(*settings, script=DISTILL, before=in_step(2, STOP)).wait() == [143]
    other = shutil.copytree(teacher, tmp_path / "other")
    weights = (other / "model.safetensors").read_bytes()
    (other / "model.safetensors").write_bytes(weights[:-4] + bytes(4))
    assert "the teacher's weights" in refuse(*settings, f"teacher.path={other}", script=DISTILL)
    succeed(*settings, f"teacher.path={teacher.rename(tmp_path / 'moved')}", script=DISTILL, ranks=2)
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_verify_checks_the_distilled_step(settings, teacher):
    assert "PASSED" in succeed("verify", *settings, f"teacher.path={teacher}", script=COMMAND)


def test_a_teacher_with_other_token_ids_is_refused_before_any_weight_is_loaded(settings, teacher, tmp_path):
    file = shutil.copytree(teacher, tmp_path / "teacher") / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    file.write_text(json.dumps(tokenizer))
    for more in ([f"output_dir={tmp_path / 'run'}"], ["--validate"]):
        output = refuse(*settings, f"teacher.path={file.parent}", *more, script=DISTILL, before=NO_WEIGHTS)
        assert "only one of the two tokenizers has 'a'" in output


def test_the_manuals_reinforcement_loop_raises_its_reward(tiny_model, capsys):
    loop = re.findall(r"```python\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL)[-1]
    torch.manual_seed(0)
    exec(loop.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_model)).replace("2e-5", "1e-2"), {})
    rewards = list(map(float, re.findall(r"reward (\S+)", capsys.readouterr().out)))
    assert sum(rewards[-3:]) > 2 * sum(rewards[:3]) > 0
