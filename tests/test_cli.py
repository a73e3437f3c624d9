import json
import platform
import sys

import pytest
from commands import PACKTUNE, packtune, refusal, run, succeeds

from packtune.commands.validate import validate
from packtune.config import Config
from packtune.config.load import load_config
from packtune.errors import UserError
from packtune.shipped import ROOT

RECIPE = """
from dataclasses import dataclass

from packtune.commands.entry import run_recipe

@dataclass
class Settings:
    name: str = "nobody"
    times: int = 1

def main(cfg):
    if cfg.name == "file":
        open("absent/notes.txt")
    print(cfg.name * (2 // (2 // cfg.times)))

if __name__ == "__main__":
    run_recipe(main, Settings)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "mine.py").write_text(RECIPE)
    (tmp_path / "mine.yaml").write_text("times: 2")
    return tmp_path


@pytest.mark.parametrize(
    "command",
    [
        "-m packtune run mine.py --config mine.yaml name=a",
        "-m packtune run --config=mine.yaml mine.py name=b --nproc 1 name=a",
        "-m packtune run mine.py name=a times=2",
        "mine.py name=a --config mine.yaml",
    ],
)
def test_flags_and_overrides_stand_in_any_order(folder, command):
    assert succeeds(run(sys.executable, *command.split(), cwd=folder)) == "aa\n"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("rnu", "Did you mean run?"),
        ("run full_stf", "Did you mean full_sft?"),
        ("run mine.yaml", "is not a recipe"),
        ("run quickstart", "RECIPE --config quickstart"),
        ("run mine.py mine.yaml", "--config FILE"),
        ("run --config quickstart train.seed=1", "Name the recipe"),
        ("run mine.py --config quickstrat", "Did you mean quickstart?"),
        ("run mine.py --times 2", "settings take no dashes"),
        ("run mine.py --nproc 0", "--nproc must be 1 or more"),
        ("run mine.py nmae=a", "Did you mean name?"),
        ("run mine.py name=file", "absent/notes.txt: No such file"),
        ("validate mine.py times=often", "times must be a whole number"),
    ],
)
def test_a_mistake_gives_one_message(folder, command, message):
    assert message in refusal(packtune(*command.split(), cwd=folder))


def test_a_bug_keeps_its_traceback(folder):
    result = packtune("run", "mine.py", "times=0", cwd=folder)
    assert result.returncode == 1
    assert 'File "mine.py", line 14' in result.stderr


@pytest.mark.parametrize(
    ("command", "text"),
    [("--help", "export"), ("ls", "quickstart"), ("run full_sft --config quickstart lr=1", "optimizer.lr")],
)
def test_help_listings_and_misspelt_keys_do_not_wait_for_heavy_imports(command, text):
    result = packtune(*command.split(), env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert text in result.stdout + result.stderr
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "packtune.commands.cli" in imported
    assert not imported & {"torch", "transformers", "numpy", "huggingface_hub", "rich"}


def test_a_mistake_is_found_before_a_copied_recipe_is_imported(tmp_path):
    imports = "import absent\nfrom packtune.config import (\n    Config,\n    ConfigWithLora,\n)\n"
    (tmp_path / "mine.py").write_text(imports + "run_recipe(\n    main, ConfigWithLora\n)\n")
    assert "Did you mean lora.rank?" in refusal(packtune("run", "mine.py", "lora.rnak=1", cwd=tmp_path))


def test_cp_never_overwrites(tmp_path):
    succeeds(packtune("cp", "quickstart", "new/", cwd=tmp_path))
    copy = tmp_path / "new/quickstart.yaml"
    assert copy.read_bytes() == (ROOT / "configs/quickstart.yaml").read_bytes()
    copy.write_text("edited")
    assert "exists" in refusal(packtune("cp", "configs/quickstart.yaml", "new", cwd=tmp_path))
    assert copy.read_text() == "edited"


def test_cp_to_a_full_disk_leaves_no_half_of_a_file(tmp_path):
    command = ["sh", "-c", 'ulimit -f 1; exec "$@"', "sh", *PACKTUNE, "cp", "full_sft", "."]
    assert "free space" in refusal(run(*command, cwd=tmp_path, env={"PYTHONDONTWRITEBYTECODE": "1"}))
    assert not list(tmp_path.iterdir())


def test_validate_knows_a_copied_recipes_own_keys_and_writes_nothing(tmp_path):
    own = (
        "from dataclasses import dataclass\n@dataclass\nclass Config(Config):\n    knob: int = 1\n\ndef main("
    )
    (tmp_path / "mine.py").write_text((ROOT / "recipes/full_sft.py").read_text().replace("def main(", own))
    env = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    result = packtune("validate", "mine.py", "--config", "quickstart", "knob=2", cwd=tmp_path, env=env)
    assert "is valid" in succeeds(result)
    assert [path.name for path in tmp_path.iterdir()] == ["mine.py"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=absent.jsonl", "No such file"),
        ("data.eval=absent.jsonl", "No such file"),
        ("data.train.columns.promt=text", "unknown name"),
        ("model.path=./absent", "no such file or folder"),
        ("model.path=gpt", "model_type gpt9"),
        ("model.path=configs/tiny_llama", "has no model.safetensors"),
        ("tokenizer.path=./absent", "absent"),
        ("tokenizer.chat_template=absent.jinja", "absent.jinja"),
        ("parallel.replicas=3", "must divide"),
        ("output_dir=gpt/config.json", "is a file"),
    ],
)
def test_validate_refuses_what_a_run_would(tmp_path, monkeypatch, override, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gpt").mkdir()
    (tmp_path / "gpt/config.json").write_text(json.dumps({"model_type": "gpt9"}))
    with pytest.raises(UserError, match=message):
        validate(load_config(Config, "quickstart", [override]), ranks=2)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc only")
def test_freed_memory_stays_with_the_process():
    script = """
from packtune.launch import keep_freed_memory

def megabytes_kept():
    resident = lambda: int(open("/proc/self/statm").read().split()[1]) * 4096 // 10**6
    before = resident()
    len(b"x" * int("100_000_000"))
    return resident() - before

print(megabytes_kept())
keep_freed_memory()
print(megabytes_kept())
"""
    untuned, tuned = map(int, succeeds(run(sys.executable, "-c", script)).split())
    assert untuned < 2 < tuned
