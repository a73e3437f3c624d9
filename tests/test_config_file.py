import json
import re
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtune.config import Config, ConfigWithLora, DistillConfig, DpoConfig
from packtune.config.batch import BatchConfig
from packtune.config.data import Source
from packtune.config.load import config_yaml, key_types, load_config
from packtune.config.model import LoraConfig
from packtune.errors import UserError
from packtune.shipped import ROOT

MINIMAL = "model:\n  path: owner/model\ndata:\n  train: chats.jsonl\n"


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    file = tmp_path_factory.mktemp("config") / "my.yaml"

    def load(*overrides, text=MINIMAL, schema=Config):
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(schema, str(file), overrides)

    return load


def test_the_command_line_beats_the_file_which_beats_the_defaults(load):
    cfg = load("train.seed=3", text=MINIMAL + "train:\n  seed: 1\n  epochs: 2\noptimizer.lr: 1e-5\nlog:\n")
    assert (cfg.train.seed, cfg.train.epochs, cfg.optimizer.lr, cfg.batch.size) == (3, 2, 1e-5, 32)
    assert cfg.tokenizer.path == "owner/model"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimiser.lr=1e-4", "Did you mean optimizer.lr?"),
        ("lr=1e-4", "Did you mean optimizer.lr?"),
        ("lora.rank=8", "Run lora_sft"),
        ("train.learning_rate=1e-4", "Did you mean optimizer.lr?"),
        ("data.max_seq_len=9", "Did you mean data.max_length?"),
        ("gradient_accumulation_steps=4", "Did you mean batch.size?"),
        ("save_steps=100", "Did you mean checkpoint.every?"),
        ("train.bf16=true", "Did you mean train.precision?"),
        ("train.bf16_weight=true", "Did you mean train.bf16_weights?"),
        ("lora_r=8", "Run lora_sft"),
        ("batch_size=9", "Did you mean batch.size?"),
        ("data.train=[{path: a, wieght: 2}]", "Did you mean weight?"),
        ("data.train=[{path: a, weight: heavy}]", "weight must be a number"),
        ("data.train_on=asistant", "Did you mean assistant?"),
        ("train.steps=1.5", "train.steps must be a whole number"),
        ("train.epochs=null", "train.epochs must be a number"),
        ("train.eval_every=week", "such as 0.25epoch"),
        ("checkpoint.every=0epoch", "such as 0.25epoch"),
        ("train.patience=2", "Set train.eval_every too"),
        ("optimizer.min_lr=1", "optimizer.min_lr must be 0 or more and at most"),
        ("optimizer.decay=9", "optimizer.schedule=wsd"),
        ("optimizer.lr=nan", "optimizer.lr must be a number"),
        ("optimizer.betas=0.9", "must be a list"),
        ("optimizer.betas.2=0.9", "optimizer.betas.2"),
        ("data.shuffle=maybe", "true or false"),
        ("batch.size=0", "above 0"),
        ("model=owner/model", "Set one of its keys: model.path"),
        ("train.deterministic", "Write key=value"),
        ("output_dir=", "Write key=value"),
        ("data.train=[]", "Not set: data.train"),
        ("data.train=[a, [b]", "data.train=[a, [b]: while parsing"),
    ],
)
def test_a_bad_override_is_refused_with_its_remedy(load, override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(override)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Not set: model.path, data.train"),
        (MINIMAL + "data:\n  shuffle: false\n", "line 5: data is given twice"),
        (MINIMAL + "data.train: other.jsonl\n", "data.train is given twice"),
        (MINIMAL + "  shufle: false\n", "my.yaml: data.shufle is not a setting. Did you mean data.shuffle?"),
        (MINIMAL + "\tshuffle: false\n", "line 5"),
        (MINIMAL + "batch: {size: 4, tokens: 100}", "both set"),
        (MINIMAL + "output_dir: !!python/name:os.getcwd", "line 5"),
        (MINIMAL.replace("path: ", "path:\xa0"), "non-breaking space"),
        ("- model\n", "must hold `key: value` lines"),
        ("output_dir: café".encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_remedy(load, text, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(text=text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(load, encoding):
    text = MINIMAL + "output_dir: café\n"
    assert load(text=text.replace("\n", "\r\n").encode(encoding)) == load(text=text)


@pytest.mark.parametrize(
    "name", ["007", "1e5", "1.10", "no", "2026-01-01", "12:30", "${HOME}/x", "???", "a=b"]
)
def test_text_that_looks_like_something_else_stays_text(load, name):
    from_file = load(text=f"model:\n  path: {name}\ndata:\n  train:\n  - {name}\n  - path: {name}\n")
    assert [from_file.model.path, *(source.path for source in from_file.data.train_sources())] == [name] * 3
    typed = load(f"output_dir={name}", f"data.train={name}")
    assert (typed.output_dir, typed.data.train) == (name, name)


def test_overrides_give_lists_and_reach_into_them(load):
    cfg = load(
        "optimizer.betas=[0.8,0.9]",
        "optimizer.betas.1=0.95",
        "data.train=[{path: a, weight: 1}, {path: b, weight: 1e-1, use_template: no}]",
        "data.train[0].weight=3",
        "data.eval=[ab]*.jsonl",
    )
    assert cfg.optimizer.betas == [0.8, 0.95]
    assert cfg.data.train_sources() == [Source("a", 3.0), Source("b", 0.1, use_template=False)]
    assert cfg.data.eval == "[ab]*.jsonl"


def test_a_plain_path_takes_a_sources_options(load):
    cfg = load("data.train.system_prompt=Be brief: no lists, #1", "data.train.columns.prompt=2024")
    expected = Source("chats.jsonl", columns={"prompt": "2024"}, system_prompt="Be brief: no lists, #1")
    assert cfg.data.train_sources() == [expected]


def test_a_later_layer_replaces_the_other_way_to_say_the_same(load):
    text = MINIMAL + "  eval_share: 0.1\nbatch: {size: 4}\ntrain: {steps: 9}\n"
    cfg = load("batch.tokens=100", "data.eval=test.jsonl", "train.epochs=2", text=text)
    assert (cfg.batch.size, cfg.batch.tokens, cfg.data.eval_share, cfg.train.steps) == (None, 100, 0, None)
    assert load("train.epochs=2", "train.steps=5", text=text).train.steps == 5
    assert load("data.eval_share=0", text=MINIMAL + "  eval: test.jsonl").data.eval == "test.jsonl"


def test_another_model_brings_its_own_tokenizer_to_a_resolved_config(load):
    assert load("model.path=new/model", text=config_yaml(load())).tokenizer.path == "new/model"
    assert load("model.path=new/model", text=MINIMAL + "tokenizer.path: mine").tokenizer.path == "mine"


class Mood(Enum):
    calm = 1
    loud = 2


@dataclass
class OwnConfig(Config):
    batch: BatchConfig = field(default_factory=lambda: BatchConfig(tokens=4096))
    rank: int | str = "auto"
    extras: dict[str, Any] = field(default_factory=dict)
    notes: Path = Path("notes")
    mood: Mood = Mood.calm


def test_a_recipes_own_config_has_its_own_keys_and_defaults(load):
    assert load(schema=OwnConfig).batch == BatchConfig(tokens=4096)
    overrides = ["rank=8", "extras={scale: 1e-5, name: x}", "notes=a/b", "mood=loud"]
    cfg = load(*overrides, text=MINIMAL + "batch: {size: 4}", schema=OwnConfig)
    assert (cfg.rank, cfg.extras, cfg.notes, cfg.mood) == (
        8,
        {"scale": 1e-5, "name": "x"},
        Path("a/b"),
        Mood.loud,
    )
    assert cfg.batch == BatchConfig(size=4)
    assert load(text=config_yaml(cfg), schema=OwnConfig) == cfg


PIECES = [
    "${",
    "}",
    "$",
    "\\",
    "???",
    "null",
    "None",
    "~",
    "'",
    '"',
    "\n",
    " ",
    ": ",
    "#",
    "1e5",
    "é",
    "\x85",
    "<<",
]


@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map("".join), st.floats(1e-9, 1.0))
def test_any_text_survives_loading_and_the_resolved_config_loads_back(load, text, lr):
    quoted = json.dumps(text)
    cfg = load(f"data.train.system_prompt={quoted}", f"output_dir={quoted}", f"optimizer.lr={lr}")
    assert (cfg.data.train_sources()[0].system_prompt, cfg.output_dir, cfg.optimizer.lr) == (text, text, lr)
    assert load(text=config_yaml(cfg)) == cfg


@pytest.mark.parametrize("name", ["quickstart", "quickstart.yaml", "configs/quickstart.yaml"])
def test_the_quickstart_and_its_chats_are_found_from_anywhere(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert len(Path(load_config(Config, name).data.train).read_text().splitlines()) == 100


def test_the_users_own_file_beats_the_shipped_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("quickstart.yaml").write_text(MINIMAL)
    assert load_config(Config, "quickstart.yaml").data.train == "chats.jsonl"
    with pytest.raises(UserError, match="no such config"):
        load_config(Config, "mistyped/quickstart.yaml")


def documented_defaults(text):
    return dict(re.findall(r"^\| `([a-z0-9_.]+)` \| (.*?) \| \S.* \|$", text, re.MULTILINE))


def test_the_manual_lists_every_key_with_its_default(load):
    settings, _, sources = (ROOT / "docs/configuration.md").read_text().partition("## Data sources")
    documented = documented_defaults(settings)
    assert documented.keys() == key_types(DpoConfig).keys() | key_types(DistillConfig).keys()
    required = [key for key, default in documented.items() if default == "required"]
    assert required == ["model.path", "data.train", "teacher.path"]
    overrides = [f"{key}={default.strip('`')}" for key, default in documented.items() if key not in required]
    for schema, sections in ((DpoConfig, ("dpo",)), (DistillConfig, ("teacher", "distill"))):
        given = ["teacher.path=a/b"] * (schema is DistillConfig)
        own = [setting for setting in overrides if setting.startswith(sections)]
        assert load_config(schema, "quickstart", given + own) == load_config(schema, "quickstart", given)
        overrides = [setting for setting in overrides if setting not in own]
    assert load(*(setting for setting in overrides if not setting.startswith("lora."))) == load()
    assert load_config(ConfigWithLora, "quickstart", overrides).lora == LoraConfig()

    documented = documented_defaults(sources)
    assert documented.keys() == key_types(Source).keys()
    overrides = [
        f"data.train.{key}={default.strip('`')}" for key, default in documented.items() if key != "path"
    ]
    assert load(*overrides).data.train_sources() == [Source("chats.jsonl")]
