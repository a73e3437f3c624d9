"""Pipeline stages give one rank's update, on any layout and with every objective."""

import json
import shutil

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from model.helpers import architecture_of
from model.test_family_recipes import write_family
from safetensors import safe_open
from training.jobs import (
    NO_WEIGHTS,
    ROOT,
    STOP,
    Job,
    assert_same_run,
    edited_recipe,
    in_step,
    read_metrics,
    refuse,
    succeed,
)

from packtune.config.batch import BatchConfig
from packtune.packing import Cost, pack_step
from packtune.training.ranks.stages import chunk_edges

KILL = "time.sleep(0.5); os.kill(os.getpid(), signal.SIGKILL)"
QLORA_WITH_A_NEW_TOKEN = ["lora.quantize=nf4", "tokenizer.special_tokens=[cat]"]


@pytest.fixture(scope="module")
def deep(settings, tmp_path_factory):
    """Settings for a model of eight layers with tied embeddings, and the folder of their run on one rank."""
    folder = tmp_path_factory.mktemp("deep")
    tiny.write_tokenizer(tiny.write_model(folder / "base", num_hidden_layers=8, tie_word_embeddings=True))
    options = [*settings, f"model.path={folder / 'base'}", "optimizer.eps=1e-4", "train.epochs=2"]
    succeed(*options, f"output_dir={folder / 'run'}")
    return options, folder / "run"


def test_a_run_is_one_ranks_through_kills_and_resumes_on_other_layouts(deep, tmp_path):
    options = [*deep[0], "checkpoint.every=1", "batch.pack_tokens=100", f"output_dir={tmp_path}"]
    for layout, ranks in ((["parallel.stages=2"], 2), (["parallel.stages=4"], 4)):
        assert set(Job(*options, *layout, ranks=ranks, before=in_step(3, KILL)).wait()) <= {-9, 1}
    shards = sorted(max(tmp_path.glob("checkpoints/step-*")).glob("*.safetensors"))
    held = [{key for key in safe_open(file, "pt").keys() if key.startswith("model.")} for file in shards]  # noqa: SIM118
    assert len(held) == 4 and all(held) and sum(map(len, held)) == len(set.union(*held))
    assert "4 ranks in 2 stages" in succeed(*options, "parallel.stages=2", ranks=4)
    assert_same_run(tmp_path, deep[1])
    assert any(line["computed_tokens"] < line["valid_tokens"] for line in read_metrics(tmp_path))


@pytest.mark.parametrize(
    ("recipe", "family", "options", "ranks"),
    [
        ("lora_sft", "gpt2", [*QLORA_WITH_A_NEW_TOKEN, "parallel.replicas=2"], 4),
        ("dpo", "qwen3_5", ["train.activation_checkpointing=true"], 2),
        ("distill", "llama", [], 4),
        ("pretrain", "qwen3_moe", ["model.init=random", "data.max_length=200"], 2),
    ],
)
@pytest.mark.slow
def test_every_objective_gives_one_ranks_update(deep, tmp_path, recipe, family, options, ranks):
    options = [*deep[0], *options, "train.steps=3", f"model.path={write_family(tmp_path / 'base', family)}"]
    if recipe == "dpo":
        options += [f"data.train={tiny.write_pairs(tmp_path / 'pairs.jsonl', 20)}", "data.eval=null"]
        options += ["data.eval_share=0.2", "optimizer.lr=1e-4"]
    options += [f"teacher.path={deep[1] / 'model'}"] * (recipe == "distill")
    script, piped = ROOT / f"recipes/{recipe}.py", tmp_path / "piped"
    succeed(*options, "parallel.stages=2", f"output_dir={piped}", script=script, ranks=ranks)
    shutil.rmtree(tmp_path / "index-cache", ignore_errors=True)  # with the reference's scores
    succeed(*options, "parallel.replicas=1", f"output_dir={tmp_path / 'one'}", script=script)
    assert_same_run(piped, tmp_path / "one")
    for ours, theirs in zip(read_metrics(piped), read_metrics(tmp_path / "one"), strict=True):
        assert ours.get("balance_loss", 0) == pytest.approx(theirs.get("balance_loss", 0), rel=1e-5)


@pytest.mark.slow
def test_experts_stopped_by_one_ranks_signal_resume_with_other_cuts(settings, tmp_path):
    """The objective has no load-balancing loss, so the last chunk counts no picks."""
    base = write_family(tmp_path / "base", "qwen3_moe", num_hidden_layers=8)
    options = [*settings, f"model.path={base}", "train.steps=2", f"output_dir={tmp_path / 'run'}"]
    job = Job(*options, "parallel.stages=2", ranks=2, before=in_step(1, f"rank and {STOP}"))
    assert job.wait() == [143, 143], job.output
    assert "after step 1 of 2" in succeed(*options, "parallel.stages=4", ranks=4)


def test_a_recipes_fault_on_the_last_stage_is_shown_with_its_line(deep, tmp_path):
    script = edited_recipe(tmp_path / "mine.py", ("(loss / objective.count(step))", "stats['typo']"))
    job = Job(*deep[0], "parallel.stages=2", f"output_dir={tmp_path / 'run'}", script=script, ranks=2)
    assert job.wait() == [1, 1]
    assert "stats['typo'].backward()" in job.output and "Full Schedule" not in job.output


@pytest.mark.slow
def test_bf16_stays_near_one_rank(deep, tmp_path):
    succeed(*deep[0], "train.precision=bf16", "parallel.stages=2", f"output_dir={tmp_path}", ranks=4)
    for ours, theirs in zip(read_metrics(tmp_path), read_metrics(deep[1]), strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), 0.05)


def test_a_model_whose_layers_share_more_than_a_hidden_state_is_refused_before_loading(settings, tmp_path):
    options = [*settings, "parallel.stages=2", f"output_dir={tmp_path / 'run'}"]
    base = write_family(tmp_path / "base", "gemma4")
    assert "cannot be cut" in refuse(*options, f"model.path={base}", ranks=2, before=NO_WEIGHTS)
    assert "must divide the number of ranks, 1" in refuse(*options)


def test_the_head_counts_in_the_balance(tiny_model):
    config = json.loads((tiny_model / "config.json").read_text())
    config |= {"num_hidden_layers": 12, "vocab_size": 960}
    architecture = architecture_of(config)  # The head is as large as four layers.
    assert chunk_edges(architecture, 4, 0, trained_share=0) == [0, 3, 6, 9, 12]
    assert chunk_edges(architecture, 2, 0, trained_share=1) == [0, 8, 12]
    assert chunk_edges(architecture, 12, 0, trained_share=1) == list(range(13))


@given(tiny.prefix_trees(), st.integers(1, 3), st.integers(1, 2), st.integers(4, 40))
def test_a_pipelines_ranks_get_the_same_packs_and_each_target_is_in_one(samples, dp_size, rounds, tokens):
    cost, batch = Cost(stages=2, packs=2 * rounds), tiny.batch_of(samples)
    steps = [
        pack_step(batch, BatchConfig(pack_tokens=tokens), cost, rank, 2 * dp_size)
        for rank in range(2 * dp_size)
    ]
    ids = [[pack.input_ids.tolist() for pack in step.packs] for step in steps]
    assert ids[:dp_size] == ids[dp_size:] and {len(packs) % (2 * rounds) for packs in ids} == {0}
    assert sum(len(pack.targets) for step in steps[:dp_size] for pack in step.packs) == steps[0].loss_tokens
