import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tiny
from tokenizers import Tokenizer

from packtune.config.data import DataConfig, TokenizerConfig
from packtune.data import stages
from packtune.data.load import load_data, open_ledgers
from packtune.data.stages import standard_stages
from packtune.data.store import cache
from packtune.data.store.token_store import PARTS
from packtune.data.tokenizer import load_tokenizer
from packtune.errors import UserError

GOOD = {"prompt": "the cat", "completion": "sees a bird."}
LONG = {"prompt": "one two " * 40, "completion": "red"}
EMPTY = {"prompt": "the cat", "completion": ""}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "personal"))
    monkeypatch.setattr(stages, "CHUNK_ROWS", 4)


@pytest.fixture
def load(tiny_model):
    def load(train, seed=0, model=tiny_model, own=(), **settings):
        cfg = DataConfig(train=train, **{"max_length": 400} | settings)
        return load_data(
            cfg, [*standard_stages(cfg, load_tokenizer(TokenizerConfig(str(model)))), *own], seed
        )

    return load


@pytest.fixture
def reads(monkeypatch):
    """The names of the files that were parsed."""
    names, read = [], stages.read_records
    monkeypatch.setattr(stages, "read_records", lambda file, *s: names.append(file.name) or read(file, *s))
    return names


def write(name, rows):
    file = Path(name)
    file.parent.mkdir(exist_ok=True, parents=True)
    file.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return name


def numbered(name, count):
    return write(name, [{"prompt": name, "completion": str(n)} for n in range(count)])


def places(data, epoch=0):
    return [str(data[row].location) for row in data.order(epoch)]


def entries(folder):
    return [path.parent for path in Path(folder).glob("*/summary.json")]


def test_the_store_gives_back_what_transformers_tokenizes(load, tiny_model):
    from transformers import AutoTokenizer

    oracle = AutoTokenizer.from_pretrained(tiny_model)
    chats = [json.loads(line) for line in tiny.write_chats(Path("a.jsonl"), 30).open()]
    data, evaluation = load("a.jsonl")
    assert evaluation is None and len(data) == 30
    for line, (chat, row) in enumerate(zip(chats, data, strict=True), 1):
        ((ids, trained),) = row.samples
        assert row.location == ("a.jsonl", line) and data.row_tokens[line - 1] == len(ids)
        assert oracle.decode(ids) == oracle.apply_chat_template(chat["messages"], tokenize=False).rstrip("\n")
        answers = [m["content"] + "<|im_end|>" for m in chat["messages"] if m["role"] == "assistant"]
        assert oracle.decode(ids[trained]) == "".join(answers)
    assert data.longest_sample == data.row_tokens.max()
    assert data.sources[0].max_token_id == max(row.samples[0].input_ids.max() for row in data)


def test_a_row_of_several_samples_stays_one_row():
    def twice(rows):
        samples = (tiny.sample([5, 6, 7]), tiny.sample([8, 9]))
        return [type(row)(row.location, samples=samples[: row.location.line]) for row in rows]

    data, _ = load_data(DataConfig(train=numbered("a.jsonl", 3)), [twice], seed=0)
    assert [[s.input_ids.tolist() for s in row.samples] for row in data] == [
        [[5, 6, 7]],
        *[[[5, 6, 7], [8, 9]]] * 2,
    ]
    assert data.row_tokens.tolist() == [3, 5, 5] and data.longest_sample == 3


def test_long_text_is_split_into_rows_that_train_every_token_once(load, tiny_model, capsys):
    text = " ".join(tiny.WORDS * 9)
    Path("a.txt").write_text(text)
    data, _ = load("a.txt", max_length=13)
    expected = [*Tokenizer.from_file(str(tiny_model / "tokenizer.json")).encode(text).ids[1:], 2]
    assert np.concatenate([ids[trained] for row in data for ids, trained in row.samples]).tolist() == expected
    assert data.longest_sample == 13 and f"{len(data)} rows read, {len(data)} kept" in capsys.readouterr().out


@pytest.mark.parametrize("setting", ["train", "eval"])
def test_faults_are_refused_with_their_lines_and_remedies_until_allowed(load, reads, capsys, setting):
    files = {"train": write("good.jsonl", [GOOD]), setting: write("a.jsonl", [GOOD, "{", LONG, EMPTY, GOOD])}
    with pytest.raises(UserError) as refusal:
        load(**files, max_length=40)
    for part in (f"data.{setting}: 5 rows read", "a.jsonl:2: ", "a.jsonl:3: ", "#####", "data.truncate=true"):
        assert part in str(refusal.value)
    with pytest.raises(UserError, match="drop_invalid_rows=true"):
        load(**files, max_length=40, drop_long_sequences=True)
    with pytest.raises(UserError, match="drop_long_sequences=true"):
        load(**files, max_length=40, drop_invalid_rows=True)
    loaded = load(**files, max_length=40, drop_invalid_rows=True, drop_long_sequences=True)
    assert sorted(places(loaded[setting == "eval"])) == ["a.jsonl:1", "a.jsonl:5"]
    assert "5 rows read, 2 kept, 3 dropped" in capsys.readouterr().out
    assert reads.count("a.jsonl") == 1


def test_no_row_left_is_an_error_with_the_counts(load):
    with pytest.raises(UserError, match=r"(?s)nothing_to_learn: 2.*invalid: 1.*No row of data.train is left"):
        load(write("a.jsonl", [EMPTY, LONG, "{"]), max_length=40, truncate=True, drop_invalid_rows=True)
    sources = [write("b.jsonl", [GOOD]), write("c.jsonl", [EMPTY])]
    assert places(load(sources)[0]) == ["b.jsonl:1"]
    with pytest.raises(UserError, match=r"No row of c\.jsonl is left to fill its weight"):
        load([{"path": path, "weight": 1} for path in sources])


def test_a_stage_of_ones_own_sees_rows_in_order_and_is_accounted_for(tiny_model):
    seen = set()

    def drop_repeats(rows):
        return [row for row in rows if row.content not in seen and not seen.add(row.content)]

    cfg = DataConfig(train=write("a.jsonl", [{"prompt": "a", "completion": str(n % 7)} for n in range(40)]))
    shipped = standard_stages(cfg, load_tokenizer(TokenizerConfig(str(tiny_model))))
    (ledger,) = open_ledgers(cfg, [*shipped, drop_repeats])
    assert (ledger.total.kept, ledger.total.dropped) == (7, {"drop_repeats": 33})
    assert [row.location.line for row in ledger.dropped_rows("drop_repeats")] == list(range(8, 41))


def test_stages_that_give_no_tokens_are_an_error():
    with pytest.raises(UserError, match=r"a\.jsonl:1: .* List tokenize"):
        load_data(DataConfig(train=numbered("a.jsonl", 1)), [], seed=0)


def test_sources_without_weights_give_each_row_once_an_epoch(load):
    sources = [numbered("a.jsonl", 9), numbered("b.jsonl", 6)]
    in_order = [f"a.jsonl:{n + 1}" for n in range(9)] + [f"b.jsonl:{n + 1}" for n in range(6)]
    assert places(load(sources, shuffle=False)[0], epoch=2) == in_order
    orders = [places(load(sources, seed)[0], epoch) for seed, epoch in [(0, 0), (0, 1), (1, 0), (0, 0)]]
    assert all(sorted(order) == in_order for order in orders)
    assert orders[0] == orders[3] and len(set(map(tuple, orders))) == 3


def test_a_blend_gives_left_over_rows_their_turn(load, capsys):
    data, _ = load(
        [{"path": numbered("a.jsonl", 4), "weight": 3}, {"path": numbered("b.jsonl", 12), "weight": 1}]
    )
    ledger = capsys.readouterr().out
    assert (
        "a.jsonl: 75.0% of rows" in ledger
        and "each repeated 3.00 times" in ledger
        and "8 left over" in ledger
    )
    drawn = Counter(place for epoch in range(3) for place in places(data, epoch))
    assert drawn == {f"a.jsonl:{n + 1}": 9 for n in range(4)} | {f"b.jsonl:{n + 1}": 1 for n in range(12)}


@pytest.mark.parametrize(("rows", "share", "held"), [(40, 0.1, 4), (2, 0.01, 1), (2, 0.99, 1)])
def test_held_out_rows_are_never_trained_and_do_not_follow_the_seed(load, capsys, rows, share, held):
    data, evaluation = load(numbered("a.jsonl", rows), eval_share=share)
    assert len(evaluation) == held and len({*places(data), *places(evaluation)}) == rows == len(data) + held
    assert data.row_tokens.tolist() == [len(row.samples[0].input_ids) for row in data]
    assert f"{held} held out" in capsys.readouterr().out
    assert places(load("a.jsonl", seed=5, eval_share=share)[1], epoch=1) == places(evaluation)
    assert len({data.fingerprint, evaluation.fingerprint, load("a.jsonl")[0].fingerprint}) == 3


def test_a_large_store_is_mapped_and_cannot_be_written_to(load):
    ids = np.arange(300_000) % 300
    data, _ = load(write("a.jsonl", [{"input_ids": ids.tolist()}]), max_length=len(ids))
    stored = data[0].samples[0].input_ids
    assert (stored == ids).all() and isinstance(stored.base.base, np.memmap) and not stored.flags.writeable


def test_one_row_is_too_few_to_hold_out(load):
    with pytest.raises(UserError, match="too few rows"):
        load(numbered("a.jsonl", 1), eval_share=0.5)


def test_the_fingerprint_follows_the_tokens_and_masks_alone(load):
    fingerprint = load(write("a.jsonl", [GOOD] * 9))[0].fingerprint
    assert (
        load(write("b.jsonl", [EMPTY, *[GOOD] * 9]), max_length=99, own=[list])[0].fingerprint == fingerprint
    )
    assert load("a.jsonl", train_on="all")[0].fingerprint != fingerprint
    assert load(write("a.jsonl", [GOOD] * 8))[0].fingerprint != fingerprint


def test_unchanged_data_is_not_tokenized_again(load, reads):
    load(numbered("data/a.jsonl", 5))
    load("data", seed=3, shuffle=False, eval_share=0.2, drop_invalid_rows=True, drop_long_sequences=True)
    load([{"path": "data/a.jsonl", "weight": 2}, {"path": numbered("b.jsonl", 2), "weight": 1}])
    load("b.jsonl", eval="data/a.jsonl", cache_dir="elsewhere")
    Path("data").rename("moved")
    assert places(load("moved/a.jsonl", shuffle=False)[0])[0] == "moved/a.jsonl:1"
    assert reads == ["a.jsonl", "b.jsonl"]
    (entry,) = entries("moved/index-cache")
    described = json.loads((entry / "description.json").read_text())["stages"]
    assert (described[1]["name"], described[1]["arguments"]) == (
        "limit_length",
        {"max_length": 400, "truncate": False},
    )


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("a.jsonl", "bird", "tree"),
        ("model/tokenizer_config.json", "{{ m.content }}", "{{m.content}}!!"),
        ("model/tokenizer.json", '"add_prefix_space": false', '"add_prefix_space": true '),
    ],
)
def test_an_edit_in_place_rebuilds_the_cache(load, tiny_model, file, old, new):
    shutil.copytree(tiny_model, "model")
    before, _ = load(write("a.jsonl", [GOOD]), model="model")
    status = Path(file).stat()
    Path(file).write_text(Path(file).read_text().replace(old, new))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert load("a.jsonl", model="model")[0].fingerprint != before.fingerprint


def test_a_change_to_packtunes_code_rebuilds_the_cache_but_not_one_to_its_comments(tmp_path):
    shutil.copytree(Path(cache.__file__).parents[2], "packtune")
    script = (
        "from packtune.data import config, load; from packtune.data.rows import Row; import sys\n"
        "stage = lambda rows: [Row(row.location, samples=(row.content,)) for row in rows]\n"
        "load.load_data(config.DataConfig(train='ids.jsonl'), [stage], 0)"
    )
    write("ids.jsonl", [{"input_ids": [1, 2]}])
    file = Path("packtune/data/filters.py")
    code = file.read_text() + "class Edited:\n    def method(self):\n        return '# 1'\n"
    reworded = code.replace('"""', '"""So: ', 1).replace("(self):", "(self):  # Why.\n\n        'What.'")
    for built, version in [(1, code), (1, reworded), (2, code.replace("'# 1'", "'# 2'"))]:
        file.write_text(version)
        subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
        assert len(entries("index-cache")) == built


@pytest.mark.parametrize("part", [*PARTS, "summary.json"])
def test_a_damaged_entry_is_rebuilt(load, reads, part):
    load(write("a.jsonl", [GOOD | {"weight": 2}, EMPTY, GOOD]))
    file = entries("index-cache")[0] / part
    whole = file.read_bytes()
    flipped = whole.replace(b'"kept": 2', b'"kept": 1') if part == "summary.json" else b"\x07" + whole[1:]
    for damage in (lambda: file.write_bytes(flipped), lambda: file.write_bytes(whole[:-1]), file.unlink):
        damage()
        assert len(load("a.jsonl")[0]) == 2 and file.read_bytes() == whole
    assert len(reads) == 4


def test_a_large_part_is_hashed_again_only_once_it_has_been_touched(load, reads, monkeypatch):
    monkeypatch.setattr(cache, "ALWAYS_HASHED", -1)
    fingerprint = load(write("a.jsonl", [GOOD, EMPTY]))[0].fingerprint
    hashed, hash_file = [], cache.hash_file
    monkeypatch.setattr(cache, "hash_file", lambda file: hashed.append(file.name) or hash_file(file))
    load("a.jsonl")
    assert not hashed

    file = entries("index-cache")[0] / "tokens.bin"
    whole, status = file.read_bytes(), file.stat()
    while file.stat().st_ctime_ns == status.st_ctime_ns:  # the file system's clock may be coarse
        file.touch()
    load("a.jsonl")
    assert hashed == ["tokens.bin"] and len(reads) == 1
    file.write_bytes(b"\x07" + whole[1:])
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert load("a.jsonl")[0].fingerprint == fingerprint and file.read_bytes() == whole


def test_the_ledger_names_the_columns_left_unread_and_the_files_of_a_folder(load, capsys):
    write("data/a.jsonl", [GOOD, {**GOOD, "schema": "CREATE TABLE", "id": 1, "Body": "a"}])
    write("data/notes.md", ["To do"])
    for _ in ("built", "cached"):
        load({"path": "data"})
        ledger = capsys.readouterr().out
        assert "files of data: a.jsonl, notes.md\n" in ledger and "not read: Body, id, schema\n" in ledger
    load({"path": "data/a.jsonl", "columns": {"context": "body"}})
    assert "not read: id, schema\n" in (ledger := capsys.readouterr().out) and "files of" not in ledger


def test_a_cache_dir_inside_the_data_is_not_data(load, reads):
    write("data/a.jsonl", [GOOD, EMPTY])
    for path in ("data", "data", "data/**/*"):
        assert len(load(path, cache_dir="data/cache")[0]) == 1
    assert reads == ["a.jsonl"] and entries("data/cache") and not Path("data/index-cache").exists()


@pytest.mark.parametrize("kind", ["marked", "mounted", "blocked", "shipped", "hub"])
def test_some_data_is_cached_in_the_users_folder(load, reads, monkeypatch, tmp_path, kind):
    path, mkdir = numbered("configs/a.jsonl", 2), Path.mkdir

    def mkdir_read_only(folder, *mode, **options):
        if "configs" in folder.parts:
            raise OSError(errno.EROFS, "Read-only file system")
        mkdir(folder, *mode, **options)

    if kind == "marked":
        Path("configs").chmod(0o555)
    elif kind == "mounted":
        monkeypatch.setattr(Path, "mkdir", mkdir_read_only)
    elif kind == "blocked":
        Path("configs/index-cache").touch()
    elif kind == "shipped":
        monkeypatch.setattr(cache, "ROOT", tmp_path)
    else:
        monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: "configs")
        path = "hf://datasets/owner/name"
    assert len(load(path)[0]) == len(load(path)[0]) == 2 and reads == ["a.jsonl"]
    assert entries("personal/packtune/index-cache") and not Path("configs/index-cache").is_dir()


def test_a_cache_that_cannot_be_written_is_an_error_and_leaves_no_entry(load):
    with pytest.raises(UserError, match=r"Cannot write the cache in .*Set data\.cache_dir"):
        load(numbered("a.jsonl", 9), cache_dir="a.jsonl/cache")

    def fill_disk(rows):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(UserError, match="No space left"):
        load("a.jsonl", own=[fill_disk])
    assert not [path for path in Path("index-cache").iterdir() if path.is_dir()]


def test_data_that_changes_while_it_is_read_is_not_cached(load):
    def touch(rows):
        os.utime("a.jsonl", (1, 1))
        return rows

    with pytest.raises(UserError, match="changed while it was read"):
        load(numbered("a.jsonl", 3), own=[touch])
    assert not entries("index-cache")


JOB = """
import os, sys, time
from packtune.data import config, load, stages, tokenizer
from packtune.errors import UserError

WORDS = {"sets", "have", "no", "fixed", "order"}

def note(rows):
    with open("builds", "a") as builds:
        print(len(WORDS), file=builds)
    time.sleep(0.5)
    if os.environ["FATE"] == "killed":
        os.kill(os.getpid(), 9)
    if os.environ["FATE"] == "fails":
        raise UserError("the cause")
    return rows

cfg = config.DataConfig(train="a.jsonl", eval="b.jsonl")
shipped = stages.standard_stages(cfg, tokenizer.load_tokenizer(config.TokenizerConfig(sys.argv[1])))
print([data.fingerprint for data in load.load_data(cfg, [*shipped, note], 0, quiet=True)])
"""


def test_of_several_processes_one_builds_and_failures_leave_nothing_behind(tiny_model):
    def run(fate, count):
        options = {"env": os.environ | {"FATE": fate}, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        jobs = [subprocess.Popen([sys.executable, "-c", JOB, tiny_model], **options) for _ in range(count)]
        return [(*job.communicate(), job.returncode) for job in jobs]

    numbered("a.jsonl", 20)
    numbered("b.jsonl", 3)
    assert all(code and b"the cause" in errors for _, errors, code in run("fails", 2))
    assert run("killed", 1)[0][2] == -signal.SIGKILL and not entries("index-cache")
    Path("builds").unlink()
    results = {(output, code) for output, _, code in run("lives", 3)}
    assert len(results) == 1 and results.pop()[1] == 0
    assert Path("builds").read_text().count("\n") == len(entries("index-cache")) == 2
    assert not list(Path("index-cache").glob("*.draft"))
