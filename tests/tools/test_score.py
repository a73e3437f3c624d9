import json

import pytest
import tiny
from training.jobs import LORA, ROOT, edited_recipe, read_metrics, refuse, succeed
from training.oracle import score_in_transformers

SCORE = ROOT / "tools" / "score.py"


def scored(*arguments):
    only_stdout = "sys.stderr = open(os.devnull, 'w')"
    return json.loads(succeed(*arguments, "--json", script=SCORE, before=only_stdout))


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    """A LoRA run on chats of which line 7 is noise."""
    folder = tmp_path_factory.mktemp("scored")
    rows = tiny.write_chats(file := folder / "chats.jsonl", 30).read_text().splitlines()
    noise = [{"role": "user", "content": "a cat"}, {"role": "assistant", "content": "Q7#zX@ 9!kP"}]
    file.write_text("\n".join([*rows[:6], json.dumps({"messages": noise}), *rows[6:]]))
    settings = [f"model.path={tiny_model}", f"data.train={file}", "data.eval_share=0.2", "train.steps=12"]
    succeed(
        *settings,
        "optimizer.lr=2e-2",
        "lora.target_modules=[q_proj, lm_head]",
        "train.precision=fp32",
        f"output_dir={folder / 'run'}",
        script=LORA,
    )
    return folder / "run"


@pytest.mark.parametrize("part", [".", "model", "adapter", "checkpoints/step-000012"])
def test_any_result_scores_as_in_transformers_and_the_bad_row_comes_first(run, part):
    expected = score_in_transformers(run / "model", file := run.parent / "chats.jsonl")
    found = scored(run / part, f"data.eval={file}", "batch.pack_tokens=100")
    assert [found["eval_loss"], found["eval_accuracy"]] == pytest.approx(expected[:2], rel=1e-5)
    assert (found["rows"], found["loss_tokens"]) == (31, expected.tokens)
    assert (found["worst_rows"][0]["file"], found["worst_rows"][0]["line"]) == (str(file), 7)
    assert [row["loss"] for row in found["worst_rows"]] == pytest.approx(
        sorted(expected.by_row)[:-11:-1], 1e-5
    )
    assert all(
        row["loss"] == pytest.approx(expected.by_row[row["line"] - 1], 1e-5) for row in found["worst_rows"]
    )


def test_a_run_is_by_default_scored_on_the_rows_that_it_held_out(run):
    assert f"eval_loss      {read_metrics(run)[-1]['eval_loss']:.4f}" in succeed(run, script=SCORE)


def test_a_copied_recipes_own_keys_are_left_out(run, tiny_model, tmp_path):
    own = "import dataclasses\n@dataclasses.dataclass\nclass Mine(Config):\n    least: int = 1\n"
    changes = ("if __name__", f"{own}if __name__"), ("main, Config)", "main, Mine)")
    data = [f"data.train={run.parent / 'chats.jsonl'}", "data.eval_share=0.2", "train.precision=fp32"]
    recipe, mine = edited_recipe(tmp_path / "mine.py", *changes), tmp_path / "run"
    succeed(f"model.path={tiny_model}", *data, "least=2", f"output_dir={mine}", script=recipe)
    assert scored(mine)["eval_loss"] == pytest.approx(read_metrics(mine)[-1]["eval_loss"], rel=1e-5)


def test_mistakes_give_one_message(run):
    assert "data.eval=my.jsonl" in refuse(run / "model", script=SCORE)
    assert "Name a model" in refuse("data.eval=my.jsonl", script=SCORE)
    for word in ("model.path=other", "lora.adapter=other"):
        assert f"remove {word}" in refuse(run, word, script=SCORE)


def test_rows_that_a_run_may_have_trained_on_are_not_scored_as_held_out(tiny_model, tmp_path):
    data = [f"model.path={tiny_model}", f"data.train={tiny.write_chats(tmp_path / 'a.jsonl', 8)}"]
    succeed(*data, "data.eval_share=0.25", "train.precision=fp32", f"output_dir={tmp_path / 'run'}")
    output = refuse(tmp_path / "run", "data.eval_share=0.5", script=SCORE)
    assert "not the rows that the run held out" in output
    assert "eval_loss" in succeed(tmp_path / "run", "data.eval_tokens=1", script=SCORE)
