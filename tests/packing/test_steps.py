from itertools import islice

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from tiny import batch_of, random_samples

from packtune.config.batch import BatchConfig
from packtune.packing.steps import StepRows, batch_rows, count_steps

row_lengths = st.lists(st.integers(2, 30), min_size=1, max_size=25)
batch_configs = st.builds(BatchConfig, size=st.integers(1, 9)) | st.builds(
    BatchConfig, tokens=st.integers(1, 90)
)


class Shuffled(list):
    """Rows in memory, with what the steps need of a data set."""

    def __init__(self, lengths):
        super().__init__(batch_of(random_samples(lengths)).rows)
        self.row_tokens = np.array(lengths)

    def order(self, epoch):
        return np.random.default_rng(epoch).permutation(len(self))

    def order_in_blocks(self, epoch, first):
        return (self.order(epoch)[start : start + 4] for start in range(first, len(self), 4))


def lines(batches):
    return [[row.location.line for row in batch.rows] for batch in batches]


@given(row_lengths, batch_configs)
def test_steps_take_each_row_once_an_epoch_and_as_many_as_fit(lengths, cfg):
    data = Shuffled(lengths)
    expected = []
    for epoch in range(3):
        expected.append([])
        for line in (data.order(epoch) + 1).tolist():
            grown = [*expected[-1], line]
            fits = len(grown) <= cfg.size if cfg.size else sum(lengths[n - 1] for n in grown) <= cfg.tokens
            expected[-1:] = [grown] if fits or len(grown) == 1 else [expected[-1], [line]]
    assert lines(StepRows(data, cfg, epochs=3)) == expected
    assert count_steps(data, cfg, 3) == len(expected)
    for tenths in (1, 7, 10, 25):
        rows_before = np.cumsum([0, *map(len, expected)])
        assert count_steps(data, cfg, tenths / 10) == np.count_nonzero(10 * rows_before < tenths * len(data))


@given(row_lengths, batch_configs)
def test_a_stop_at_any_step_resumes_from_the_cursor_or_the_node_state(lengths, cfg):
    data = Shuffled(lengths)
    unbroken = list(StepRows(data, cfg, epochs=3))
    node = StepRows(data, cfg)
    for done, batch in enumerate(unbroken, start=1):
        next(node)
        restored = StepRows(data, cfg, epochs=3)
        restored.reset(node.state_dict())
        assert lines(islice(restored, 2)) == lines(unbroken[done : done + 2])
        assert lines(islice(StepRows(data, cfg, batch.cursor, epochs=3), 2)) == lines(
            unbroken[done : done + 2]
        )


@given(row_lengths, batch_configs)
def test_a_stream_gives_the_same_steps_and_passes_over_dropped_rows(lengths, cfg):
    data = Shuffled(lengths)
    stream = [row for number in data.order(0) for row in (data[number].drop("unwanted"), data[number])]
    assert lines(batch_rows(stream, cfg)) == lines(StepRows(data, cfg, epochs=1))
