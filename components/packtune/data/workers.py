"""Map a pure function over a stream on all cores, in order and in bounded memory.

Workers are forked, as a DataLoader's are, so they start at once and inherit the loaded tokenizer.
multiprocessing's pools are no use here: they outlive a killed parent, and a daemon process may not have one.
"""

import gc
import os
import pickle
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from packtune.errors import UserError
from packtune.launch import die_with_parent

SECONDS_ALONE = 0.1  # A job that is over by then is not worth a fork.
BYTES_AHEAD = 1 << 28  # Of huge items, fewer are in progress than there are workers.
CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """The cores that this process may run on, within its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2 and v1
        with suppress(OSError, ValueError):
            quota, period = (int(word) for file in files for word in (CGROUP / file).read_text().split())
            cores = min(cores, -(-quota // period)) if quota > 0 else cores
    return cores


def map_in_workers[Item, Result](
    function: Callable[[Item], Result], items: Iterator[Item], workers: int
) -> Generator[Result, None, None]:
    """`map(function, items)`, on up to `workers` processes. Closing the generator ends them."""
    start = time.monotonic()
    for item in items:  # This also fills the caches that the workers inherit.
        yield function(item)
        if workers > 1 and time.monotonic() - start > SECONDS_ALONE:
            break

    pids: dict[Connection, int] = {}
    idle: list[Connection] = []
    busy: deque[tuple[Connection | None, Item, int]] = deque()  # each with its item's bytes, oldest first

    def oldest_result() -> Result:
        worker, item, _ = busy.popleft()
        reply = _receive(worker) if worker else b""
        idle.extend([worker] if worker else [])
        # What a worker could not do is done here, so that an error is raised with its own traceback.
        return pickle.loads(reply) if reply else function(item)

    try:
        for item in items:
            request, worker = _pickled(item), None
            while len(busy) == workers or sum(size for *_, size in busy) > BYTES_AHEAD:
                yield oldest_result()
            with suppress(OSError):  # The system allows no more processes, or the worker has died.
                worker = idle.pop() if idle else _fork(function, pids)
                worker.send_bytes(request)
            busy.append((worker, item, len(request)))
        while busy:
            yield oldest_result()
    finally:
        for worker, pid in pids.items():
            worker.close()
            with suppress(OSError):  # Where SIGCHLD is ignored, the system has reaped it.
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _pickled(value: object) -> bytes:
    """Empty if it cannot be pickled: a user's stage may have put anything in a row."""
    with suppress(Exception):
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    return b""


def _receive(worker: Connection) -> bytes:
    try:
        return worker.recv_bytes()
    except (EOFError, OSError):
        raise UserError(
            "A process that prepares the data was killed. If memory ran out, give the command fewer "
            "cores, as in `taskset -c 0-3 packtune prepare ...`."
        ) from None


def _fork(function: Callable[[Any], Any], pids: dict[Connection, int]) -> Connection:
    ours, theirs = Pipe()
    if pid := os.fork():
        pids[ours] = pid
        theirs.close()
        return ours
    try:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads do not survive a fork.
        gc.freeze()  # The parent's garbage may hold CUDA tensors, which a fork must not free.
        gc.set_threshold(100_000)  # A chunk is many small objects, and has no cycles.
        die_with_parent()
        # Let go of the cache's lock, the other workers' pipes and any process group's sockets.
        for descriptor in set(map(int, os.listdir("/dev/fd"))) - {0, 1, 2, theirs.fileno()}:  # noqa: PTH208
            os.closerange(descriptor, descriptor + 1)
        while True:
            request, reply = theirs.recv_bytes(), b""
            with suppress(Exception):
                reply = _pickled(function(pickle.loads(request)))
            theirs.send_bytes(reply)
    finally:
        os._exit(0)  # None of the parent's clean-up may run here, not even after Ctrl-C.
