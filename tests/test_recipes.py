"""The recipes are short, and the obvious edits to a copy are right."""

import re

from tiny import write_chats
from training.jobs import RECIPE, ROOT, assert_same_run, read_metrics, succeed


def test_each_recipe_is_under_a_hundred_lines():
    lengths = [len(file.read_text().splitlines()) for file in ROOT.glob("recipes/*.py")]
    assert len(lengths) >= 3 and max(lengths) < 100


def test_the_manuals_changes_to_a_recipe_work_on_any_number_of_ranks(tiny_model, tmp_path):
    text = RECIPE.read_text()
    for diff in re.findall(r"```diff\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL):
        old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != sign) for sign in "+-")
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    (mine := tmp_path / "mine.py").write_text(text)
    chats = write_chats(tmp_path / "chats.jsonl", 13)
    settings = [
        f"model.path={tiny_model}",
        f"data.train={chats}",
        "train.precision=fp32",
        "shortest_answer=15",
    ]
    for ranks in (1, 2):
        arguments = [*settings, "batch.size=1", "train.steps=3", f"output_dir={tmp_path / str(ranks)}"]
        assert "drop_short_answers" in succeed(*arguments, script=mine, ranks=ranks)
    assert_same_run(tmp_path / "2", tmp_path / "1")
    assert all(line["loss_tokens"] >= 15 for line in read_metrics(tmp_path / "1"))
