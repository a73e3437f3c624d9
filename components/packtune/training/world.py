"""The processes of a run: who they are, how they agree, and how one's failure ends them all."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.rendezvous import rendezvous
from tqdm import tqdm

from packtune.errors import UserError

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    replicas: int = 1
    host_group: dist.ProcessGroup | None = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, *values: Tensor | float) -> list[float]:
        """Each value summed over the ranks, with one collective and one wait for the device."""
        sums = torch.zeros(len(values), dtype=torch.float64, device=self.device)
        for slot, value in zip(sums, values, strict=True):
            slot.add_(value)
        if self.size > 1:
            dist.all_reduce(sums)
        return sums.tolist()

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, however long the slowest takes. Leaves the device alone."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.host_group)
        return values

    def barrier(self) -> None:
        self.gather(None)

    def for_thread(self) -> "World":
        """The same ranks, with a `gather` of their own that a background thread can call at any time."""
        return replace(self, host_group=_new_host_group()) if self.size > 1 else self

    def say(self, message: str) -> None:
        if self.is_main:
            tqdm.write(message)  # It keeps clear of the progress bar.
            sys.stdout.flush()


def local_device() -> torch.device:
    """This process's GPU, made the current one, or else the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= gpus:
        raise UserError(f"This machine has {gpus} GPUs, and each process needs its own. Lower --nproc.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@contextmanager
def join_world(replicas: int = 1) -> Iterator[World]:
    """Meet the other processes that torchrun started. Alone, make no process group."""
    size = int(os.environ.get("WORLD_SIZE", 1))
    if size % replicas:
        raise UserError(f"parallel.replicas is {replicas}. It must divide the number of ranks, {size}.")
    device = local_device()
    if size == 1:
        with _explaining_memory():
            yield World(device)
        return
    store, rank, _ = next(rendezvous("env://"))
    # The store outlives the processes when torchrun restarts them.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(f"packtune-{attempt}", store)  # type: ignore[attr-defined]
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=size
    )
    world = World(device, rank, size, replicas, _new_host_group())
    with _failing_together(store, rank), _explaining_memory():
        yield world
        world.barrier()
    dist.destroy_process_group()


@contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            "The device ran out of memory. If no other program is using it, set "
            "train.activation_checkpointing=true, or lower batch.pack_tokens or data.max_length. "
            f"torch says: {error}"
        ) from None


def _new_host_group() -> Any:
    # One rank may spend hours on data, a download or a checkpoint. A dead rank is noticed by other means.
    return dist.new_group(backend="gloo", timeout=timedelta(days=7))


@contextmanager
def _failing_together(store: Any, rank: int) -> Iterator[None]:
    """The first rank to fail posts its cause and raises it. The others exit, even from inside a collective.

    torchrun alone would not do: it knows nothing of the processes on other machines.
    """
    node = os.environ.get("GROUP_RANK", "0")
    leaving = threading.Event()

    def exit_if_another_failed() -> None:
        if store.check(["failure"]):
            failed_node, failed_rank, cause = store.get("failure").decode().split(" ", 2)
            if failed_node != node and os.environ.get("LOCAL_RANK") == "0":
                print(f"Rank {failed_rank} failed. {cause}", file=sys.stderr, flush=True)
            time.sleep(3)  # Let the cause be printed first: torchrun kills the rest when one process exits.
            os._exit(1)

    def watch() -> None:
        try:
            while not leaving.wait(0.2):
                exit_if_another_failed()
        except dist.DistError as error:
            print(f"Rank {rank} lost touch with the first machine. {error}", file=sys.stderr, flush=True)
            os._exit(1)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    except Exception as error:
        leaving.set()
        watcher.join()
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        mine = f"{node} {rank} {cause}"
        with suppress(dist.DistError):
            if store.compare_set("failure", "", mine).decode() != mine:
                exit_if_another_failed()
            time.sleep(0.5)  # The store may end with this process, so give the others time to read it.
        raise
    finally:
        leaving.set()
        watcher.join()
