"""Lay samples end to end, for one microbatch.

The work is done in numpy. On a prefetching thread torch would start a second pool of OpenMP workers, and
OpenMP, with more workers than cores, would then put those of the model to sleep after every operation.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from packtune.data.rows import Row, Sample
from packtune.packing.positions import make_position_ids
from packtune.packing.prefixes import shared_lengths

Ids = NDArray[np.int64]
Targets = tuple[NDArray[Any], ...]  # the `rows`, `ids` and `inverse` of DistinctTargets, and Pack's `weights`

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
    """A sample whose tokens lie, in order, on the ranks of a group. It comes last in each of their packs."""

    rows: tuple[int, ...]  # how many tokens each of those ranks holds
    whole: "Documents"


@dataclass(frozen=True, eq=False)
class Documents(Tensors):
    """Who attends to whom. A document's queries are its own tokens. Its keys start with any shared prefix."""

    query_lengths: tuple[int, ...]
    key_lengths: tuple[int, ...]
    cu_seqlens_q: Tensor  # int32 [documents + 1], the running sums of the lengths
    cu_seqlens_k: Tensor
    key_rows: Tensor | None = None  # each key's index in the pack; None where nothing is shared
    mask: Tensor | None = None  # bool [documents, 1, length, length], in a padded pack only
    split: Split | None = None  # the tokens after those of the documents


@dataclass(frozen=True, eq=False)
class DistinctTargets(Tensors):
    """A pack's targets, with one that several samples train in a shared prefix listed once."""

    rows: Tensor
    ids: Tensor
    counts: Tensor  # how many samples train each
    inverse: Tensor  # where each of the pack's `targets` is listed here
    weights: Tensor  # fp32, the sum of those samples' weights for each


@dataclass(frozen=True, eq=False)
class Pack(Tensors):
    """The input of one microbatch. The output at position `target_rows[i]` is to predict `targets[i]`."""

    input_ids: Tensor  # [tokens]
    position_ids: Tensor  # [tokens]
    documents: Documents
    lengths: tuple[int, ...]  # of each whole sample
    target_rows: Tensor  # [trained tokens], sample after sample
    targets: Tensor  # [trained tokens]
    distinct: DistinctTargets
    weights: Tensor  # fp32 [trained tokens], by which each target's loss is to be multiplied
    whole_rows: tuple[Row, ...] = ()  # if rows were kept whole, those whose samples lie here, in order


def make_documents(
    query_lengths: Sequence[int], key_lengths: Sequence[int] | None = None, key_rows: Tensor | None = None
) -> Documents:
    """The boundaries of documents laid end to end. `query_lengths` is enough where nothing is shared."""
    key_lengths = query_lengths if key_lengths is None else key_lengths
    q, k = (torch.from_numpy(np.cumsum([0, *each], dtype=np.int32)) for each in (query_lengths, key_lengths))
    return Documents(tuple(query_lengths), tuple(key_lengths), q, k, key_rows)


def pack(samples: Sequence[Sample], share_prefixes: bool = False) -> Pack:
    """Join `samples` in their order, without padding.

    With `share_prefixes`, the tokens that a sample starts with in common with the one before it stand only
    once. `sort_by_prefix` gives the order that shares most.
    """
    lengths = [len(sample.input_ids) for sample in samples]
    shared = shared_lengths(samples) if share_prefixes else [0] * len(samples)
    paths = _paths(lengths, shared)
    ids = np.concatenate([s.input_ids[n:] for s, n in zip(samples, shared, strict=True)], dtype=np.int64)
    positions = make_position_ids(lengths=lengths).position_ids.numpy()
    documents = make_documents(lengths)
    if any(shared):
        # A sample that is all prefix has no tokens of its own to attend from.
        branches = [(path, n) for path, n in zip(paths, shared, strict=True) if n < len(path)]
        keys = torch.from_numpy(np.concatenate([path for path, _ in branches]))
        documents = make_documents([len(p) - n for p, n in branches], [len(p) for p, _ in branches], keys)
        positions = positions[positions >= np.repeat(shared, lengths)]
    return _make_pack(ids, positions, documents, lengths, _targets(samples, np.concatenate(paths), ids))


def pack_part(sample: Sample, part: int, parts: int, beside: Pack | None = None) -> Pack:
    """One rank's `part` of a sample that is split in `parts`, after the whole samples `beside` it."""
    bounds = np.arange(parts + 1) * len(sample.input_ids) // parts
    first, end = bounds[part : part + 2]
    rows = np.flatnonzero(sample.trained[first + 1 : end + 1])  # The last may predict the next part's token.
    beside = beside or _make_pack(rows[:0], rows[:0], make_documents([]), [], (rows[:0],) * 4)
    distinct, length = beside.distinct, len(sample.input_ids)
    targets = (
        np.concatenate([distinct.rows, rows + len(beside.input_ids)]),
        np.concatenate([distinct.ids, sample.input_ids[first + 1 + rows]]),
        np.concatenate([distinct.inverse, np.arange(len(rows)) + len(distinct.ids)]),
        np.concatenate([beside.weights, sample.trained[first + 1 + rows]]),
    )
    ids = np.concatenate([beside.input_ids, sample.input_ids[first:end]])
    positions = np.concatenate([beside.position_ids, np.arange(first, end)])
    split = Split(tuple(np.diff(bounds).tolist()), make_documents([length]))
    documents = replace(beside.documents, split=split)
    return _make_pack(ids, positions, documents, [*beside.lengths, length], targets)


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
    lengths, targets = [len(sample.input_ids) for sample in samples], _targets(samples, rows, input_ids)
    return _make_pack(input_ids, np.tile(positions, len(samples)), documents, lengths, targets)


def filler() -> Pack:
    """A pack with no targets, for a rank that has no samples but must join the others' collectives."""
    positions, documents = np.arange(FILLER_TOKENS), make_documents([FILLER_TOKENS])
    rows = positions[:-1]  # They go through the head, so that it too gets a gradient, and count 0 times.
    return _make_pack(0 * positions, positions, documents, [FILLER_TOKENS], (rows, 0 * rows, *[rows[:0]] * 2))


def _make_pack(ids: Ids, positions: Ids, documents: Documents, lengths: list[int], targets: Targets) -> Pack:
    (rows, tokens, inverse, weights), tensor = targets, torch.from_numpy
    counts, sums = np.bincount(inverse, minlength=len(rows)), np.bincount(inverse, weights, len(rows))
    distinct = DistinctTargets(*map(tensor, (rows, tokens, counts, inverse, sums.astype(np.float32))))
    every = tensor(rows[inverse]), tensor(tokens[inverse]), distinct, tensor(weights.astype(np.float32))
    return Pack(tensor(ids), tensor(positions), documents, tuple(lengths), *every)


def _paths(lengths: Sequence[int], shared: Sequence[int]) -> list[Ids]:
    """For each sample, each of its tokens' index in the pack."""
    paths = []
    path = np.zeros(0, dtype=np.int64)
    used = 0
    for length, prefix in zip(lengths, shared, strict=True):
        path = np.concatenate([path[:prefix], np.arange(used, used + length - prefix)])
        paths.append(path)
        used += length - prefix
    return paths


def _targets(samples: Sequence[Sample], rows: Ids, input_ids: Ids) -> Targets:
    """The distinct targets. `rows` is each token's index in the pack, sample after sample."""
    if any(sample.trained[0] for sample in samples):
        raise ValueError("A sample's first token is marked as trained, but nothing comes before it.")
    weights = np.concatenate([sample.trained for sample in samples])
    trained = np.flatnonzero(weights)
    distinct, first, inverse = np.unique(rows[trained], return_index=True, return_inverse=True)
    return rows[trained[first] - 1], input_ids[distinct], inverse, weights[trained]
