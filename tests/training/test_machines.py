"""What differs from one machine to the next: its launcher, its compiler and its memory."""

import socket

import pytest
import torch
from training.jobs import Job, assert_same_run, succeed

from packtune import launch
from packtune.launch import cluster_variables
from packtune.training.reporting.meter import peak_tflops
from packtune.training.run.checkpoint import copy_to_host

SRUN = {"SLURM_PROCID": "9", "SLURM_LOCALID": "1", "SLURM_NODEID": "1", "SLURM_STEP_NUM_TASKS": "16"}
SRUN |= {"SLURM_STEP_TASKS_PER_NODE": "8(x2)", "SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NODELIST": "a,b"}
SRUN |= {"SLURM_JOB_ID": "1234567", "SLURM_STEP_ID": "0"}


@pytest.fixture
def own_address(monkeypatch, tmp_path):
    routes = [
        "Iface\tDestination\tGateway",
        "docker0\t000011AC\t00000000\t0001",
        "eno1\t00000000\t0100000A\t0003",
    ]
    (tmp_path / "route").write_text("\n".join(routes))
    monkeypatch.setattr(launch, "ROUTES", tmp_path / "route")
    return lambda address: monkeypatch.setattr(socket, "gethostbyname", lambda _: address)


def test_sruns_tasks_become_ranks(own_address):
    own_address("10.0.0.7")
    found = cluster_variables(SRUN)
    assert 20000 <= int(found.pop("MASTER_PORT")) < 30000
    assert found == {
        **{"RANK": "9", "LOCAL_RANK": "1", "GROUP_RANK": "1", "MASTER_ADDR": "a"},
        **{"WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8", "GROUP_WORLD_SIZE": "2"},
    }
    for hosts, first in {"gpu[03-06,09],big": "gpu03", "r[1,2]n[7-8]": "r1n7", "x-1,y[2-3]": "x-1"}.items():
        assert cluster_variables(SRUN | {"SLURM_STEP_NODELIST": hosts})["MASTER_ADDR"] == first
    assert "MASTER_ADDR" not in cluster_variables(SRUN | {"MASTER_ADDR": "mine"})
    assert not cluster_variables(SRUN | {"WORLD_SIZE": "4"})  # srun started torchrun
    assert not cluster_variables(SRUN | {"SLURM_PTY_PORT": "34889"})  # srun --pty bash
    assert not cluster_variables({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"})  # sbatch alone


def test_two_of_sruns_tasks_train_as_one_run(settings, unbroken, tmp_path):
    one_machine = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_STEP_NUM_NODES": "1"}
    before = f"""
os.environ.update({SRUN | one_machine}, SLURM_NODEID="0", SLURM_STEP_NODELIST=os.environ.pop("MASTER_ADDR"))
os.environ.update(SLURM_PROCID=os.environ.pop("RANK"), SLURM_LOCALID=os.environ.pop("LOCAL_RANK"))
del os.environ["WORLD_SIZE"]
"""
    assert "Using 2 ranks" in succeed(*settings, f"output_dir={tmp_path}", before=before, ranks=2)
    assert_same_run(tmp_path, unbroken)


def test_gloo_gets_an_interface_where_the_hosts_name_leads_to_loopback(own_address):
    two = {"WORLD_SIZE": "2", "GROUP_WORLD_SIZE": "2", "MASTER_ADDR": "first"}
    own_address("127.0.1.1")
    assert cluster_variables(two) == {"GLOO_SOCKET_IFNAME": "eno1"}
    for other in ({"GLOO_SOCKET_IFNAME": "ib0"}, {"GROUP_WORLD_SIZE": "1"}, {"MASTER_ADDR": "127.0.0.1"}):
        assert not cluster_variables(two | other)
    own_address("10.0.0.7")
    assert not cluster_variables(two)


@pytest.mark.parametrize("fails", ["True", "options.get('is_backward')"], ids=["forward", "backward"])
@pytest.mark.slow_after(1)
def test_a_compilation_that_fails_says_why_and_the_run_goes_on(settings, unbroken, tmp_path, fails):
    before = f"""
import torch._inductor.compile_fx as inductor
from functorch.compile import make_boxed_func
def compile_graph(graph, inputs, **options):
    if {fails}:
        raise RuntimeError("The compiler crashed.")
    return make_boxed_func(graph)
inductor._compile_fx_inner = compile_graph
inductor.config.force_disable_caches = True
"""
    compiled = "train.compile=true", "train.activation_checkpointing=true"
    job = Job(*settings, f"output_dir={tmp_path}", *compiled, before=before)
    assert job.wait() == [0], job.output
    output = job.output
    assert output.count("Going on without compiling: RuntimeError: The compiler crashed.") == 1, output
    assert "Traceback" not in output
    assert_same_run(tmp_path, unbroken)


def test_what_a_save_has_no_memory_for_waits_on_the_disk(tmp_path):
    parts = {"a": (0, torch.randn(100)), "b": (5, torch.randn(9, 20).bfloat16()), "step": (0, torch.ones(()))}
    copies = copy_to_host(parts, 500, tmp_path)
    torch.testing.assert_close(copies, parts, atol=0, rtol=0)
    assert [copies[key][1] is parts[key][1] for key in parts] == [True, False, False]
    assert not any(tmp_path.iterdir())


def test_a_cards_peak_is_not_taken_for_that_of_a_namesake():
    names = (
        "GH200 480GB",
        "L4",
        "L40",
        "A10G",
        "A100-SXM4-80GB",
        "GeForce RTX 4090",
        "GeForce RTX 4090 Laptop GPU",
    )
    assert [peak_tflops(f"NVIDIA {name}", torch.bfloat16) for name in names] == [
        989,
        121,
        None,
        None,
        312,
        165,
        None,
    ]
