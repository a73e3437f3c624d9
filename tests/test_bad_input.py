"""Bad settings, paths and config files get one message, within caps on memory and processor time."""

import os
import random
from pathlib import Path

import pytest
from commands import PACKTUNE, refusal, run
from training.jobs import forked

from packtune.config import Config, ConfigWithLora
from packtune.config.data import MockSource
from packtune.config.load import alternatives, key_types, load_config
from packtune.errors import UserError
from packtune.shipped import user_path

RUN = ["run", "lora_sft", "--config", "quickstart"]
CLEAR_SCREEN = "\x1b[2J"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("loop").symlink_to("loop")


def capped(*arguments, megabytes=300, seconds=15):
    """Processor time is capped, since a busy machine stretches the clock's."""
    limits = f'ulimit -d {megabytes * 1024}; ulimit -t {seconds}; exec "$@"'
    return run("sh", "-c", limits, "sh", *PACKTUNE, *arguments, env={"HF_HUB_OFFLINE": "1"})


def multiplying(first, form, levels=9):
    """A list of anchors, each of which names the one before it nine times."""
    rest = [f"&a{n + 1} " + form % ", ".join([f"*a{n}"] * 9) for n in range(levels)]
    return f"[&a0 {first}, {', '.join(rest)}]"


YAML = {
    "aliases": (multiplying("x", "[%s]"), "too large"),
    "merges": (multiplying("{k: v}", "{<<: [%s]}", levels=8), "too large"),
    "long text, aliased": (multiplying("x" * 50_000, "[%s]", levels=4), "too large"),
    "many values": ("[" + "x," * 60_000 + "]", "too large"),
    "many interpolations": ("'" + "${" * 60_000 + "'", "too large"),
    "list in itself": ("[&a [*a]]", "its own anchor"),
    "merge with itself": ("[&a {<<: *a}]", "its own anchor"),
    "deep": ("[" * 20_000 + "]" * 20_000, "levels deep"),
    "deep by aliases": ("[&a0 x" + "".join(f", &a{n + 1} [*a{n}]" for n in range(2000)) + "]", "levels deep"),
}


@pytest.mark.parametrize("in_file", [True, False])
@pytest.mark.parametrize("case", YAML)
def test_yaml_that_explodes(case, in_file):
    value, cause = YAML[case]
    Path("my.yaml").write_text(f"data.train: {value}")
    message = refusal(capped(*RUN, "--config=my.yaml" if in_file else f"data.train={value}"))
    assert cause in message and len(message) < 2500


def test_a_huge_file_is_not_read():
    with Path("huge.bin").open("wb") as file:
        file.truncate(2**33)
    assert "too large" in refusal(capped(*RUN, "--config=huge.bin"))
    assert "not a recipe" in refusal(capped("run", "huge.bin"))


@pytest.mark.parametrize(
    "override",
    [
        "data.train" + ".a" * 2000 + "=1",
        "data.split=" + "[" * 100_000,
        "data.split=" + "9" * 100_000 + "x,1",
        "data.split=" + "9" * 400 + ",1",
        "ab" * 50_000 + "=1",
        "train.seed=" + "\\" * 100_000,
        "optimizer.betas=[!!int x, !!timestamp 2026-99-99]",
        'output_dir="\\UFFFFFFFF"',
        "--nproc=1000000",
    ],
    ids=lambda override: override[:20],
)
def test_odd_overrides(override):
    assert len(refusal(capped(*RUN, override))) < 2500


def test_aliases_merges_and_tags_of_an_ordinary_config_work():
    Path("my.yaml").write_text(
        "model.path: a/b\noptimizer.lr: !!float 1e-3\n"
        "data.train: [&first {path: a, system_prompt: Be brief}, {<<: *first, path: b}]"
    )
    cfg = load_config(Config, "my.yaml")
    assert cfg.optimizer.lr == 1e-3
    assert [(each.path, each.system_prompt) for each in cfg.data.train_sources()] == [
        ("a", "Be brief"),
        ("b", "Be brief"),
    ]


NUMBERS = key_types(ConfigWithLora) | {
    f"data.train.{key}": hint for key, hint in key_types(MockSource).items()
}


@pytest.mark.parametrize(
    "key", [key for key, hint in NUMBERS.items() if {int, float} & {*alternatives(hint)}]
)
def test_every_number_has_limits(key):
    for value in (10**18, 2**63, 10**400, "9" * 5000, "1e400", "nan", -(10**18)):
        with pytest.raises(UserError, match=key.rpartition(".")[2]):
            load_config(ConfigWithLora, "quickstart", ["data.train=mock", f"{key}={value}"])


@pytest.mark.parametrize(
    "overrides",
    [
        f"train.epochs={10**18}",
        f"train.epochs={10**9} batch.tokens=100",
        f"lora.rank={10**6}",
        f"data.train=mock data.train.documents={10**10}",
        f"data.train=mock data.train.min_seq_len={10**9} data.train.max_seq_len={10**9}",
    ],
)
def test_absurd_numbers(overrides):
    assert "at most" in refusal(capped(*RUN, *overrides.split()))


def test_steps_of_too_many_epochs_are_not_counted():
    settings = ["--config=pretrain_tiny", "train.epochs=1000000", "output_dir=out"]
    assert "train.epochs is at most" in forked("-m", "packtune", "run", "pretrain", *settings).stderr


BAD_PATHS = {
    "~nosuchuser/x": "no such user",
    "loop/x": "symbolic links",
    "x" * 300: "too long",
    "x/" * 3000: "too long",
    "a\\0b": "is not a path",
    "\\ud800": "is not a path",
}
PATH_KEYS = ["model.path", "tokenizer.path", "tokenizer.chat_template", "data.cache_dir", "output_dir"]


@pytest.mark.parametrize(
    "form", [*(f"{key}=%s" for key in PATH_KEYS), "data.train=%s", "data.eval=[a, %s]", "data.train.path=%s"]
)
def test_every_path_in_the_settings_is_checked(form):
    for path, cause in BAD_PATHS.items():
        with pytest.raises(UserError, match=cause):
            load_config(Config, "quickstart", [form % f'"{path}"'])


@pytest.mark.parametrize("path", ["~nosuchuser/x", "loop/x"])
@pytest.mark.parametrize("command", ["run %s", "run full_sft --config %s", "cp quickstart %s"])
def test_paths_in_arguments(command, path):
    assert BAD_PATHS[path] in refusal(capped(*(command % path).split()))


@pytest.mark.parametrize("command", ["export %s out", "generate %s --prompt a", "inspect a --plot %s"])
def test_paths_in_the_arguments_of_tools(command):
    result = forked("-m", "packtune", *(command % "~nosuchuser/x").split())
    assert "no such user" in refusal(result)


def test_a_name_may_start_with_a_tilde(tmp_path):
    Path("~old.csv").touch()
    for path in ("~old.csv", "./~old.csv", "./~new/run"):
        assert Path(user_path(path)).expanduser() == tmp_path / path
    assert user_path("~/runs") == "~/runs"


def test_any_path_is_refused_or_can_be_resolved():
    pieces = ["~", "/", "/", ".", "..", "loop", "nosuchuser", "\0", "x" * 200, "\udcff", "\ud800"]
    draw, accepted = random.Random(0), 0
    for _ in range(3000):
        try:
            path = user_path("".join(draw.choices(pieces, k=draw.randint(1, 5))))
        except UserError:
            continue
        accepted += Path(path).expanduser().resolve().is_absolute()
    assert 500 < accepted < 2500


@pytest.mark.parametrize(
    "command", ["%s", "ls %s", "run %s", "cp quickstart %s", "run full_sft --config=key.yaml", "run bug.py"]
)
def test_escape_codes_are_spelt_out(command):
    Path("key.yaml").write_text('"\\e[2J": 1')
    Path("bug.py").write_text("raise RuntimeError(chr(27) + '[2J')  # before run_recipe")
    result = capped(*command.replace("%s", CLEAR_SCREEN).split())
    assert "\x1b" not in result.stdout + result.stderr
    assert "\\x1b[2J" in result.stdout + result.stderr


def test_a_run_says_nothing_that_a_terminal_would_act_on(capsys):
    from packtune.training.ranks.world import World

    World("cpu").say(f"Resuming {CLEAR_SCREEN}\r{os.fsdecode(bytes([255]))}")
    assert capsys.readouterr().out == "Resuming \\x1b[2J\\r\\udcff\n"
