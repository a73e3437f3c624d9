"""Start several ranks on this machine, as torchrun does, and report how they ended.

Ranks get torchrun's environment and meet at a store that the launcher hosts. torchrun's agent is not used:
it listens on every interface, and kills ranks that are still saving 30 seconds after Ctrl-C.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from packtune.launch import die_with_parent

LOOPBACK = "127.0.0.1"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Once a rank has gone no collective can finish, so the others get only this many seconds to tidy up.
GRACE_AFTER_FAILURE, GRACE_AFTER_STOP = 5, 30
POLL_SECONDS = 0.05


def run_ranks(command: list[str], count: int) -> NoReturn:
    """Run `command` as `count` ranks, and exit as they did. A failure's cause is printed once."""
    from torch import get_num_threads
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    from packtune.training.ranks.world import claim_report, connect, first_failure

    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = connect(TCPStore(LOOPBACK, port, is_master=True, master_listen_fd=listener.detach()))
    claim_report(store)  # Only the launcher knows whether a rank was killed, so it prints the cause.
    env = {
        "OMP_NUM_THREADS": str(max(1, get_num_threads() // count)),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        # Small freed blocks would pin the heap around each gathered layer, up to the size of the whole model.
        "GLIBC_TUNABLES": "glibc.malloc.mxfast=0:glibc.malloc.tcache_count=0",
        **os.environ,
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(count)),
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "PACKTUNE_LAUNCHER": str(os.getpid()),
    }
    # In sessions of their own, ranks get a terminal's Ctrl-C once, from here, and not twice.
    ranks = [
        subprocess.Popen(command, env={**env, "RANK": rank, "LOCAL_RANK": rank}, start_new_session=True)
        for rank in map(str, range(count))
    ]
    codes, stopped = wait_for(ranks)
    for rank, code in enumerate(codes):
        if code and code < 0 and not (stopped and -code in STOP_SIGNALS):
            advice = " If memory ran out, lower batch.pack_tokens or --nproc." * (code == -signal.SIGKILL)
            sys.exit(f"Error: rank {rank} was ended by {signal.Signals(-code).name}.{advice}")
    status = next((code if code > 0 else 128 - code for code in codes if code), 0)
    sys.exit(first_failure(store, lost_peers=not stopped) or status)


def wait_for(ranks: list[subprocess.Popen[bytes]]) -> tuple[list[int | None], bool]:
    """The ranks' exit codes (None for one that had to be killed), and whether they were asked to stop."""
    stopped = False

    def pass_on(number: int, _frame: object) -> None:
        nonlocal stopped
        stopped = True
        for rank in ranks:
            rank.send_signal(number)

    for number in STOP_SIGNALS:
        signal.signal(number, pass_on)
    waited = 0.0
    while None in (codes := [rank.poll() for rank in ranks]):
        if waited > (GRACE_AFTER_STOP if stopped else GRACE_AFTER_FAILURE):
            break
        time.sleep(POLL_SECONDS)
        waited += POLL_SECONDS if any(codes) else 0
    for rank in ranks:
        if rank.poll() is None:
            os.killpg(rank.pid, signal.SIGKILL)
            rank.wait()
    return codes, stopped


@contextmanager
def tied_to_launcher() -> Iterator[None]:
    """In a rank that `run_ranks` started: die with the launcher, and leave it to print any error."""
    launcher = os.environ.pop("PACKTUNE_LAUNCHER", None)
    if launcher:
        die_with_parent()
        if os.getppid() != int(launcher):
            sys.exit(1)
    try:
        yield
    except Exception as error:  # from outside `join_world`, which posts its own
        if not launcher:
            raise
        from packtune.training.ranks.world import connect, post_failure

        post_failure(connect(), error)
        sys.exit(1)
