"""A checkpoint's files: `state.json`, a safetensors shard from each rank, and `base/` for exporting.

The shards are a torch distributed checkpoint, and load onto any number of ranks. They are written by
safetensors directly, because torch's writer first builds each file in memory.
"""

import json
import re
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.optim import Optimizer

from packtune.atomic import discard, flush_to_disk, unfinished, writing
from packtune.data.store.describe import hash_file
from packtune.errors import UserError
from packtune.hub import tensor_names
from packtune.kernels.device import local_part
from packtune.kernels.rounding import master_from
from packtune.model import PackedModel
from packtune.model.weights.masters import fill_shard, local_shard, master_of
from packtune.training.ranks.sharding import zeros_sharded_like
from packtune.training.ranks.world import World
from packtune.training.state import RunState, read_state

STATE = "state.json"
BASE = "base"
OPTIMIZER = "optimizer."  # then the weight's name, a dot, and the optimizer's name for the tensor
REMAINDER = "remainder."  # then the name of a bf16 weight: the low 16 bits of its fp32 master
FORMAT_1_BASE = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
# Format 1 named some of Nemotron-H's weights otherwise than transformers does. This key tells such a run.
FORMAT_1_HYBRID = "the model's pattern"
FORMAT_1_HYBRID_NAMES = {"embed_tokens": "embeddings", "model.norm.": "model.norm_f.", ".dynamics.": "."}

Parts = dict[str, tuple[int, Tensor]]  # of each tensor, where this rank's shard starts, and the shard


def checkpoint_path(output_dir: Path, step: int, kind: str = "step") -> Path:
    """The kind "best" holds the best weights so far, without the optimizer's state, until the run ends."""
    return output_dir / "checkpoints" / f"{kind}-{step:06d}"


def shard_path(checkpoint: Path, rank: int) -> Path:
    return checkpoint / f"shard-{rank:05d}.safetensors"


def list_checkpoints(output_dir: Path, kind: str = "step", since: int = 0) -> list[Path]:
    """A run's checkpoints from the step `since` on, oldest first."""
    folders = filter(Path.is_dir, output_dir.glob("checkpoints/*"))
    steps = {x: int(match[1]) for x in folders if (match := re.fullmatch(rf"{kind}-(\d{{6,}})", x.name))}
    return sorted((folder for folder in steps if steps[folder] >= since), key=steps.__getitem__)


def find_checkpoint(path: Path) -> Path:
    """`path` if it is a checkpoint, or the latest one in a run's folder or in its `checkpoints`."""
    if (path / STATE).exists() or (path / BASE).is_dir():
        return path
    found = list_checkpoints(path.parent if path.name == "checkpoints" else path)
    if not found:
        raise UserError(f"{path} holds no checkpoint. Name a run's folder, or one under its checkpoints/.")
    return found[-1]


def read_checkpoint_state(checkpoint: Path) -> RunState:
    """The checkpoint's state, once each of its shards is known to have the right size."""
    state = read_state(file := checkpoint / STATE)
    if not (state.step and state.shard_bytes):
        raise UserError(f"{file} lacks its step or shards. Restore it, or move its folder away.")
    for shard, size in zip(_shards(checkpoint, state), state.shard_bytes, strict=True):
        if not shard.is_file() or shard.stat().st_size != size:
            raise _damaged(shard, checkpoint)
    return state


def verify_checkpoint(checkpoint: Path, rank: int = 0, ranks: int = 1) -> RunState:
    """The checkpoint's state, once this rank's share of its files has been checked."""
    state = read_checkpoint_state(checkpoint)
    sums = {checkpoint / name: checksum for name, checksum in state.checksums.items()}
    for file in list(dict.fromkeys([*_shards(checkpoint, state), *sums]))[rank::ranks]:
        if not file.is_file() or (hash_file(file) != sums.get(file) if sums else _is_zeroed(file)):
            raise _damaged(file, checkpoint)
    return state


def prune(checkpoints: Iterable[Path]) -> None:
    """Delete those in which packtune wrote every file."""
    for checkpoint in filter(_holds_only_own_files, checkpoints):
        discard(checkpoint)


def _holds_only_own_files(checkpoint: Path) -> bool:
    try:
        state = read_state(checkpoint / STATE)
    except UserError:
        return False
    names = [STATE, *(state.checksums or (f"{BASE}/{name}" for name in FORMAT_1_BASE))]
    own = {*_shards(checkpoint, state), *(checkpoint / name for name in names)}
    own |= {folder for file in own for folder in file.parents}
    return not checkpoint.is_symlink() and own.issuperset(checkpoint.rglob("*"))


def _shards(checkpoint: Path, state: RunState) -> list[Path]:
    return [shard_path(checkpoint, rank) for rank in range(len(state.shard_bytes))]


def _damaged(file: Path, checkpoint: Path) -> UserError:
    remedy = f"Copy it again, or delete {checkpoint.name} to go back to the checkpoint before it."
    return UserError(f"{file} is missing or has changed since it was saved. {remedy}")


def _is_zeroed(shard: Path) -> bool:
    """Format 1 has no checksums, but no model is all zeros. A failed copy or a crash leaves such shards."""
    return bool(tensor_names(shard)) and not any(x.any() for x in load_file(shard).values())


def parts_to_save(weights: Mapping[str, Tensor], states: Mapping[Tensor, Any], world: World) -> Parts:
    """Views of this rank's share of the weights and the optimizer's `states` for them."""
    dp_rank = world.rank % world.dp_size
    in_first_replica = dp_rank < world.dp_size // world.replicas
    parts = {}
    for name, weight in weights.items():
        state = {f"{OPTIMIZER}{name}.{field}": x for field, x in states.get(weight, {}).items()}
        for key, tensor in {name: weight, **state}.items():
            first, shard = local_shard(tensor)
            saves_whole = world.is_main if key == "expert_picks" else dp_rank == 0  # Every stage has it.
            if shard.numel() and (in_first_replica if hasattr(tensor, "device_mesh") else saves_whole):
                parts[key] = first, shard
        if name in parts and (master := master_of(weight)):
            parts[REMAINDER + name] = parts[name][0], master.remainder
    return parts


def copy_to_host(parts: Parts, room: float, folder: Path) -> Parts:
    """Copies of a GPU's parts. Those beyond `room` bytes are mapped from nameless files in `folder`."""
    copies = {}
    for key, (first, shard) in parts.items():
        room, shard = room - shard.nbytes, shard.cpu()
        if room < 0:
            with writing(folder):
                save_file({key: shard}, file := unfinished(folder / uuid.uuid4().hex))
                shard = load_file(file)[key]
                file.unlink()
        copies[key] = first, shard
    return copies


def write_shard(file: Path, parts: Parts) -> int:
    """Write one rank's parts, and return the size of the file."""
    offsets = {key: {"saved_offsets": [first, *[0] * x.ndim][: x.ndim]} for key, (first, x) in parts.items()}
    metadata = {"format": "pt", "DCP_VERSION": "1.0", "DCP_SHARDING_INFO": json.dumps(offsets)}
    file.parent.mkdir(parents=True, exist_ok=True)
    save_file({key: shard for key, (_, shard) in parts.items()}, file, metadata)
    flush_to_disk(file)
    return file.stat().st_size


class SavedTensors:
    """The tensors of a checkpoint's shards, mapped and read only as they are used."""

    def __init__(self, checkpoint: Path) -> None:
        self.shards: dict[str, list[Tensor]] = {}  # in order along dimension 0
        state = read_state(checkpoint / STATE)
        renames = FORMAT_1_HYBRID_NAMES if state.identity.get(FORMAT_1_HYBRID) else {}
        for file in _shards(checkpoint, state):
            for key, shard in load_file(file).items():
                for old, new in renames.items():
                    key = key.replace(old, new)
                self.shards.setdefault(key, []).append(shard)
        self.weights = [key for key in self.shards if not key.startswith((OPTIMIZER, REMAINDER))]

    def shape(self, key: str) -> torch.Size:
        first, *others = self.shards[key]
        return torch.Size([len(first) + sum(map(len, others)), *first.shape[1:]]) if others else first.shape

    def read_like(self, key: str, tensor: Tensor) -> Tensor:
        """The part of it that this rank holds of `tensor`."""
        first, shard = local_shard(tensor)
        return self.read(key, first, len(shard) if shard.ndim else None)

    def read(self, key: str, first: int = 0, count: int | None = None) -> Tensor:
        """`count` indices of dimension 0 from `first` on, or all. A weight with a master comes in fp32."""
        values = self.read_stored(key, first, count)
        if REMAINDER + key not in self.shards:
            return values
        return master_from(key, values, self.read_stored(REMAINDER + key, first, count), first)

    def read_stored(self, key: str, first: int = 0, count: int | None = None) -> Tensor:
        """The same without any master. A bf16 weight is its master, rounded as an export would round it."""
        pieces, start = [], -first
        for shard in self.shards[key]:
            if shard.ndim == 0:
                return shard
            pieces.append(shard[max(-start, 0) : None if count is None else max(count - start, 0)])
            start += len(shard)
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0]


def load_saved_weights(checkpoint: Path, model: PackedModel) -> None:
    """Each rank reads only its own shard of each."""
    saved, weights = SavedTensors(checkpoint), model.trained_state()
    if unmatched := (weights.keys() ^ saved.weights) - model.absent:
        raise UserError(f"Only one of {checkpoint} and the model has {min(unmatched)}. Set a new output_dir.")
    for name, weight in weights.items():
        fill_shard(name, weight, saved.read_like(name, weight))


def load_optimizer_state(checkpoint: Path, weights: Mapping[str, Tensor], optimizer: Optimizer) -> None:
    saved = SavedTensors(checkpoint)
    for key, (shard, *_) in saved.shards.items():
        name, _, field = key.removeprefix(OPTIMIZER).rpartition(".")
        # The weight may be another stage's, or frozen in a branch.
        if key.startswith(OPTIMIZER) and name in weights and (weight := weights[name]).requires_grad:
            tensor = torch.empty((), dtype=shard.dtype, device=weight.device)
            if shard.ndim:
                tensor = zeros_sharded_like(weight, saved.shape(key), shard.dtype)
            local_part(tensor).copy_(saved.read_like(key, tensor))
            optimizer.state[weight][field] = tensor
