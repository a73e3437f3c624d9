"""Find the tokens that samples have in common at their start.

In sorted order a sample shares at least as much with the one before it as with any earlier one. So one
number per sample, the length of that shared start, describes the whole tree of prefixes.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from packtune.data.rows import Sample


def sort_by_prefix(samples: Sequence[Sample]) -> list[Sample]:
    """Bring samples that start alike together. Any dictionary order will do; that of bytes is quickest."""
    return sorted(samples, key=lambda sample: sample.input_ids.tobytes())


def shared_lengths(samples: Sequence[Sample]) -> list[int]:
    """How many leading tokens each sample shares with the one before it."""
    return [0] + [_common_length(a.input_ids, b.input_ids) for a, b in pairwise(samples)]


def usual_prefix(samples: Sequence[Sample], ranks: int) -> int:
    """The usual length of a shared start, where sharing on each rank saves most of the tokens. Else 0."""
    shared = np.array(shared_lengths(sort_by_prefix(samples)))
    shared[:: -(-len(samples) // ranks)] = 0  # A rank's first sample shares nothing.
    saves_most = 2 * shared.sum() > sum(len(sample.input_ids) for sample in samples)
    return int(np.average(shared, weights=shared)) if saves_most else 0


def _common_length(a: NDArray[np.int32], b: NDArray[np.int32]) -> int:
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    first = int(differs.argmax())
    return first if differs[first] else length


def count_distinct_targets(samples: Sequence[Sample], shared: Sequence[int]) -> int:
    """The trained tokens of `samples`, with a shared one counted once."""
    total = 0
    counted = np.zeros(0, dtype=np.bool_)  # along the previous sample
    for sample, length in zip(samples, shared, strict=True):
        trained = sample.trained != 0
        trained[:length] |= counted[:length]
        total += int(np.count_nonzero(trained) - np.count_nonzero(counted[:length]))
        counted = trained
    return total
