"""Lay samples end to end, for one forward pass.

The work is done in numpy. On a prefetching thread torch would start a second pool of OpenMP workers, and
OpenMP, with more workers than cores, would then put those of the model to sleep after every operation.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from packtune.data.rows import Sample
from packtune.packing.positions import make_position_ids
from packtune.packing.prefixes import shared_lengths

FILLER_TOKENS = 3  # two targets: the compiler makes a special case of any size of 1


@dataclass(frozen=True, eq=False)
class Tensors:
    """A record whose tensors move together."""

    def to(self, device: torch.device | str) -> Self:
        return self._map(lambda tensor: tensor.to(device, non_blocking=True))

    def pin_memory(self) -> Self:
        return self._map(Tensor.pin_memory)

    def _map(self, move: Callable[[Tensor], Tensor]) -> Self:
        fields = vars(self).items()
        moved = {name: move(value) for name, value in fields if isinstance(value, Tensor)}
        nested = {name: value._map(move) for name, value in fields if isinstance(value, Tensors)}
        return replace(self, **moved, **nested)


@dataclass(frozen=True, eq=False)
class Split(Tensors):
    """A sample whose tokens lie, in order, on the ranks of a group. It takes the last rows of their packs."""

    rows: tuple[int, ...]  # how many tokens each of those ranks holds
    whole: "Documents"


@dataclass(frozen=True, eq=False)
class Documents(Tensors):
    """Who attends to whom. A document's queries are its own rows. Its keys start with any shared prefix."""

    query_lengths: tuple[int, ...]
    key_lengths: tuple[int, ...]
    query_bounds: Tensor  # int32 [documents + 1], the running sums that flash attention calls cu_seqlens
    key_bounds: Tensor
    key_rows: Tensor | None = None  # the pack row of each key; None where nothing is shared
    mask: Tensor | None = None  # bool [documents, 1, length, length], in a padded pack only
    split: Split | None = None  # the rows after those of the documents


@dataclass(frozen=True, eq=False)
class Pack(Tensors):
    """The input of one forward pass. The output at row `target_rows[i]` is to predict token `targets[i]`."""

    input_ids: Tensor  # [tokens]
    position_ids: Tensor  # [tokens]
    documents: Documents
    target_rows: Tensor  # [targets]
    targets: Tensor  # [targets]
    target_counts: Tensor  # [targets]: how many samples train each; above 1 only in a shared prefix
    target_order: Tensor  # an index into `targets` for each trained token, sample after sample


def make_documents(
    query_lengths: Sequence[int], key_lengths: Sequence[int] | None = None, key_rows: Tensor | None = None
) -> Documents:
    """The boundaries of documents laid end to end. `query_lengths` is enough where nothing is shared."""
    key_lengths = query_lengths if key_lengths is None else key_lengths
    query_bounds, key_bounds = (
        torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32)) for lengths in (query_lengths, key_lengths)
    )
    return Documents(tuple(query_lengths), tuple(key_lengths), query_bounds, key_bounds, key_rows)


def pack(samples: Sequence[Sample], share_prefixes: bool = False) -> Pack:
    """Join `samples` in their order, without padding.

    With `share_prefixes`, the tokens that a sample starts with in common with the one before it stand only
    once. `sort_by_prefix` gives the order that shares most.
    """
    lengths = [len(sample.input_ids) for sample in samples]
    shared = shared_lengths(samples) if share_prefixes else [0] * len(samples)
    paths = _paths(lengths, shared)
    rows = np.concatenate(paths)
    input_ids = np.concatenate(
        [s.input_ids[n:] for s, n in zip(samples, shared, strict=True)], dtype=np.int64
    )
    position_ids = make_position_ids(lengths=lengths).position_ids
    documents = make_documents(lengths)
    if any(shared):
        # A sample that is all prefix has no rows of its own to attend from.
        branches = [(path, n) for path, n in zip(paths, shared, strict=True) if n < len(path)]
        documents = make_documents(
            [len(path) - n for path, n in branches],
            [len(path) for path, _ in branches],
            torch.from_numpy(np.concatenate([path for path, _ in branches])),
        )
        positions = position_ids.numpy()
        position_ids = torch.from_numpy(positions[positions >= np.repeat(shared, lengths)])
    return Pack(torch.from_numpy(input_ids), position_ids, documents, *_targets(samples, rows, input_ids))


def pack_part(sample: Sample, part: int, parts: int, beside: Pack | None = None) -> Pack:
    """One rank's `part` of a sample that is split in `parts`, after the whole samples `beside` it."""
    bounds = np.arange(parts + 1) * len(sample.input_ids) // parts
    first, end = bounds[part : part + 2]
    rows = np.flatnonzero(sample.trained[first + 1 : end + 1])  # The last may predict the next part's token.
    offset, counted = (len(beside.input_ids), len(beside.targets)) if beside else (0, 0)
    added = {
        "input_ids": sample.input_ids[first:end],
        "position_ids": np.arange(first, end),
        "target_rows": rows + offset,
        "targets": sample.input_ids[first + 1 + rows],
        "target_counts": np.ones_like(rows),
        "target_order": np.arange(len(rows)) + counted,
    }
    joined = {
        name: torch.from_numpy(np.concatenate([getattr(beside, name, new[:0]), new], dtype=np.int64))
        for name, new in added.items()
    }
    split = Split(tuple(np.diff(bounds).tolist()), make_documents([len(sample.input_ids)]))
    return Pack(documents=replace(beside.documents if beside else make_documents([]), split=split), **joined)


def pad(samples: Sequence[Sample]) -> Pack:
    """The ordinary way, kept as the reference: one row per sample, padded on the right, and a dense mask."""
    width = max(len(sample.input_ids) for sample in samples)
    rows = np.concatenate([i * width + np.arange(len(sample.input_ids)) for i, sample in enumerate(samples)])
    input_ids = np.zeros(len(samples) * width, dtype=np.int64)
    input_ids[rows] = np.concatenate([sample.input_ids for sample in samples])
    positions, mask, _ = make_position_ids(lengths=[width], create_attention_mask=True)
    assert mask is not None
    # Padding follows the tokens, so the causal mask already hides it from them.
    documents = replace(make_documents([width] * len(samples)), mask=mask.repeat(len(samples), 1, 1, 1))
    targets = _targets(samples, rows, input_ids)
    return Pack(torch.from_numpy(input_ids), positions.repeat(len(samples)), documents, *targets)


def filler() -> Pack:
    """A pack of no weight, for a rank that has no samples but must join the others' collectives."""
    tiny = pack([Sample(np.zeros(FILLER_TOKENS, dtype=np.int32), np.arange(FILLER_TOKENS) > 0)])
    return replace(
        tiny, target_counts=torch.zeros_like(tiny.target_counts), target_order=tiny.target_order[:0]
    )


def _paths(lengths: Sequence[int], shared: Sequence[int]) -> list[NDArray[np.int64]]:
    """For each sample, the pack row of each of its tokens."""
    paths = []
    path = np.zeros(0, dtype=np.int64)
    used = 0
    for length, prefix in zip(lengths, shared, strict=True):
        path = np.concatenate([path[:prefix], np.arange(used, used + length - prefix)])
        paths.append(path)
        used += length - prefix
    return paths


def _targets(
    samples: Sequence[Sample], rows: NDArray[np.int64], input_ids: NDArray[np.int64]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The last four fields of a pack. `rows` is the pack row of every token, sample after sample."""
    if any(sample.trained[0] for sample in samples):
        raise ValueError(
            "A sample's first token is marked as trained, but nothing comes before to predict it."
        )
    trained = np.flatnonzero(np.concatenate([sample.trained for sample in samples]))
    trained_rows = rows[trained]
    counts = np.bincount(trained_rows, minlength=len(input_ids))
    row_before = np.zeros_like(input_ids)
    row_before[trained_rows] = rows[trained - 1]
    distinct = np.flatnonzero(counts)
    order = (np.cumsum(counts > 0) - 1)[trained_rows]
    as_tensor = torch.from_numpy
    return (
        as_tensor(row_before[distinct]),
        as_tensor(input_ids[distinct]),
        as_tensor(counts[distinct]),
        as_tensor(order),
    )
