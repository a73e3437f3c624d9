import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import sample

from packtune.data.filters import filter_empty_labels, limit_length
from packtune.data.rows import NOTHING_TO_LEARN, TOO_LONG, Location, Pair, Row, Sample, Text

HERE = Location("rows.jsonl", 7)


def chat(*samples):
    return Row(HERE, Pair("", ""), samples)


@pytest.mark.parametrize("limit", [5, 7, 100])
def test_the_limit_is_inclusive(limit):
    rows = [chat(sample(range(n))) for n in (1, limit - 1, limit, limit + 1, 2 * limit + 1)]
    assert [row.dropped for row in limit_length(rows, limit)] == [None, None, None, TOO_LONG, TOO_LONG]
    cut = limit_length(rows, limit, truncate=True)
    assert [row.truncated for row in cut] == [False, False, False, True, True]
    assert [row.samples[0].input_ids.tolist() for row in cut[2:]] == [list(range(limit))] * 3


def test_one_long_sample_drops_the_whole_row():
    (row,) = limit_length([chat(sample(range(3)), sample(range(12)))], 11)
    assert (row.dropped, row.cause) == (TOO_LONG, "12 tokens, over the limit of 11")


@given(st.integers(2, 60), st.integers(2, 13), st.booleans())
def test_split_text_trains_each_token_once_after_its_predecessor(length, limit, truncate):
    rows = limit_length([Row(HERE, Text(""), (sample(range(length)),))], limit, truncate)
    pairs = []
    for row in rows:
        ((ids, trained),) = row.samples
        assert 2 <= len(ids) <= limit and not trained[0]
        assert (row.location, row.dropped, row.truncated) == (HERE, None, False)
        pairs += [(ids[i - 1], ids[i]) for i in trained.nonzero()[0]]
    assert pairs == [(i - 1, i) for i in range(1, length)]
    assert len(rows) == -(-(length - 1) // (limit - 1))


def test_rows_with_nothing_to_learn_are_dropped_after_the_shift_and_the_cut():
    late_answer = sample(range(8), [0, 0, 0, 0, 0, 0, 1, 1])
    only_first = Sample(late_answer.input_ids[:2], late_answer.trained[[7, 0]])
    rows = [chat(sample([4])), chat(only_first), chat(), chat(late_answer)]
    rows = filter_empty_labels(limit_length(rows, 6, truncate=True))
    assert [row.dropped for row in rows] == [NOTHING_TO_LEARN] * 4
    assert "truncation" in rows[3].cause


def test_a_row_keeps_the_samples_that_have_targets():
    useful = sample([1, 2])
    (row,) = filter_empty_labels([chat(sample([1, 2], [0, 0]), useful)])
    assert not row.dropped and len(row.samples) == 1 and row.samples[0] is useful
