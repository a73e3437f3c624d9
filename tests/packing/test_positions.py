import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from packtune.packing.positions import make_position_ids

EOD, PAD = 1, 0


def test_positions_restart_at_each_length_and_no_mask_is_made():
    result = make_position_ids(lengths=[3, 1, 2])
    assert result.position_ids.tolist() == [0, 1, 2, 0, 0, 1]
    assert result.attention_mask is None
    assert result.loss_mask is None


def test_ten_million_tokens_need_no_square_of_memory():
    tokens = torch.arange(10_000_000) % 1000
    assert make_position_ids(tokens, eod_token=999).position_ids.equal(tokens)


@given(st.lists(st.lists(st.integers(0, 4), min_size=7, max_size=7), min_size=1, max_size=3), st.booleans())
def test_rows_of_tokens_agree_with_a_plain_loop(rows, reset):
    result = make_position_ids(
        torch.tensor(rows),
        eod_token=EOD,
        pad_token=PAD,
        create_attention_mask=True,
        reset_attention_mask=reset,
        create_loss_mask=True,
    )
    for r, row in enumerate(rows):
        start = 0
        for i, token in enumerate(row):
            assert result.position_ids[r, i] == i - start
            assert result.loss_mask[r, i] == (token not in (EOD, PAD))
            assert result.attention_mask[r, 0, i].tolist() == [start * reset <= j <= i for j in range(7)]
            if token == EOD:
                start = i + 1


def test_a_created_mask_separates_documents_by_default():
    mask = make_position_ids(lengths=[2, 1], create_attention_mask=True).attention_mask
    assert mask.int().tolist() == [[[1, 0, 0], [1, 1, 0], [0, 0, 1]]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lengths": [2], "reset_attention_mask": True}, "create_attention_mask=True"),
        ({"lengths": [2], "create_loss_mask": True}, "needs the tokens"),
        ({"tokens": torch.ones(2)}, "eod_token"),
    ],
)
def test_contradictory_requests_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        make_position_ids(**arguments)
