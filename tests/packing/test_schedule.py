from itertools import chain, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from packtune.packing.cost import Cost
from packtune.packing.schedule import schedule


@st.composite
def steps(draw):
    lengths = draw(st.lists(st.integers(2, 300), min_size=1, max_size=40))
    if draw(st.booleans()):
        return lengths, [0] * len(lengths)
    return lengths, [0] + [draw(st.integers(0, min(pair))) for pair in pairwise(lengths)]


@settings(max_examples=300)
@given(steps(), st.integers(1, 700), st.integers(1, 9), st.sampled_from([Cost(), Cost(0.002, 0.05)]))
def test_each_sample_is_planned_once_within_capacity_and_always_alike(step, capacity, ranks, cost):
    lengths, shared = step
    plan = schedule(lengths, capacity, ranks, cost, shared)
    assert plan == schedule(list(lengths), capacity, ranks, cost, list(shared))
    assert all(len(each_rank) == ranks and any(each_rank) for each_rank in plan)
    packs = [numbers for numbers in chain.from_iterable(plan) if numbers]
    assert sorted(chain.from_iterable(packs)) == list(range(len(lengths)))
    for numbers in packs:
        saved = sum(min(shared[a + 1 : b + 1]) for a, b in pairwise(numbers))
        assert (
            len(numbers) == 1
            or sum(lengths[n] for n in numbers) - saved * (1 - cost.gathered) <= capacity + 1e-6
        )


@pytest.mark.parametrize("capacity", [7, 100, 1000])
def test_capacity_is_inclusive_and_a_longer_sample_goes_alone(capacity):
    assert schedule([capacity - 2, 2], capacity) == [[[0, 1]]]
    assert sorted(schedule([capacity - 1, 2], capacity)) == [[[0]], [[1]]]
    assert sorted(schedule([2, 2 * capacity + 1, 2], capacity)) == [[[0, 2]], [[1]]]


def test_work_is_balanced_and_not_tokens():
    lengths = [100, *[10] * 20]
    assert [len(numbers) for numbers in schedule(lengths, 1000, 2, Cost(quadratic=0.05))[0]] == [1, 20]
    assert sorted(len(numbers) for numbers in schedule(lengths, 1000, 2)[0]) == [6, 15]


def test_the_number_of_passes_follows_the_step():
    assert [len(schedule([50] * count, 100, ranks=2)) for count in (1, 4, 5, 16)] == [1, 1, 2, 4]


def test_a_short_common_prefix_does_not_cost_the_balance():
    lengths = np.random.default_rng(0).lognormal(6, 1, 128).clip(16, 4096).astype(int)
    plan = schedule(lengths.tolist(), 8192, 8, shared=[0] + [3] * 127)
    slowest = sum(max(lengths[numbers].sum() for numbers in each_rank) for each_rank in plan)
    assert lengths.sum() / (8 * slowest) > 0.98
