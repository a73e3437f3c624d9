import re
import sys
from pathlib import Path

import pytest
from commands import succeeds
from hybrids import write_hybrid
from tiny import write_chats, write_model, write_pairs, write_tokenizer
from training.jobs import forked

BENCH = Path(__file__).parents[2] / "tools" / "bench"


def bench(script, *arguments):
    quick = "import timeit; timeit.repeat = lambda *_, **__: [1.0]"  # Nothing here reads a timing.
    return succeeds(forked(BENCH / script, *arguments, before=quick))


def in_bench(code):
    return succeeds(forked("-c", code, before=f"sys.path.insert(0, {str(BENCH)!r})"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_thirty_steps_side_by_side_follow_the_curve_of_trl(tiny_model, tmp_path):
    peer = "trl --weights=float32 --precision=fp32 --rows-per-pass=2"
    output = bench(
        "train.py",
        write_chats(tmp_path / "chats.jsonl", 2000),
        *("--model", tiny_model, "--rows", 4, "--lr", 3e-3, "--warmup", 1, "--steps", 29),
        *("--contestants", "packtune train.precision=fp32", peer),
    )
    steps = [tuple(map(float, found)) for found in re.findall(r"loss (\S+)  grad_norm (\S+)", output)]
    ours, theirs = steps[::2], steps[1::2]
    assert len(ours) == 30
    assert ours[-1][0] < 0.7 * ours[0][0]
    for step, expected in zip(ours, theirs, strict=True):
        assert step == pytest.approx(expected, rel=1e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_a_packed_hybrid_follows_the_curve_of_transformers_on_padded_rows(tmp_path):
    write_tokenizer(model := write_hybrid(tmp_path / "hybrid"))
    peer = "transformers --weights=float32 --precision=fp32 --rows-per-pass=2 --chunk=32"
    output = bench(
        "train.py",
        write_chats(tmp_path / "chats.jsonl", 1000),
        *("--model", model, "--rows", 4, "--lr", 3e-3, "--warmup", 1, "--steps", 9),
        *("--contestants", "packtune train.precision=fp32", peer),
    )
    steps = [tuple(map(float, found)) for found in re.findall(r"loss (\S+)  grad_norm (\S+)", output)]
    assert len(steps) == 20
    for step, expected in zip(steps[::2], steps[1::2], strict=True):
        assert step == pytest.approx(expected, rel=1e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("recipe", ["dpo", "distill"])
@pytest.mark.slow
def test_the_races_after_fine_tuning_compare_the_same_training(tiny_model, tmp_path, recipe):
    data, teacher = write_pairs(tmp_path / "pairs.jsonl", 400), []
    if recipe == "distill":
        data, teacher = write_chats(tmp_path / "chats.jsonl", 400), ["--teacher", tmp_path / "teacher"]
        write_tokenizer(write_model(teacher[1], hidden_size=64))
    output = bench(
        "post_train.py",
        *(data, *teacher, "--model", tiny_model, "--rows", 4, "--lr", 3e-3, "--warmup", 1, "--steps", 2),
        *("--contestants", "packtune train.precision=fp32", "trl --weights=float32 --precision=fp32"),
    )
    steps = [tuple(map(float, found)) for found in re.findall(r"loss (\S+)  grad_norm (\S+)", output)]
    assert len(steps) == 6
    for step, expected in zip(steps[::2], steps[1::2], strict=True):
        assert step == pytest.approx(expected, rel=1e-3)


def test_the_scheduler_reaches_its_modelled_efficiency():
    rows = [line.split("|")[-5:-1] for line in bench("scheduling.py", "--steps=20").splitlines()[2:6]]
    for (arrival, first_fit, whole, ours), least in zip(rows, (0.99, 0.99, 0.95, 0.95), strict=True):
        assert float(ours) >= least
        assert float(ours) >= float(whole) > max(float(arrival), float(first_fit))


@pytest.mark.skipif(sys.platform != "linux", reason="needs process groups")
@pytest.mark.slow
def test_the_gpu_benchmark_rehearses_and_outlives_a_peer_that_fails(tmp_path):
    peers = "--peers", "trl --no-such-flag", "trl --attention=varlen"
    brief = "--tiny", "--no-tests", "--cases", "0.5B-chat", "--steps", 1, 1
    bench("gpu.py", *brief, *peers, "--output", tmp_path)
    report = (tmp_path / "results.md").read_text()
    ours, failed, theirs = (line.split(" | ") for line in report.splitlines() if line.startswith("| 0.5B"))
    assert failed[2] == "no result" and "unrecognized arguments" in report and theirs[3].endswith("x")
    for column in (5, 6):  # the first step's loss and gradient norm
        assert float(ours[column].split()[0]) == pytest.approx(float(theirs[column].split()[0]), rel=0.01)


def test_the_gpu_benchmark_starts_with_tests_and_the_comparison_at_half_a_billion():
    script = "import gpu; print(gpu.FIRST_SECONDS, *gpu.make_queue([*gpu.CASES], ['a', 'b'], True, True)[:4])"
    output = in_bench(script)
    assert re.findall(r"\w[\w. -]*\w|\w", output) == [
        *("100", "first tests", "pytest", "0.5B-short", "packtune", "0.5B-short", "a", "experts", "packtune")
    ]


PEER_COMMAND = """
import os, pathlib, sys, gpu, peer, torch, train
train.DTYPE, torch.cuda.is_available = torch.float32, lambda: True
gpu.prepare = lambda *_: ([], [1000])

def start(name, command, folder):
    sys.argv = command[1:]
    given = peer.parse_arguments()
    sys.exit(print(os.environ["CUDA_VISIBLE_DEVICES"], given.precision, given.weights))

gpu.start = start
gpu.contest("0.5B-short", "trl --weights=float32", gpu.parse_arguments(), pathlib.Path(), 0)
"""


def test_on_gpus_a_peer_gets_one_and_bf16_whatever_the_cpu_has_but_keeps_its_own_flags():
    output = in_bench("import os; os.environ['CUDA_VISIBLE_DEVICES'] = '2,3'" + PEER_COMMAND)
    assert output.split() == ["2", "bf16", "float32"]
