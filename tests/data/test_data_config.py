import re
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from packtune.data.config import DataConfig, Source, TokenizerConfig
from packtune.errors import UserError


def test_sources_may_be_written_in_several_ways():
    assert DataConfig(train=Path("a")).train_sources() == [Source("a")]
    entries = ["a", {"path": "b", "columns": {"prompt": "q"}}]
    expected = [Source("a"), Source("b", columns={"prompt": "q"})]
    for train in (entries, OmegaConf.create(entries), expected):
        assert DataConfig(train=train).train_sources() == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": [{"path": "a", "wieght": 1}]}, "data.train[0] has no key 'wieght'. Did you mean weight?"),
        ({"train": [{"path": "a", "weight": 1}, "b"]}, "b has no weight"),
        *[({"train": {"path": "a", "weight": w}}, "above 0") for w in (0, -1, float("nan"), 1e999)],
        ({"train": [{"weight": 1}]}, "needs a path"),
        ({"train": ["a", ["b"]]}, "data.train[1] needs a path"),
        ({"train": {"path": "a", "split_text": "word"}}, "file, line or paragraph"),
        ({"eval": [{"path": "a", "weight": 1}]}, "data.eval takes no weights"),
        ({"eval": "a", "eval_share": 0.1}, "both set"),
        ({"eval_share": 1.0}, "below 1"),
        ({"max_length": 1}, "2 or more"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        DataConfig(**settings)


def test_a_bad_date_is_refused_before_any_tokenizer_is_loaded():
    with pytest.raises(UserError, match=r"tokenizer\.date must be a date"):
        TokenizerConfig(date="today")
