"""Rows in, token samples out. It needs no torch, but for `packtune.data.nodes`, which streams."""

from packtune.data.filters import filter_empty_labels, filter_pairs, limit_length, split_ready_ids
from packtune.data.load import load_data
from packtune.data.rows import Chat, Location, Pair, Preference, Row, Sample, Stage, Text
from packtune.data.stages import standard_stages
from packtune.data.tokenize import tokenize, tokenize_pairs
from packtune.data.tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "Chat",
    "Location",
    "Pair",
    "Preference",
    "Row",
    "Sample",
    "Stage",
    "Text",
    "Tokenizer",
    "filter_empty_labels",
    "filter_pairs",
    "limit_length",
    "load_data",
    "load_tokenizer",
    "split_ready_ids",
    "standard_stages",
    "tokenize",
    "tokenize_pairs",
]
