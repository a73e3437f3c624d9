"""Rows in, token samples out. Start at `load`, or at `nodes` to stream. `rows` and `config` hold the types.

Files to rows:     read -> records, tables -> columns, formats -> messages, values
Rows to samples:   stages -> tokenize, filters -> tokenizer -> chat, template, encoder, spm
Samples on disk:   sources -> cache, describe -> store, or documents -> megatron, mock
Order and counts:  dataset -> blend; report -> ledger
"""
