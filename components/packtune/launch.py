"""Settings of the whole process, which a program chooses as it starts. Importing changes none of them."""

import ctypes
import os
import platform
import re
import signal
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h
PR_SET_PDEATHSIG = 1  # from Linux's prctl.h
ROUTES = Path("/proc/net/route")
SRUN = {  # torchrun's variables, and srun's for the same
    "RANK": "SLURM_PROCID",
    "LOCAL_RANK": "SLURM_LOCALID",
    "GROUP_RANK": "SLURM_NODEID",
    "WORLD_SIZE": "SLURM_STEP_NUM_TASKS",
    "LOCAL_WORLD_SIZE": "SLURM_STEP_TASKS_PER_NODE",
    "GROUP_WORLD_SIZE": "SLURM_STEP_NUM_NODES",
}


def tune_process() -> None:
    """Settings for training on a CPU that hold for the whole process. Call it before the first matmul."""
    keep_freed_memory()
    # oneDNN caches kernels for each pack length. At its default of 1,024 they fragment the heap, which
    # doubles a run's memory. One pack needs under 256.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "256")


def keep_freed_memory() -> None:
    """Have glibc reuse freed memory instead of handing it back to the kernel.

    By default every large tensor is a fresh mapping, and its page faults take up to half of a step on CPU.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)


def die_with_parent() -> None:
    """Only Linux can. Elsewhere, a process outlives a parent that is killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def cluster_variables(given: Mapping[str, str]) -> dict[str, str]:
    """The environment variables that ranks need in order to meet, and that are not `given`."""
    found = {}
    in_step = given.keys() >= {*SRUN.values(), "SLURM_STEP_NODELIST", "SLURM_JOB_ID", "SLURM_STEP_ID"}
    if in_step and not given.keys() & {"WORLD_SIZE", "SLURM_PTY_PORT"}:  # A terminal has only the first task.
        found = {ours: re.split(r"\D", given[theirs])[0] for ours, theirs in SRUN.items()}  # as in 8(x2)
        hosts = re.sub(r"\[(\d+)[^]]*]", r"\1", given["SLURM_STEP_NODELIST"])  # as in gpu[03-06,09],big
        port = 20000 + (16 * int(given["SLURM_JOB_ID"]) + int(given["SLURM_STEP_ID"])) % 10000
        found |= {"MASTER_ADDR": hosts.split(",")[0], "MASTER_PORT": str(port)}
    known = {**found, **given}
    is_local = re.match(r"127\.|localhost", known.get("MASTER_ADDR", ""))
    if known.get("GROUP_WORLD_SIZE", "1") != "1" and not is_local:
        with suppress(OSError, IndexError):
            # gloo listens where the host's name leads, which on Debian is 127.0.1.1. Take the default route.
            if socket.gethostbyname(socket.gethostname()).startswith("127."):
                found["GLOO_SOCKET_IFNAME"] = re.findall(r"(?m)^(\S+)\s+0{8}\s", ROUTES.read_text())[0]
    return {name: value for name, value in found.items() if name not in given}
