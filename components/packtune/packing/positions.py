"""Position ids that restart with each document, and masks only for those who ask."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Positions(NamedTuple):
    position_ids: Tensor  # int64, the shape of the tokens
    attention_mask: Tensor | None  # bool [..., 1, length, length], true where a query may see a key
    loss_mask: Tensor | None  # bool, the shape of the tokens, true where the prediction made there counts


def make_position_ids(
    tokens: Tensor | None = None,
    *,
    lengths: Sequence[int] | None = None,
    eod_token: int | None = None,
    pad_token: int | None = None,
    create_attention_mask: bool = False,
    reset_attention_mask: bool | None = None,
    create_loss_mask: bool = False,
) -> Positions:
    """Number each document's tokens from 0.

    Give either the `lengths` of documents laid end to end, or `tokens` ([length] or [rows, length]) in
    which each document ends with `eod_token`. A `pad_token` never ends a document.

    `create_attention_mask` builds the dense causal mask. It takes length x length bytes a row and varlen
    attention has no use for it, so by default none is allocated and memory is linear in length.

    `reset_attention_mask` says whether that mask also keeps documents from seeing each other. It does
    unless this is False. Asking to reset a mask that is not created is an error.

    `create_loss_mask` is for rows of plain `tokens`. It leaves out each position whose token is
    `eod_token` or `pad_token`, because what follows such a token cannot be predicted from it.
    """
    if reset_attention_mask and not create_attention_mask:
        raise ValueError("reset_attention_mask=True needs a mask to reset: set create_attention_mask=True.")
    if lengths is not None and tokens is None and not create_loss_mask:
        positions = _positions_from_lengths(lengths)
    elif lengths is None and tokens is not None and eod_token is not None:
        positions = _positions_from_tokens(tokens, eod_token)
    else:
        raise ValueError("Give either lengths, or tokens and eod_token. A loss mask needs the tokens.")

    attention_mask: Tensor | None = None
    loss_mask: Tensor | None = None
    if create_attention_mask:
        attention_mask = _dense_mask(positions, separate_documents=reset_attention_mask is not False)
    if create_loss_mask and tokens is not None and eod_token is not None:
        loss_mask = tokens.ne(eod_token)
        if pad_token is not None:
            loss_mask &= tokens != pad_token
    return Positions(positions, attention_mask, loss_mask)


def _positions_from_lengths(lengths: Sequence[int]) -> Tensor:
    sizes = np.asarray(lengths, dtype=np.int64)
    first_slots = np.repeat(sizes.cumsum() - sizes, sizes)
    return torch.from_numpy(np.arange(len(first_slots)) - first_slots)


def _positions_from_tokens(tokens: Tensor, eod_token: int) -> Tensor:
    slots = torch.arange(tokens.shape[-1], device=tokens.device)
    # The roll brings a row's last token to slot 0, where a document starts in any case.
    starts_document = (tokens == eod_token).roll(1, dims=-1)
    return slots - (slots * starts_document).cummax(dim=-1).values


def _dense_mask(positions: Tensor, separate_documents: bool) -> Tensor:
    slots = torch.arange(positions.shape[-1], device=positions.device)
    first_visible = slots - positions if separate_documents else torch.zeros_like(positions)
    return ((slots <= slots[:, None]) & (slots >= first_visible[..., None])).unsqueeze(-3)
