"""packtune as users get it: installed from a wheel or a git URL, and run far from the checkout."""

import json
import shutil
import sys
import sysconfig
import venv

import pytest
from commands import run, succeeds

from packtune.shipped import ROOT


@pytest.fixture
def checkout(tmp_path):
    """A git repository of the files as they are now, committed or not."""
    folder = tmp_path / "checkout"
    for name in ("components", "configs", "recipes", "tools"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*author, "commit", "--no-verify", "--message", "Everything"]):
        succeeds(run("git", *command, cwd=folder))
    return folder


def install(requirement, folder):
    """A new environment's `packtune` command. The dependencies are borrowed from this environment."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed", "--no-compile"]
    succeeds(run(folder / "bin/python", "-m", "pip", "install", *offline, requirement))
    return folder / "bin/packtune"


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path / "home")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return tmp_path / "home"


def test_the_quickstart_runs_from_a_wheel(checkout, home, tiny_model, tmp_path):
    succeeds(run(sys.executable, "-m", "build", "--wheel", "--no-isolation", checkout))
    packtune = install(next(checkout.glob("dist/*.whl")), tmp_path / "env")
    shutil.rmtree(checkout)

    quickstart = ["recipes/full_sft.py", "--config", "configs/quickstart.yaml", f"model.path={tiny_model}"]
    assert "Held-out loss" in succeeds(run(packtune, "run", *quickstart))
    (output,) = home.glob("runs/*")
    lines = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    assert sum(line["rows"] for line in lines) == 90
    assert lines[-1]["eval_loss"] < lines[0]["initial_eval_loss"]
    assert (output / "model/config.json").is_file()
    assert str(tmp_path / "env") in (output / "config.yaml").read_text()
    assert "--tokenizer" in succeeds(run(packtune, "inspect", "--help"))
    assert "4,000 rows read" in succeeds(run(packtune, "prepare", "--config", "pretrain_tiny"))
    assert not list((tmp_path / "env").rglob("index-cache"))


def test_a_copied_and_edited_recipe_runs_on_two_ranks_from_a_git_url(checkout, home, tiny_model, tmp_path):
    packtune = install(f"git+{checkout.as_uri()}", tmp_path / "env")
    shutil.rmtree(checkout)
    succeeds(run(packtune, "cp", "full_sft", "mine.py"))
    succeeds(run(packtune, "cp", "quickstart", "mine.yaml"))
    stage = "def short_chats(rows):\n    return [row for row in rows if len(row.content.messages) == 2]\n\n\n"
    recipe = (home / "mine.py").read_text().replace("def main(", stage + "def main(")
    (home / "mine.py").write_text(recipe.replace("partial(tokenize,", "short_chats, partial(tokenize,"))

    settings = [f"model.path={tiny_model}", "data.eval_share=0", "batch.size=64", "output_dir=out"]
    settings += ["train.precision=fp32"]  # bf16 would compile the CPU kernels once more.
    succeeds(run(packtune, "run", "mine.py", "--config", "mine.yaml", "--nproc", "2", *settings))
    lines = (home / "out/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["rows"] for line in lines] == [64, 22]  # 14 chats have two turns.
