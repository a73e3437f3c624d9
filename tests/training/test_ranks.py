"""The same update however it is computed, and an end to all ranks when one fails."""

import os
import signal
import socket

import pytest
from training.jobs import RECIPE, Job, assert_same_run, in_step, read_metrics, refuse, succeed

LAYOUTS = ["batch.pack_tokens=48", "batch.pack_tokens=160", "batch.pack_tokens=4096", "batch.packing=false"]


@pytest.mark.slow_after(8)
@pytest.mark.parametrize(("ranks", "layout"), [(ranks, layout) for ranks in (1, 2, 3) for layout in LAYOUTS])
def test_ranks_and_packs_do_not_change_the_update(settings, unbroken, tmp_path, ranks, layout):
    succeed(*settings, layout, f"output_dir={tmp_path}", ranks=ranks)
    print(f"{ranks} ranks, {layout}: {assert_same_run(tmp_path, unbroken):.1e}")
    first = read_metrics(tmp_path)[0]
    if layout == LAYOUTS[0]:
        assert first["microbatches"] > 1
    if layout == LAYOUTS[-1]:
        assert first["computed_tokens"] > first["valid_tokens"]


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (2, "parallel.replicas=2"),
        (2, "parallel.reduce_once=false train.activation_checkpointing=true"),
        (4, "parallel.replicas=2 parallel.reduce_once=false"),
        (4, "parallel.replicas=2 train.activation_checkpointing=true batch.share_prefixes=false"),
    ],
)
@pytest.mark.slow_after(2)
def test_neither_do_replicas_and_recomputing(settings, unbroken, tmp_path, ranks, options):
    succeed(*settings, *options.split(), "batch.pack_tokens=48", f"output_dir={tmp_path}", ranks=ranks)
    assert_same_run(tmp_path, unbroken)


def test_random_weights_do_not_depend_on_the_ranks(settings, tmp_path):
    for ranks in (1, 3):
        options = ["model.init=random", "train.steps=2", f"output_dir={tmp_path / str(ranks)}"]
        succeed(*settings, *options, ranks=ranks)
    assert_same_run(tmp_path / "3", tmp_path / "1")


@pytest.mark.parametrize("once", [True, False])
def test_gradients_are_reduced_once_where_memory_allows(settings, tmp_path, once):
    count_reductions = """
from torch.distributed.fsdp._fully_shard import _fsdp_param_group as fsdp
reduce = fsdp.foreach_reduce
fsdp.foreach_reduce = lambda *args, **options: (os.write(1, b"<reduce>"), reduce(*args, **options))[1]
"""
    options = ["train.steps=1", "batch.pack_tokens=48", *["parallel.reduce_once=false"] * (not once)]
    output = succeed(*settings, *options, f"output_dir={tmp_path}", ranks=2, before=count_reductions)
    microbatches, ranks, groups = read_metrics(tmp_path)[0]["microbatches"], 2, 3  # two layers, and the rest
    assert microbatches > 1
    assert output.count("<reduce>") == ranks * groups * (1 if once else microbatches)


def test_replicas_must_divide_the_ranks(settings, tmp_path):
    assert "parallel.replicas is 2" in refuse(*settings, "parallel.replicas=2", cwd=tmp_path)


def test_a_failure_ends_a_rank_that_is_stuck(settings, tmp_path):
    """As one would be inside an NCCL collective, which does not notice a dead peer."""
    fault = in_step(2, "time.sleep(10**6) if rank == 0 else {}['the cause']")
    job = Job(*settings, f"output_dir={tmp_path}", ranks=2, before=fault)
    assert job.wait() == [1, 1]
    assert job.output.count("Traceback") == 1 and "KeyError: 'the cause'" in job.output


def test_a_data_fault_is_told_once(tiny_model, tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"text": "fine"}\n{"text": \n')
    assert "bad.jsonl:2" in refuse(f"model.path={tiny_model}", "data.train=bad.jsonl", cwd=tmp_path, ranks=2)


def test_a_slow_rank_does_not_time_the_others_out(settings, tmp_path):
    slow_data = """
import datetime, time
from packtune.training import build, setup
dist, load_data = torch.distributed, setup.load_data
def slowly(*arguments, **options):
    dist.group.WORLD._get_backend(torch.device("cpu"))._set_default_timeout(datetime.timedelta(seconds=0.2))
    time.sleep(rank)
    return load_data(*arguments, **options)
setup.load_data = slowly
shard = build.shard
def patiently(*arguments):
    dist.group.WORLD._get_backend(torch.device("cpu"))._set_default_timeout(datetime.timedelta(days=1))
    shard(*arguments)
build.shard = patiently
"""
    succeed(*settings, "train.steps=1", f"output_dir={tmp_path}", ranks=2, before=slow_data)
    assert len(read_metrics(tmp_path)) == 1


def launch_two_nodes(arguments, folders):
    """Two torchrun launchers on loopback, each in its own working directory."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    torchrun = ["torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    options = {"script": "-m", "before": f"os.environ['GLOO_SOCKET_IFNAME'] = {socket.if_indextoname(1)!r}"}
    nodes = [
        Job(*torchrun, f"--node-rank={node}", RECIPE, *arguments, cwd=cwd, **options)
        for node, cwd in enumerate(folders)
    ]
    codes = [node.wait()[0] for node in nodes]
    return [(node.output, code) for node, code in zip(nodes, codes, strict=True)]


def test_two_nodes_under_torchrun(settings, unbroken, tmp_path):
    results = launch_two_nodes([*settings, "output_dir=out"], [tmp_path, tmp_path])
    assert [code for _, code in results] == [0, 0], results
    assert "Using 2 ranks" in results[0][0] and "warn" not in str(results).lower()
    assert_same_run(tmp_path / "out", unbroken)


def test_nodes_that_do_not_share_the_folder_all_say_so(settings, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    for output, code in launch_two_nodes([*settings, "output_dir=out"], [tmp_path, tmp_path / "elsewhere"]):
        assert code != 0 and output.count("Set output_dir to a folder that all machines share") == 1, output


def test_ctrl_c_under_nproc_saves_and_exits(settings, tmp_path):
    endless = ["train.steps=1000000", "train.compile=false", f"output_dir={tmp_path}"]
    job = Job("--nproc=2", *settings, *endless)
    job.wait_until((tmp_path / "metrics.jsonl").exists)
    os.kill(job.ranks[0].pid, signal.SIGINT)
    assert job.wait() == [130] and "Error" not in job.output and "Traceback" not in job.output, job.output
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == [
        f"step-{len(read_metrics(tmp_path)):06}"
    ]
