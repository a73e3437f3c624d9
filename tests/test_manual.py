import re
import shlex
import shutil
from pathlib import Path

import pytest
import tiny
from corpora import write_pair
from training.jobs import LORA, edited_recipe, read_metrics, succeed

from packtune.config import Config
from packtune.config.data import Source
from packtune.config.load import load_config
from packtune.data.files.read import read_rows

ROOT = Path(__file__).parents[1]
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]


def blocks_in(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["packing.md", "models.md", "masks.md", "python.md"])
def test_the_examples_run(page, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = blocks_in(ROOT / "docs" / page, "python")
    assert examples
    for example in examples:
        exec(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_model)), {})


def test_the_adapter_loads_in_peft_as_shown(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = f"data.train={tiny.write_chats(tmp_path / 'chats.jsonl', 4)}"
    succeed(f"model.path={tiny_model}", data, "output_dir=runs/my-run", script=LORA, cwd=tmp_path)
    exec(blocks_in(ROOT / "docs/recipes.md", "python")[0], names := {})
    assert names["stops"] == [2] and names["model"].peft_config["default"].r == 16


def test_the_hinge_loss_trains_in_a_copy_of_the_dpo_recipe(tiny_model, tmp_path):
    hinge = blocks_in(ROOT / "docs/recipes.md", "python")[1]
    changes = ("def main(", f"{hinge}\ndef main("), ("else None)", "else None, hinge)")
    recipe = edited_recipe(tmp_path / "mine.py", *changes, recipe=ROOT / "recipes/dpo.py")
    data = f"data.train={tiny.write_pairs(tmp_path / 'pairs.jsonl', 4)}"
    settings = "train.steps=2", "train.precision=fp32", "optimizer.lr=1e-3", f"output_dir={tmp_path / 'run'}"
    succeed(f"model.path={tiny_model}", data, *settings, script=recipe)
    first, second = (line["loss"] for line in read_metrics(tmp_path / "run"))
    assert first == pytest.approx(1) and second < 0.99


def test_the_example_rows_are_valid(tmp_path):
    lines = "".join(block for page in MANUAL for block in blocks_in(page, "jsonl"))
    (file := tmp_path / "rows.jsonl").write_text(lines)
    rows = list(read_rows(file, Source(str(file))))
    assert len(rows) == lines.count("\n") > 0
    assert not [row.cause for row in rows if row.dropped]


def test_the_example_configs_load(tmp_path):
    configs = [block for page in MANUAL for block in blocks_in(page, "yaml")]
    assert configs
    for config in configs:
        (file := tmp_path / "example.yaml").write_text(config)
        assert load_config(Config, str(file), ["model.path=a/b"]).data.train_sources()


def commands_in(page):
    blocks = "".join(page.read_text().split("```")[1::2]).replace("\\\n", " ")
    return [
        shlex.split(line, comments=True)[1:] for line in blocks.splitlines() if line.startswith("packtune ")
    ]


@pytest.fixture(scope="module")
def desk(tiny_model, tmp_path_factory):
    """A folder with the files that the manual's commands name, and a finished run."""
    folder = tmp_path_factory.mktemp("desk")
    for name in ("my", "chats", "gsm8k_train", "held_out"):
        tiny.write_chats(folder / f"{name}.jsonl", 12)
    tiny.write_pairs(folder / "pairs.jsonl", 12)
    tiny.write_chats(folder / "chat.json", 1)
    (folder / "my.txt").write_text(tiny.VOCABULARY * 200)
    (folder / "data").mkdir()
    write_pair(folder / "data/web_text_document", [[5, 6, 7 + n] for n in range(200)])
    (folder / "my.yaml").write_text(f"model: {{path: {tiny_model}}}\ndata: {{train: my.jsonl}}")
    succeed("--config=my.yaml", "train.steps=1", "output_dir=runs/my-run", cwd=folder)
    (folder / "runs/my-run/checkpoints/step-000001").rename(folder / "runs/my-run/checkpoints/step-000400")
    return folder


@pytest.mark.parametrize("page", list(filter(commands_in, PAGES)), ids=lambda page: page.name)
def test_the_commands_run(page, desk, tiny_model, tmp_path):
    """On the tiny model, for one step, on one rank."""
    folder = shutil.copytree(desk, tmp_path / "desk")
    for config in blocks_in(page, "yaml"):
        if named := re.match(r"# (\S+\.yaml)\n", config):  # The page tells its reader to save this file.
            (folder / named[1]).write_text(config)
    for words in commands_in(page):
        line = re.sub(r"(Qwen|HuggingFaceTB)/[\w.-]+", str(tiny_model), shlex.join(words))
        words = shlex.split(re.sub(r"--nproc \d+|SETTING", "", line).replace("RECIPE", "full_sft"))
        if any(word.startswith(("train.branch_from", "train.qat", "parallel.stages")) for word in words):
            words[0] = "validate"  # These need another parent, model or rank. Their own tests run them.
            words = [word for word in words if not word.startswith("train.qat")]
        if words[0] == "run":
            words += ["train.steps=1", "train.compile=false"]
            words += [] if "pretrain_tiny" in words else [f"model.path={tiny_model}", "data.truncate=true"]
            words += [f"teacher.path={tiny_model}"] * ("distill" in words)
        elif words[0] == "verify":
            words += [f"model.path={tiny_model}"]
        elif words[0] == "export":
            shutil.rmtree(folder / words[-1], ignore_errors=True)
        elif words[0] == "generate":
            words += ["--max-tokens=2"]
        output = succeed(*words, script=ROOT / "components/packtune/__main__.py", cwd=folder)
        assert "Warning" not in output, output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page():
    assert all(f"docs/{page.name}" in (ROOT / "README.md").read_text() for page in MANUAL)
