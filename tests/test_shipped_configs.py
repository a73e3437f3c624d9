import sys

import pytest
import tiny

from packtune.commands import cli
from packtune.shipped import ROOT, shipped_files

MODEL_CONFIGS = [
    file for file in shipped_files("config") if file.stem.endswith(("_full", "lora", "dpo", "distill"))
]


@pytest.mark.parametrize("config", MODEL_CONFIGS, ids=lambda file: file.stem)
def test_the_command_in_a_models_config_is_valid_and_listed(config, tmp_path, monkeypatch, capsys):
    title, command = (line.removeprefix("# ") for line in config.read_text().splitlines()[:2])
    recipe = command.split()[2]
    assert f"--config {config.stem} " in command and recipe in title
    cli.print_listing()
    assert title in capsys.readouterr().out
    assert f"`{config.stem}`" in (ROOT / "docs/configuration.md").read_text()

    monkeypatch.chdir(tmp_path)
    tiny.write_chats(tmp_path / "my.jsonl", 2)
    monkeypatch.setattr(sys, "argv", command.replace(" run ", " validate ").split())
    monkeypatch.setattr(sys, "path", list(sys.path))
    cli.main()
    assert capsys.readouterr().out.startswith("The config is valid. Not looked up on the hub: ")
