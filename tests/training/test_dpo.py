"""The DPO recipe, against TRL's DPOTrainer and against the losses' definitions."""

import json
import math
import re
import shutil

import pytest
import tiny
import torch
from hybrids import write_hybrid
from torch.nn.functional import logsigmoid
from training.jobs import ROOT, STOP, Job, assert_same_run, in_step, read_metrics, refuse, succeed
from transformers import AutoModelForCausalLM, AutoTokenizer

from packtune.config import DpoConfig
from packtune.config.batch import BatchConfig
from packtune.config.load import load_config
from packtune.config.training import PreferenceConfig
from packtune.data import Location, Row, Sample
from packtune.errors import UserError
from packtune.model import load_model
from packtune.objectives import preference
from packtune.packing import pack_step
from packtune.packing.steps import Batch

DPO, COMMAND = ROOT / "recipes/dpo.py", ROOT / "components/packtune/__main__.py"
LN2 = pytest.approx(math.log(2), abs=1e-6)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return tiny.write_pairs(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", 40)


@pytest.fixture(scope="module")
def trl_steps(tiny_model, pairs, tmp_path_factory):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "logging_steps": 1}
    options |= {"learning_rate": 1e-3, "lr_scheduler_type": "constant", "per_device_train_batch_size": 4}
    options |= {"num_train_epochs": 1, "train_sampling_strategy": "sequential", "save_strategy": "no"}
    trainer = DPOTrainer(
        *(AutoModelForCausalLM.from_pretrained(tiny_model) for _ in range(2)),
        args=DPOConfig(str(tmp_path_factory.mktemp("trl")), report_to="none", **options),
        train_dataset=Dataset.from_list(list(map(json.loads, pairs.read_text().splitlines()))),
        processing_class=AutoTokenizer.from_pretrained(tiny_model),
    )
    trainer.train()
    return trainer.state.log_history[:10]


@pytest.mark.parametrize(("ranks", "pack_tokens"), [(1, 100), (3, 24)])
def test_ten_steps_follow_trl(tiny_model, pairs, trl_steps, tmp_path, ranks, pack_tokens):
    """On three ranks some have no pair, and most pairs are longer than a pack."""
    data = [f"data.train={pairs}", "data.train.use_template=false", "data.shuffle=false", "batch.size=4"]
    update = [
        "optimizer.lr=1e-3",
        "optimizer.schedule=constant",
        "optimizer.warmup=0",
        "train.precision=fp32",
    ]
    places = [f"model.path={tiny_model}", f"output_dir={tmp_path}", f"batch.pack_tokens={pack_tokens}"]
    succeed(*data, *update, *places, script=DPO, ranks=ranks)
    lines = read_metrics(tmp_path)
    assert lines[0]["loss"] == LN2
    for line, expected in zip(lines, trl_steps, strict=True):
        for ours, theirs in (
            ("loss", "loss"),
            ("grad_norm", "grad_norm"),
            ("reward_margin", "rewards/margins"),
        ):
            assert line[ours] == pytest.approx(expected[theirs], rel=1e-4, abs=1e-5)
        assert line["reward_accuracy"] == expected["rewards/accuracies"]
        assert line["computed_tokens"] < line["valid_tokens"]


def defined_loss(name, policy, reference, lengths):
    """The papers' formulas, with beta 0.3, for one pair."""
    ratios, means = policy - reference, policy / lengths
    if name == "ipo":
        return (ratios[0] / lengths[0] - ratios[1] / lengths[1] - 1 / 0.6) ** 2
    if name == "orpo":
        odds = means.exp() / (1 - means.exp())
        return -means[0] - 0.3 * logsigmoid((odds[0] / odds[1]).log())
    lead = 0.3 * (means[0] - means[1]) - 0.5 if name == "simpo" else 0.3 * (ratios[0] - ratios[1])
    return -0.9 * logsigmoid(lead) - 0.1 * logsigmoid(-lead)


@pytest.mark.parametrize("name", ["sigmoid", "ipo", "simpo", "orpo"])
def test_each_loss_and_its_gradient_is_its_definition(tiny_model, name):
    """Rows have weights, share trained tokens, and have answers of several samples."""
    model, oracle = load_model(str(tiny_model)), AutoModelForCausalLM.from_pretrained(tiny_model)
    rows, expected, reference = [], 0, torch.tensor([-50.0, -45.0])
    for line, (weight, tails) in enumerate([(1, [[9, 10], [11]]), (-0.5, [[9], [12, 13], [9, 14, 15]])]):
        samples = [tiny.sample([5, 6, 7, 8, *tail], [0, 0, 1, 1] + [1] * len(tail)) for tail in tails]
        weighted = tuple(Sample(ids, weight * trained) for ids, trained in samples)
        rows.append(Row(Location("made-up", line), samples=weighted, chosen=len(tails) - 1))
        ids = [torch.tensor(sample.input_ids).long() for sample in samples]
        each = [oracle(x[None]).logits[0, 1:-1].log_softmax(-1).gather(1, x[2:, None]) for x in ids]
        sides = torch.cat(each[:-1]), each[-1]
        policy, lengths = torch.stack([x.sum() for x in sides]), torch.tensor(list(map(len, sides)))
        expected += weight * (defined_loss(name, policy, reference, lengths) - 0.2 * sides[0].mean())
    cfg = PreferenceConfig(name, 0.3, 0.1 * (name in ("sigmoid", "simpo")), cross_entropy=0.2)
    objective = preference(cfg, lambda _: reference.tolist())
    [pack] = pack_step(Batch(rows), BatchConfig(), whole=True).packs
    loss, _ = objective(model, pack)
    (loss + expected).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    gradients = [{key: x.grad for key, x in each.named_parameters()} for each in (model, oracle)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)
    with pytest.raises(ValueError, match="whole=True"):
        objective(model, pack_step(Batch(rows), BatchConfig()).packs[0])


@pytest.fixture
def settings(tiny_model, pairs, tmp_path):
    data = [f"data.train={pairs}", "data.eval_share=0.2", f"data.cache_dir={tmp_path / 'cache'}"]
    return [f"model.path={tiny_model}", *data, "batch.size=16", "optimizer.lr=1e-3", "train.precision=fp32"]


@pytest.mark.parametrize("adapters", [[], ["lora.rank=4", "lora.quantize=nf4"]], ids=["full", "qlora"])
def test_a_run_resumes_with_the_reference_of_its_start_whether_or_not_that_is_cached(
    settings, tmp_path, adapters
):
    settings = [*settings, *adapters, "train.epochs=2"]
    assert "scored 40 pairs, and 0 were" in succeed(*settings, f"output_dir={tmp_path / 'whole'}", script=DPO)
    first, *_, last = read_metrics(tmp_path / "whole")
    assert first["loss"] == LN2 and first["initial_eval_loss"] == LN2
    assert last["eval_reward_accuracy"] > 0.8 and last["eval_reward_margin"] > 0
    assert (tmp_path / "whole/adapter").exists() == bool(adapters)

    settings.append(f"output_dir={tmp_path / 'broken'}")
    job = Job(*settings, script=DPO, before=in_step(2, STOP))
    assert job.wait() == [143] and "scored 0 pairs, and 40 were in the cache" in job.output
    shutil.rmtree(tmp_path / "cache")
    assert "scored 40 pairs" in succeed(*settings, script=DPO, ranks=2)
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_the_reference_is_keyed_by_the_weights_and_scores_only_the_rows_of_the_run(
    settings, tiny_model, tmp_path
):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    settings = [*settings, f"model.path={model}", "train.steps=1", "train.precision=bf16"]
    for run, scale in (("first", 0.1), ("second", 0.2)):
        tiny.write_model(model, tie_word_embeddings=True, initializer_range=scale)
        assert "scored 24 pairs" in succeed(*settings, f"output_dir={tmp_path / run}", script=DPO)
        assert read_metrics(tmp_path / run)[0]["loss"] == LN2


def test_a_loss_without_a_reference_scores_nothing(settings, tmp_path):
    output = succeed(
        *settings, "dpo.loss=orpo", "train.steps=1", f"output_dir={tmp_path / 'run'}", script=DPO
    )
    assert "reference" not in output.replace(str(tmp_path), "")


def test_the_tools_know_preference_rows(settings, chats, tmp_path):
    tiny.write_tokenizer(hybrid := write_hybrid(tmp_path / "hybrid"))
    assert "PASSED" in succeed("verify", *settings, "dpo.beta=0.5", f"model.path={hybrid}", script=COMMAND)
    shown = succeed("inspect", "dpo", *settings, "--show=1", script=COMMAND)
    assert re.search(r"(?s)40 rows read.*, chosen, .*\[\[[^]]*cat.*, rejected, .*\[\[[^]]*dog", shown)
    assert "use the recipe dpo" in refuse("inspect", *settings, script=COMMAND)
    assert "no chosen and rejected answer" in refuse(*settings, f"data.train={chats}", script=DPO)
    assert "not preference rows" in refuse(*settings, "data.train=mock", script=DPO)


def test_settings_that_cannot_work_are_refused_and_the_rate_follows_lora():
    def load(*settings):
        return load_config(DpoConfig, None, ["model.path=a/b", "data.train=a.jsonl", *settings])

    assert [load(*more).optimizer.lr for more in ([], ["lora.rank=8"], ["optimizer.lr=1"])] == [1e-6, 1e-5, 1]
    for bad in ("lora.quantize=nf4", "dpo.beta=0", "dpo.label_smoothing=0.6", "data.train_on=all"):
        with pytest.raises(UserError, match=bad.partition(".")[0]):
            load(bad)
