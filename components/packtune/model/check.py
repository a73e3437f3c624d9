"""Hold a loaded model's packed forward pass against transformers' own, on a few made-up samples."""

import numpy as np
import torch
from torch import Tensor

from packtune.data.rows import Sample
from packtune.errors import UserError
from packtune.model.cost import scheduling_cost
from packtune.model.packed import PackedModel
from packtune.packing import pack

SAMPLES, TOKENS, SHARED = 3, 10, 3
# How far the logits of a sample's median token may be off. Rounding is 100 times less in fp32, and as a rule
# a few percent in bf16. A sample that sees another, or a position or scale that is wrong, is off by far more.
LIMITS = {torch.float32: 1e-3, torch.bfloat16: 0.2}


@torch.no_grad()
def check_model(model: PackedModel) -> None:
    """Raise UserError unless a pack gives each sample the logits that transformers gives it alone.

    Every rank must call this, before any adapter is trained and before the model is compiled.
    """
    architecture, device = model.architecture, model.head.weight.device
    size = architecture.vocab_size  # Special tokens lie at its ends.
    ids = np.random.RandomState(0).randint(size // 8, size // 2, (SAMPLES, TOKENS))
    ids[-1, :SHARED] = ids[-2, :SHARED]
    samples = [Sample(each.astype(np.int32), np.arange(TOKENS) > 0) for each in ids]
    packed = pack(samples, share_prefixes=scheduling_cost(architecture, TOKENS).can_share).to(device)
    training = model.training
    found = model.eval().logits(packed)[packed.target_rows].float().view(SAMPLES, TOKENS - 1, -1)
    expected, nudged = _alone(model, torch.from_numpy(ids).to(device))
    model.train(training).reshard_all()
    error, rounding = _error(found, expected), _error(nudged, expected)
    # Weights that are not finite, or give flat logits, are no fault of packing.
    if np.isfinite(rounding) and not error <= max(LIMITS[model.dtype], 2 * rounding):
        raise UserError(
            f"{architecture.path} (model_type {architecture.settings.model_type}) cannot be trained: "
            f"on a pack, its logits are {error:.1%} off those that transformers gives each sample alone. "
            "It has a feature that packtune does not know."
        )


def _alone(model: PackedModel, ids: Tensor) -> tuple[Tensor, ...]:
    """transformers' logits, and those that it gives if the embeddings are off by a few roundings.

    The second show how much the model magnifies rounding. A mixture of experts may do so a lot.
    """

    def nudge(_: object, __: object, rows: Tensor) -> None:
        noise = torch.arange(rows.shape[-1], device=rows.device).sin()
        rows[SAMPLES:] *= 1 + 4 * torch.finfo(model.dtype).eps * noise

    with model.network.get_input_embeddings().register_forward_hook(nudge):
        return model.unpacked_logits(ids.repeat(2, 1))[:, :-1].float().chunk(2)


def _error(found: Tensor, expected: Tensor) -> float:
    spread = (expected - expected.mean(dim=-1, keepdim=True)).norm(dim=-1)
    return float(((found - expected).norm(dim=-1) / spread).median(dim=1).values.max())
