"""The processes of a run: who they are, how they agree, and how one's failure ends them all."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.rendezvous import rendezvous
from tqdm import tqdm

from packtune.config.training import ParallelConfig
from packtune.errors import EXPECTED, UserError, error_message, printable
from packtune.kernels.device import require_visible_gpu, start_gpu
from packtune.launch import cluster_variables


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    replicas: int = 1
    host_group: Any = None  # a gloo process group
    stages: int = 1
    dp_group: Any = None  # the ranks of this rank's stage, which each take other packs
    pp_group: Any = None  # the ranks of this rank's pipeline, which take the same packs
    cuts: list[Any] = field(default_factory=list)  # the student's and any teacher's share on this stage

    @property
    def dp_size(self) -> int:
        """The data-parallel ranks of a stage. They are neighbours, since they have the most to exchange."""
        return self.size // self.stages

    @property
    def stage(self) -> int:
        return self.rank // self.dp_size

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.stages - 1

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

    def gather[T](self, value: T) -> list[T]:
        """Every rank's `value`, however long the slowest takes. It runs on the CPU."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.host_group)
        return values

    def barrier(self) -> None:
        self.gather(None)

    def with_own_group(self) -> "World":
        """The same ranks, with a `gather` of their own, which a background thread can call at any time."""
        # One rank may spend hours on data, a download or a checkpoint. A dead rank is noticed by the watcher.
        group = dist.new_group(backend="gloo", timeout=timedelta(days=7)) if self.size > 1 else None
        return replace(self, host_group=group)

    def say(self, message: str) -> None:
        if self.is_main:
            tqdm.write(printable(message))  # It keeps clear of the progress bar.
            sys.stdout.flush()


def local_device() -> torch.device:
    """This process's GPU, made the current one, or else the CPU."""
    if not torch.cuda.is_available():
        require_visible_gpu()
        return torch.device("cpu")
    index, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if gpus == 1 and os.environ.get("SLURM_GPUS_PER_TASK") == "1":  # Each task sees only its own.
        index = 0
    if index >= gpus:
        raise UserError(f"This machine has {gpus} GPUs, and each process needs its own. Lower --nproc.")
    start_gpu(index)
    return torch.device("cuda", index)


@contextmanager
def join_world(cfg: ParallelConfig | None = None) -> Iterator[World]:
    """Meet the other processes that torchrun or srun started. Alone, make no process group."""
    os.environ.update(cluster_variables(os.environ))
    size = int(os.environ.get("WORLD_SIZE", 1))
    (cfg := cfg or ParallelConfig()).require_ranks(size)
    world = World(local_device())
    with ExitStack() as stack:
        if size > 1:
            store, rank = connect(), int(os.environ["RANK"])
            backend = "nccl" if world.device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=store, rank=rank, world_size=size)
            world = World(world.device, rank, size, cfg.replicas, stages=cfg.stages).with_own_group()
            if cfg.stages > 1:
                grid = torch.arange(size).view(cfg.stages, -1)
                dp, pp = (dist.new_subgroups_by_enumeration(x.tolist())[0] for x in (grid, grid.T))
                world = replace(world, dp_group=dp, pp_group=pp)
            stack.enter_context(_failing_together(store))
        try:
            yield world
        except torch.OutOfMemoryError as error:
            raise UserError(
                "The device ran out of memory. If no other program is using it, set "
                "train.activation_checkpointing=true, or lower batch.pack_tokens or data.max_length. "
                f"torch says: {error}"
            ) from None
        world.barrier()
    if size > 1:
        dist.destroy_process_group()


def connect(store: Any = None) -> Any:
    """The ranks' key-value store. It outlives a restart by torchrun, so each attempt has its own keys."""
    prefix = f"packtune-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    return dist.PrefixStore(prefix, store or next(rendezvous("env://"))[0])  # type: ignore[attr-defined]


def post_failure(store: Any, error: Exception) -> None:
    # A mistake needs no rank's number, unless other machines will print it too.
    is_plain = isinstance(error, EXPECTED) and os.environ.get("GROUP_WORLD_SIZE", "1") == "1"
    message = ("" if is_plain else f"Rank {os.environ['RANK']} failed:\n") + error_message(error)
    lost_peer = isinstance(error, dist.DistError) or (type(error) is RuntimeError and "gloo" in str(error))
    store.compare_set("lost-peer" if lost_peer else "failure", "", message)  # Only the first one stays.


def first_failure(store: Any, lost_peers: bool = True) -> str | None:
    """The earliest cause posted. A collective's error comes last, since another failure usually causes it."""
    keys = ["failure", "lost-peer"] if lost_peers else ["failure"]
    return next((store.get(key).decode() for key in keys if store.check([key])), None)


def claim_report(store: Any) -> bool:
    """True for the first process on this machine to ask. That one prints the cause."""
    return bool(store.add(f"reporter-{os.environ.get('GROUP_RANK', 0)}", 1) == 1)


@contextmanager
def _failing_together(store: Any) -> Iterator[None]:
    """A rank that fails posts the cause. The others see it and exit, even from inside a collective.

    torchrun alone would not do: it knows nothing of the processes on other machines.
    """
    leaving = threading.Event()

    def report() -> bool:
        if (failure := first_failure(store)) and claim_report(store):
            print(failure, file=sys.stderr, flush=True)
        return failure is not None

    def watch() -> None:
        try:
            while not report():
                if leaving.wait(0.2):
                    return
            time.sleep(3)  # Let the failed rank tidy up: torchrun kills the rest when one process exits.
        except dist.DistError as error:
            print(f"This rank lost touch with the first machine. {error}", file=sys.stderr, flush=True)
        os._exit(1)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    except Exception as error:
        leaving.set()
        watcher.join()
        with suppress(dist.DistError):
            post_failure(store, error)
            report()
            time.sleep(1)  # The store may end with this process, so give the others time to read it.
            sys.exit(1)
        raise
    finally:
        leaving.set()
        watcher.join()
