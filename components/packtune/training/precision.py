"""Apply the settings that lower a model's precision."""

from collections.abc import Sequence

from packtune.model.decoder import Decoder
from packtune.model.float8 import use_float8
from packtune.training.config import TrainConfig
from packtune.training.world import World


def lower_precision(model: Decoder, cfg: TrainConfig, new_tokens: Sequence[int], world: World) -> None:
    """Apply `bf16_weights` and `float8` to a model that is not yet compiled, sharded or given memory."""
    if cfg.float8:
        use_float8(model, emulate=world.device.type == "cpu")
    # New tokens' rows take lengthened steps, which would magnify their rounding. Their tables stay in fp32.
    for name, weight in (model.model.layers if new_tokens else model).named_parameters():
        if cfg.bf16_weights and weight.requires_grad and ".dynamics." not in name:
            weight.data = weight.data.bfloat16()
