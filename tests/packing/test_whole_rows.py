"""Rows that stay in one pack, and the weights of targets."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import batch_of, prefix_trees, sample

from packtune.config.batch import BatchConfig
from packtune.data import Location, Row, Sample
from packtune.packing import Cost, pack_step
from packtune.packing.steps import Batch

SPLITS = Cost(quadratic=1e-4, gathered=0.05, heads=4)


def rows_of(groups):
    return [Row(Location("made-up", n), samples=tuple(group), chosen=1) for n, group in enumerate(groups)]


def all_packs(batch, cfg, ranks, whole):
    return [pack_step(batch, cfg, SPLITS, rank, ranks, whole).packs for rank in range(ranks)]


@given(prefix_trees(12), st.integers(2, 3), st.integers(1, 4), st.integers(8, 80), st.booleans())
def test_each_row_lies_whole_and_in_order_in_one_pack(samples, size, ranks, tokens, packing):
    rows = rows_of(samples[n : n + size] for n in range(0, len(samples), size))
    by_rank = all_packs(Batch(rows), BatchConfig(pack_tokens=tokens, packing=packing), ranks, whole=True)
    packs = [pack for own in by_rank for pack in own]
    assert len(set(map(len, by_rank))) == 1
    assert sorted(row.location for pack in packs for row in pack.whole_rows) == [row.location for row in rows]
    for pack in packs:
        targets = [token for row in pack.whole_rows for ids, trained in row.samples for token in ids[trained]]
        assert pack.targets.tolist() == targets and pack.documents.split is None


def test_a_prompt_stands_once_in_a_pack_and_the_ranks_are_balanced():
    rng, groups, own = np.random.default_rng(0), [], 0
    for n in range(64):
        prompt, lengths = [*[5] * 100, 10 + n, *[6] * 20], rng.integers(5, 200, 2)
        groups.append([sample([*prompt, *[token] * k]) for token, k in zip((7, 8), lengths, strict=True)])
        own += 21 + lengths.sum()
    by_rank = all_packs(Batch(rows_of(groups)), BatchConfig(pack_tokens=8192), 4, whole=True)
    tokens = [len(pack.input_ids) for [pack] in by_rank]
    assert sum(tokens) == own + 4 * 100 and max(tokens) < 1.02 * min(tokens)


@given(prefix_trees(), st.integers(1, 3), st.integers(4, 60))
def test_a_shared_or_split_target_has_the_sum_of_its_samples_weights(samples, ranks, tokens):
    weighted = [Sample(ids, on * np.float32(n - 2.5) if n % 3 else on) for n, (ids, on) in enumerate(samples)]
    expected, each, distinct = Counter(), Counter(), Counter()
    for ids, weights in weighted:
        for position in np.flatnonzero(weights):
            expected[position, ids[position]] += float(weights[position])
    for own in all_packs(batch_of(weighted), BatchConfig(pack_tokens=tokens), ranks, whole=False):
        for pack in own:
            once = pack.distinct.rows, pack.distinct.ids, pack.distinct.weights
            for sums, lists in ((each, (pack.target_rows, pack.targets, pack.weights)), (distinct, once)):
                for row, token, weight in zip(*(x.tolist() for x in lists), strict=True):
                    sums[int(pack.position_ids[row]) + 1, token] += weight
    for sums in (each, distinct):
        assert all(sums[key] == pytest.approx(expected[key]) for key in sums.keys() | expected.keys())
