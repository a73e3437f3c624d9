"""Preparation on several processes."""

import csv
import gzip
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import tiny

from packtune.config.data import DataConfig, TokenizerConfig
from packtune.data import stages, workers
from packtune.data.load import open_ledgers
from packtune.data.rows import Location
from packtune.data.store import sources
from packtune.data.tokenizer import load_tokenizer
from packtune.data.workers import map_in_workers, usable_cores
from packtune.errors import UserError


@pytest.fixture(autouse=True)
def forks(tmp_path, monkeypatch):
    """The workers that were started, none of which may outlive the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(workers, "SECONDS_ALONE", -1)
    monkeypatch.setattr(stages, "CHUNK_ROWS", 7)
    pids, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: pids.append(fork()) or pids[-1])
    yield pids
    for pid in pids:
        with pytest.raises(ChildProcessError):
            os.waitpid(pid, os.WNOHANG)


@pytest.fixture
def prepare(tiny_model, monkeypatch):
    tokenizer = load_tokenizer(TokenizerConfig(str(tiny_model)))

    def prepare(train, cores, before=(), after=()):
        monkeypatch.setattr(sources, "usable_cores", lambda: cores)
        cfg = DataConfig(train=train, max_length=28, cache_dir=f"cache-{cores}")
        return (
            open_ledgers(cfg, [*before, *stages.standard_stages(cfg, tokenizer), *after])[0].accounts[0].rows
        )

    return prepare


def write_every_kind(seed):
    """A folder of good, empty, over-long and broken rows."""
    rng = random.Random(seed)

    def words():
        return " ".join(rng.choices(tiny.WORDS, k=rng.randrange(12)))

    rows = [{"prompt": "a " + words(), "completion": words(), "score": n % 5} for n in range(40)]
    lines = "".join(json.dumps(row) + "\n" + "{\n" * (rng.random() < 0.1) for row in rows)
    Path("d").mkdir()
    Path("d/a.jsonl").write_text(lines + json.dumps(rows[0] | {"late": 1}))
    Path("d/b.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    Path("d/c.json").write_text(json.dumps(rows, indent=1))
    Path("d/d.jsonl").touch()
    with Path("d/e.csv").open("w") as table:
        csv.writer(table).writerows([rows[0], *(row.values() for row in rows)])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "d/f.parquet")
    Path("d/g.txt").write_text(" ".join(tiny.WORDS * 9))
    return "d"


def contents(store):
    return {file.name: file.read_bytes() for file in store.folder.iterdir()}


def keep_high_scores(rows):
    return [row for row in rows if int(row.columns.get("score", 9)) > 1]


def add_a_row_from_elsewhere(rows):
    return [*rows, replace(rows[0], location=Location(f"made-{rows[0].location.line % 3}", 1))]


@pytest.mark.parametrize(
    "own",
    [
        {},
        {"before": [keep_high_scores, add_a_row_from_elsewhere]},
        {"after": [keep_high_scores]},
        {"after": [list], "before": [lambda rows: rows[::-1]]},
    ],
)
def test_the_store_is_the_same_byte_for_byte_on_any_number_of_cores(prepare, forks, own):
    alone = prepare(write_every_kind(len(own)), 1, **own)
    assert not forks and len(alone.tally.dropped) >= 3 and "late" in alone.unread
    assert contents(prepare("d", 3, **own)) == contents(alone) and forks


def test_rows_that_cannot_be_sent_to_a_worker_are_prepared_all_the_same(prepare):
    def attach(rows):
        return [replace(row, columns={"function": lambda: 0}) for row in rows]

    assert prepare(write_every_kind(0), 2, [attach]).fingerprint == prepare("d", 1).fingerprint


def test_workers_parse_too_and_a_users_stage_gets_every_row_in_order_here(prepare, monkeypatch):
    parsed, parse, seen = [], stages.parse_records, []
    monkeypatch.setattr(stages, "parse_records", lambda *given: parsed.append(1) or parse(*given))
    Path("a.jsonl").write_text('{"prompt": "a", "completion": "red", "score": 3}\n' * 99)

    def note(rows):
        seen.extend((row.location.line, row.columns["score"], len(row.samples)) for row in rows)
        return rows

    prepare("a.jsonl", 3, after=[note])
    assert seen == [(line, 3, 1) for line in range(1, 100)] and len(parsed) == 1


def test_a_mapped_column_is_looked_for_in_the_whole_file(prepare):
    row = {"prompt": "a", "completion": "red"}
    Path("a.jsonl").write_text((json.dumps(row) + "\n") * 50 + json.dumps(row | {"rules": "the cat"}))
    assert len(prepare({"path": "a.jsonl", "columns": {"system": "rules"}}, 2)) == 51
    with pytest.raises(UserError, match="has no column 'ruels'"):
        prepare({"path": "a.jsonl", "columns": {"system": "ruels"}}, 2)


def test_a_fault_late_in_a_file_or_in_a_users_stage_ends_the_workers(prepare, forks):
    def fail_late(rows):
        return rows if rows[0].location.line < 50 else 1 / 0

    Path("a.json").write_text(json.dumps([{"text": "red"}] * 99, indent=0)[:-9])
    with pytest.raises(UserError, match="not valid JSON"):
        prepare("a.json", 2)
    with pytest.raises(ZeroDivisionError):
        prepare("a.json", 2, after=[fail_late])
    assert len(forks) >= 2


def test_a_quick_job_starts_no_worker(monkeypatch, forks):
    monkeypatch.setattr(workers, "SECONDS_ALONE", 60)
    assert list(map_in_workers(abs, iter([-1, -2, -3]), 8)) == [1, 2, 3] and not forks


def test_results_keep_their_order_and_few_items_are_read_ahead(forks):
    def slow_at_first(n):
        time.sleep(0.2 if n == 1 else 0.002)
        return n, os.getpid()

    items = count()
    results = map_in_workers(slow_at_first, items, 3)
    for expected, (n, _) in enumerate(islice(results, 2)):
        assert n == expected
    assert next(items) <= 2 + 2 * 3
    results.close()
    numbers, pids = zip(*map_in_workers(slow_at_first, iter(range(30)), 3), strict=True)
    assert numbers == tuple(range(30)) and 2 < len(set(pids)) <= 4


def test_few_huge_items_are_in_progress(monkeypatch, forks):
    monkeypatch.setattr(workers, "BYTES_AHEAD", 1500)
    assert list(map_in_workers(len, iter(["x" * 1000] * 20), 8)) == [1000] * 20 and len(forks) <= 2


def test_the_work_is_done_where_no_process_can_be_started(monkeypatch):
    def refuse():
        raise BlockingIOError

    monkeypatch.setattr(os, "fork", refuse)
    assert list(map_in_workers(str, iter(range(9)), 2)) == list("012345678")


def test_an_error_in_a_worker_is_raised_as_itself_after_the_results_before_it(capfd):
    def refuse_five(n):
        if n >= 5:
            raise UserError(f"row {n} is bad")
        return n

    results = map_in_workers(refuse_five, iter(range(20)), 3)
    assert list(islice(results, 5)) == [0, 1, 2, 3, 4]
    with pytest.raises(UserError, match=r"^row 5 is bad$"):
        next(results)
    assert capfd.readouterr() == ("", "")


def test_a_killed_worker_is_one_message():
    with pytest.raises(UserError, match="was killed"):
        list(map_in_workers(lambda n: n == 3 and os.kill(os.getpid(), signal.SIGKILL), iter(range(9)), 2))


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_a_containers_quota_limits_the_cores(monkeypatch, tmp_path, files, cores):
    monkeypatch.setattr(workers, "CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    Path("cpu").mkdir()
    for name, text in files.items():
        Path(name).write_text(text + "\n")
    assert usable_cores() == cores


HANGS = """
import os, time
from packtune.commands.entry import friendly_errors
from packtune.data.workers import map_in_workers

def hang(n):
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(600 if n else 0.2)

with friendly_errors():
    list(map_in_workers(hang, iter(range(9)), 2))
"""


@pytest.mark.parametrize(
    ("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM), (os.kill, signal.SIGKILL)]
)
def test_no_worker_outlives_ctrl_c_or_a_kill(send, number):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    job = subprocess.Popen([sys.executable, "-c", HANGS], start_new_session=True, **pipes)
    assert len({job.stdout.readline() for _ in range(3)}) == 3
    send(job.pid, number)
    # The pipes reach their end only when every worker has gone.
    assert job.communicate(timeout=60) == (b"", b"")


BESIDE_TORCH = """
import sys, torch, torch.distributed as dist
from packtune.data import config, load, stages, tokenizer, workers
from packtune.data.store import sources

dist.init_process_group("gloo", init_method=f"file://{sys.argv[3]}", rank=int(sys.argv[2]), world_size=2)
torch.set_num_threads(2)
total = (torch.ones(300, 300) @ torch.ones(300, 300)).mean()
dist.all_reduce(total)
workers.SECONDS_ALONE, stages.CHUNK_ROWS, sources.usable_cores = -1, 20, lambda: 3
cfg = config.DataConfig(train="a.jsonl")
shipped = stages.standard_stages(cfg, tokenizer.load_tokenizer(config.TokenizerConfig(sys.argv[1])))
data, _ = load.load_data(cfg, shipped, 0, quiet=True)
dist.all_reduce(total)
print(len(data), total.item())
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_workers_leave_a_process_group_and_the_thread_pools_in_working_order(tiny_model, tmp_path):
    tiny.write_chats(tmp_path / "a.jsonl", 200)
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": os.environ | loopback}
    command = [sys.executable, "-c", BESIDE_TORCH, tiny_model]
    ranks = [subprocess.Popen([*command, rank, tmp_path / "store"], **options) for rank in "01"]
    for output, errors in (rank.communicate(timeout=300) for rank in ranks):
        assert output.endswith(b"200 1200.0\n") and b"fork" not in errors, errors
