"""docs/coming-from.md, the other trainers' config classes and the loader's advice agree."""

import inspect
import re
from dataclasses import dataclass, fields
from pathlib import Path

import pytest

from packtune.config import Config, ConfigWithLora, DistillConfig, DpoConfig
from packtune.config.load import key_types, load_config
from packtune.config.other_names import OTHER_NAMES
from packtune.errors import UserError

PAGE = (Path(__file__).parents[1] / "docs/coming-from.md").read_text()
SCHEMAS = {"LoRA": ConfigWithLora, "DPO": DpoConfig, "Distillation": DistillConfig}  # by heading
SETTINGS = key_types(DpoConfig) | key_types(DistillConfig)
SECTIONS = "|".join({key.partition(".")[0] for key in SETTINGS})


def settings_in(text):
    return re.findall(rf"\b(?:{SECTIONS})\.\w+", text)


def page_rows():
    """Of each row of equivalents: its recipe's schema, axolotl's keys, TRL's keys, and packtune's cell."""
    for section in PAGE.split("\n## "):
        if "\n| torchtune | axolotl | TRL | packtune |" in section:
            for row in re.findall(r"^\|.*", section, re.MULTILINE)[2:]:
                _, axolotl, trl, ours = row[1:-1].split("|")
                keys = (re.findall(r"`(.*?)`", cell) for cell in (axolotl, trl))
                yield SCHEMAS.get(section.partition("\n")[0], Config), *keys, ours


ROWS = list(page_rows())


def refusal(schema, key):
    with pytest.raises(UserError) as error:
        load_config(schema, None, [f"{key}=1"])
    return str(error.value).removeprefix(key)


def test_the_pages_trl_names_are_fields_of_its_classes(monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    import trl
    from peft import LoraConfig
    from transformers import EarlyStoppingCallback
    from trl.experimental.cpo import CPOConfig
    from trl.experimental.gkd import GKDConfig

    common = [trl.SFTConfig, trl.ModelConfig, trl.ScriptArguments, trl.DatasetMixtureConfig, LoraConfig]
    classes = {DpoConfig: [trl.DPOConfig, CPOConfig], DistillConfig: [GKDConfig]}
    assert {schema for schema, *_ in ROWS} == {Config, *SCHEMAS.values()}
    for schema, _, keys, _ in ROWS:
        known = {field.name for each in classes.get(schema, common) for field in fields(each)}
        assert set(keys) <= known | set(inspect.signature(EarlyStoppingCallback).parameters)


def test_the_loader_gives_each_of_the_pages_keys_the_pages_setting():
    for schema, axolotl, trl, ours in ROWS:
        for key in axolotl + trl:
            message = refusal(schema, key)
            if ours.startswith(" None"):
                assert not settings_in(message) and "lists the settings" not in message, key
            else:
                assert set(settings_in(message)) & set(settings_in(ours)), key
                assert set(re.findall(r"Did you mean (\S+)\?", message)) <= set(settings_in(ours)), key


def test_every_setting_that_the_page_or_the_advice_names_exists():
    last_cells = re.findall(r"([^|\n]*)\|$", PAGE, re.MULTILINE)
    text = re.sub(r"\]\(.*?\)", "", " ".join([*last_cells, *OTHER_NAMES.values()]))  # without links
    assert set(settings_in(text)) - SETTINGS.keys() == set()


@pytest.mark.parametrize(
    ("schema", "key", "advice"),
    [
        (ConfigWithLora, "base_model", "Did you mean model.path?"),
        (ConfigWithLora, "lora.r", "Did you mean lora.rank?"),
        (Config, "load_in_4bit", "The lora_sft recipe has lora.quantize."),
        (Config, "beta", "The dpo recipe has dpo.beta. The distill recipe has distill.kl."),
        (Config, "neftune_noise_alpha", "packtune does not have this feature."),
        (Config, "curriculum_sampling", "docs/configuration.md lists the settings."),
        # Our own keys, misspelt or in the wrong section, are not taken for another trainer's.
        (Config, "exprot.dtype", "Did you mean export.dtype?"),
        (Config, "train.tokens", "Did you mean batch.tokens?"),
        (Config, "data.packing", "Did you mean batch.packing?"),
        (ConfigWithLora, "model.adapter", "Did you mean lora.adapter?"),
    ],
)
def test_advice(schema, key, advice):
    assert refusal(schema, key) == f" is not a setting. {advice}"


def test_a_recipe_with_settings_of_its_own_is_not_told_of_ones_that_it_lacks():
    @dataclass
    class Mine:
        learning_rates: str = ""
        epochs: int = 1

    assert refusal(Mine, "num_epochs").endswith("Did you mean epochs?")


def test_a_pasted_config_gets_all_its_keys_answered_at_once(tmp_path):
    (file := tmp_path / "theirs.yaml").write_text("base_model: a/b\nnum_epochs: 2\ntrain: {learning_rate: 1}")
    with pytest.raises(UserError, match=r"(?s)model\.path.*train\.epochs.*optimizer\.lr"):
        load_config(Config, str(file))
