"""A run depends on no outside file once it has started, trusts nothing damaged, and deletes only its own."""

import json
import random
import shutil
import signal
from dataclasses import fields

import pytest
import tiny
import torch
from safetensors.torch import load_file
from training.jobs import (
    EXPORT,
    LORA,
    RECIPE,
    STOP,
    Job,
    assert_same_run,
    contents,
    in_step,
    read_metrics,
    read_weights,
    refuse,
    succeed,
)

from packtune.atomic import link_or_copy
from packtune.errors import UserError
from packtune.training.reporting.history import drop_metrics_after
from packtune.training.reporting.summary import summarize
from packtune.training.run.checkpoint import verify_checkpoint
from packtune.training.state import RunState, read_state

SMALL_SHARDS = "from packtune.model.weights import save; save.SHARD_BYTES = 60_000"
MINE = ("README.md", ".git/HEAD", "model.Q4_K_M.gguf", "model-mine.safetensors")


@pytest.fixture
def finished(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "finished")


@pytest.fixture
def base(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "base")


@pytest.fixture
def new_marker(tmp_path):
    (tmp_path / "new.jinja").write_text(tiny.CHATML.replace("<|im_end|>", "<|done|>"))
    return f"tokenizer.chat_template={tmp_path / 'new.jinja'}"


def named_contents(folder):
    """Without the model card, which names the base model's folder."""
    return {path.relative_to(folder): x for path, x in contents(folder).items() if b"<!-- packtune" not in x}


def put(*files):
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    return files


def kill_before_change(number, under):
    return f"""
import itertools
changes = itertools.count()
def audit(event, arguments):
    if event in ("os.rename", "os.remove") and {str(under)!r} in str(arguments) and next(changes) == {number}:
        os.kill(os.getpid(), 9)
sys.addaudithook(audit)
"""


@pytest.mark.parametrize("moved", [True, False])
def test_the_base_folder_may_move_or_be_edited_during_a_run(settings, unbroken, base, tmp_path, moved):
    change = f"os.rename('{base}', '{base}-moved')"
    if not moved:
        change = (
            f"[open('{base}/' + n, 'w').write('{{,}}') for n in ('config.json', 'generation_config.json')]"
        )
    succeed(*settings, f"model.path={base}", f"output_dir={tmp_path / 'run'}", before=in_step(1, change))
    assert named_contents(tmp_path / "run/model") == named_contents(unbroken / "model")


@pytest.mark.parametrize("text", ['{"eos_token_id": 2,}', "[2]", '{"eos_token_id": "</s>"}'])
def test_a_bad_generation_config_is_refused_before_the_data(settings, base, tmp_path, text):
    (base / "generation_config.json").write_text(text)
    output = refuse(*settings, f"model.path={base}", f"output_dir={tmp_path / 'run'}")
    assert "generation_config.json" in output and "rows read" not in output
    assert not (tmp_path / "run").exists()


def test_a_config_edited_while_the_data_is_prepared_changes_nothing(settings, unbroken, base, tmp_path):
    edit = f"""
import json, pathlib
from packtune.training import setup
file, load_data = pathlib.Path('{base}/config.json'), setup.load_data
def edit_and_load(*arguments, **options):
    file.write_text(json.dumps(json.loads(file.read_text()) | dict(rms_norm_eps=0.1)))
    return load_data(*arguments, **options)
setup.load_data = edit_and_load
"""
    succeed(*settings, f"model.path={base}", f"output_dir={tmp_path / 'run'}", before=edit)
    assert json.loads((base / "config.json").read_text())["rms_norm_eps"] == 0.1
    assert named_contents(tmp_path / "run/model") == named_contents(unbroken / "model")


def test_a_full_fine_tune_resumes_without_the_base_weights(settings, base, new_marker, tmp_path):
    arguments = [*settings, f"model.path={base}", new_marker, "train.steps=3"]
    succeed(*arguments, f"output_dir={tmp_path / 'unbroken'}")
    assert Job(*arguments, f"output_dir={tmp_path / 'run'}", before=in_step(1, STOP)).wait() == [143]
    (base / "model.safetensors").unlink()
    (base / "generation_config.json").write_text("{,}")
    assert "<|done|>" in succeed(*arguments, f"output_dir={tmp_path / 'run'}", ranks=2)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_lora_run_whose_base_has_gone_saves_its_adapter(settings, base, new_marker, tmp_path):
    arguments = [*settings, f"model.path={base}", new_marker, "train.steps=2"]
    run, unbroken, moved = tmp_path / "run", tmp_path / "unbroken", tmp_path / "moved"
    succeed(*arguments, f"output_dir={unbroken}", script=LORA)
    move = in_step(1, f"os.rename('{base}', '{moved}')")
    assert "--base MODEL" in succeed(*arguments, f"output_dir={run}", script=LORA, before=move)
    assert named_contents(run / "adapter") == named_contents(unbroken / "adapter")
    assert any("trainable_tokens" in name for name in load_file(run / "adapter/adapter_model.safetensors"))
    assert not (run / "model").exists()

    succeed(run, tmp_path / "out", "--base", moved, script=EXPORT)
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), read_weights(unbroken))
    moved.rename(base)
    mine = put(*(run / "adapter" / name for name in (*MINE, "model.safetensors")))
    succeed(*arguments, f"output_dir={run}", script=LORA)
    assert named_contents(run / "model") == named_contents(unbroken / "model")
    assert all(file.read_text() == "mine" for file in mine)


def test_a_lora_merge_has_the_config_that_was_trained(settings, base, tmp_path):
    config = json.loads((base / "config.json").read_text())
    edit = in_step(
        1, f"open('{base}/config.json', 'w').write({json.dumps(config | {'rms_norm_eps': 0.1})!r})"
    )
    arguments = [*settings, f"model.path={base}", "train.steps=1", f"output_dir={tmp_path / 'run'}"]
    succeed(*arguments, script=LORA, before=edit)
    assert json.loads((base / "config.json").read_text()) != config
    assert json.loads((tmp_path / "run/model/config.json").read_text()) == config


def test_every_rank_needs_the_base_weights_of_rank_0(settings, base, tmp_path):
    file = base / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-10_000] + bytes(10_000))
    other = f"rank == 1 and sys.argv.append('model.path={base}')"
    output = refuse(*settings, f"output_dir={tmp_path / 'run'}", ranks=2, before=other)
    assert "Rank 1 needs" in output and "the base model's weights" in output


def test_checkpoints_share_the_weights_in_base_and_nothing_else(tmp_path):
    put(tmp_path / "a/vision.safetensors", tmp_path / "a/config.json")
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=link_or_copy)
    assert {file.name: file.stat().st_nlink for file in (tmp_path / "b").iterdir()} == {
        "vision.safetensors": 2,
        "config.json": 1,
    }


def test_an_edited_module_never_passes_for_finished(settings, tmp_path):
    recipe, module = tmp_path / "mine.py", tmp_path / "scale.py"
    recipe.write_text(RECIPE.read_text() + "\n\ndef later():\n    import scale\n")
    options = {"script": recipe, "cwd": tmp_path}
    module.write_text("SCALE = 1")
    succeed(*settings, "train.steps=1", **options)
    (first,) = tmp_path.glob("runs/*")
    module.write_text("SCALE = 2")
    assert "module that it imports" in refuse(*settings, "train.steps=1", f"output_dir={first}", **options)
    assert "finished" not in succeed(*settings, "train.steps=1", **options)
    assert len(list(tmp_path.glob("runs/*/model"))) == 2
    assert "code has changed" in succeed(*settings, "train.steps=2", f"output_dir={first}", **options)


def test_a_trial_does_not_spoil_the_real_run(settings, unbroken, tmp_path):
    succeed(*settings, "train.steps=2", cwd=tmp_path)
    (trial,) = tmp_path.glob("runs/*")
    succeed(*settings, cwd=tmp_path)
    (real,) = set(tmp_path.glob("runs/*")) - {trial}
    assert_same_run(real, unbroken, tolerance=0)
    assert len(read_metrics(trial)) == 2


@pytest.mark.parametrize("linked", [False, True])
def test_extending_keeps_the_users_files_and_drops_stale_weights(settings, finished, tmp_path, linked):
    model = finished / "model"
    if linked:
        model.symlink_to(model.rename(tmp_path / "elsewhere"))
    mine = put(*(model / name for name in (*MINE, "adapter_model.safetensors")))
    mine += put(
        *(finished / "checkpoints" / n for n in ("notes", "step-1/a", "step-000001/a", "step-000008/a"))
    )
    arguments = [*settings, "checkpoint.keep=1", f"output_dir={finished}"]
    succeed(*arguments, "train.steps=10", before=SMALL_SHARDS)
    assert not (model / "model.safetensors").exists() and len(list(model.glob("model-0*"))) > 1
    succeed(*arguments, "train.steps=11")
    assert (model / "model.safetensors").exists() and not [*model.glob("model-0*"), *model.glob("*index*")]
    assert all(file.read_text() == "mine" for file in mine) and model.is_symlink() == linked
    assert not [*finished.glob("checkpoints/step-000009"), *finished.glob("checkpoints/step-000010")]


def test_a_new_run_may_have_links_for_its_outputs(settings, tmp_path):
    for folder in ("run", "empty"):
        (tmp_path / folder).mkdir()
    (tmp_path / "run/model").symlink_to(tmp_path / "not yet/model")
    (tmp_path / "run/checkpoints").symlink_to(tmp_path / "empty")
    succeed(*settings, "train.steps=1", f"output_dir={tmp_path / 'run'}")
    assert (tmp_path / "not yet/model/model.safetensors").exists() and (
        tmp_path / "empty/step-000001"
    ).exists()


def test_a_kill_never_leaves_a_mix_of_two_sharded_models(settings, tmp_path):
    start = tmp_path / "start"
    succeed(*settings, "train.steps=1", f"output_dir={start}", before=SMALL_SHARDS)
    put(start / "model/README.md")
    old = named_contents(start / "model")
    succeed(
        *settings,
        "train.steps=2",
        f"output_dir={shutil.copytree(start, tmp_path / 'new')}",
        before=SMALL_SHARDS,
    )
    new = named_contents(tmp_path / "new/model")
    for change in range(100):
        folder = shutil.copytree(start, tmp_path / str(change))
        arguments = [*settings, "train.steps=2", f"output_dir={folder}"]
        if Job(*arguments, before=kill_before_change(change, folder / "model") + SMALL_SHARDS).wait() == [0]:
            break
        left = {name: data for name, data in named_contents(folder / "model").items() if len(name.parts) == 1}
        assert left.items() <= old.items() or left.items() <= new.items()
        assert left in (old, new) or not (folder / "model/model.safetensors.index.json").exists()
        succeed(*arguments, before=SMALL_SHARDS)
        assert named_contents(folder / "model") == new
    assert 5 <= change < 99


@pytest.mark.parametrize("dest", ["new", "empty", "link", "dangling"])
def test_a_killed_export_does_not_block_the_retry(unbroken, tmp_path, dest):
    for change in (0, 5):  # before anything has moved, and when some files have
        target = tmp_path / f"target-{change}"
        path = target if dest in ("new", "empty") else tmp_path / f"link-{change}"
        if dest in ("empty", "link"):
            target.mkdir()
        elif change:
            break  # A new folder appears by one rename.
        if path != target:
            path.symlink_to(target)
        job = Job(unbroken, path, script=EXPORT, before=kill_before_change(change, target))
        assert job.wait() == [-signal.SIGKILL] and not (target / "model.safetensors").exists()
        succeed(unbroken, path, script=EXPORT)
        assert named_contents(target) == named_contents(unbroken / "model")
    assert not list(tmp_path.rglob("*partial"))


def test_a_flipped_bit_or_a_lost_file_is_found_by_one_rank(finished):
    checkpoint, rng = finished / "checkpoints/step-000009", random.Random(0)
    files = contents(checkpoint)
    del files[checkpoint / "state.json"]
    assert len(files) >= 5
    for file, data in files.items():
        at = rng.randrange(len(data))
        file.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        refusals = []
        for rank in range(3):
            try:
                verify_checkpoint(checkpoint, rank, 3)
            except UserError as error:
                refusals.append(str(error))
        assert len(refusals) == 1 and str(file) in refusals[0]
        file.unlink()
        with pytest.raises(UserError, match=file.name):
            verify_checkpoint(checkpoint)
        file.write_bytes(data)
    assert verify_checkpoint(checkpoint).step == 9


@pytest.mark.parametrize("name", ["shard-00000.safetensors", "base/config.json"])
def test_a_changed_checkpoint_is_neither_exported_nor_resumed(settings, finished, tmp_path, name):
    file = finished / "checkpoints/step-000009" / name
    file.write_bytes(file.read_bytes()[:-100] + bytes(100))
    before = contents(finished)
    assert name in refuse(finished, tmp_path / "out", script=EXPORT)
    assert name in refuse(*settings, "train.steps=10", f"output_dir={finished}", ranks=2)
    assert contents(finished) == before and not (tmp_path / "out").exists()


def test_each_field_of_a_state_is_checked(unbroken, tmp_path):
    state, file = json.loads((unbroken / "run.json").read_text()), tmp_path / "state.json"
    edits = [{known.name: value} for known in fields(RunState) for value in (-1, [None])]
    edits += [{known.name: 1.5} for known in fields(RunState) if known.name != "best_loss"]
    edits += [{known.name: 1 if known.type is bool else True} for known in fields(RunState)]
    edits += [{"step": "9"}, {"step": None}, {"step": 10}, {"checksums": {"a": 1}}, {"packtune_format": "1"}]
    edits += [{"adapter": {}}, {"adapter": {"base_model_name_or_path": "a", "r": "16"}}]
    for text in [*(json.dumps(state | edit) for edit in edits), "", "[]", "null", "[" * 100_000]:
        file.write_text(text)
        with pytest.raises(UserError, match=r"state\.json is .*damaged"):
            read_state(file)
    file.write_text(json.dumps(state, indent=1).replace("\n", "\r\n"), encoding="utf-8-sig")
    assert read_state(file) == read_state(unbroken / "run.json")


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("run.json", {"identity": []}),
        ("checkpoints/step-000009/state.json", {"step": 7}),
        ("checkpoints/step-000009/state.json", {"shard_bytes": []}),
    ],
)
def test_an_edited_state_gets_one_message(settings, finished, name, edit):
    (finished / name).write_text(json.dumps(json.loads((finished / name).read_text()) | edit))
    assert name in refuse(*settings, "train.steps=10", f"output_dir={finished}")


@pytest.mark.parametrize("seed", range(20))
def test_no_edit_of_the_metrics_costs_a_step_that_a_checkpoint_holds(unbroken, tmp_path, monkeypatch, seed):
    monkeypatch.setattr("packtune.training.reporting.summary.find_spec", lambda _: None)
    rng, file = random.Random(seed), tmp_path / "metrics.jsonl"
    lines, step = (unbroken / "metrics.jsonl").read_bytes().splitlines(), rng.randint(1, 9)
    file.write_bytes(b"\n".join(lines[:step]))
    expected = summarize(tmp_path)
    strays = [b"", b"  ", b'{"step": 3, "lo', b"\0\0\0", b"\xff", b"[1]", b"{}", b'{"step": "2"}', b"# mine"]
    kept = lines[:step]
    for stray in rng.sample([*strays, b'{"step": 1, "loss": null}'], 4):
        kept.insert(rng.randrange(len(kept)), stray)
    bom, end = rng.choice([b"", b"\xef\xbb\xbf"]), rng.choice([b"\n", b"\r\n"])
    file.write_bytes(bom + end.join(kept + lines[step:]) + rng.choice([b"", end, end + b'{"step": 10, "l']))
    drop_metrics_after(step, file)
    assert file.read_bytes().splitlines() == [bom + kept[0], *kept[1:]] and file.read_bytes().endswith(b"\n")
    assert summarize(tmp_path) == expected


def test_a_run_is_extended_past_an_edited_metrics_file(settings, finished):
    file = finished / "metrics.jsonl"
    edited = b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n\r\n").replace(b'"step":4,', b"")
    file.write_bytes(edited)
    assert "Steps          10" in succeed(*settings, "train.steps=10", f"output_dir={finished}")
    assert json.loads(file.read_bytes().removeprefix(edited))["step"] == 10
