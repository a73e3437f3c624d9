"""Mamba-2."""

from typing import Any

from torch import Tensor
from torch.nn.functional import silu, softplus

from packtune.kernels.recurrent import CHUNK
from packtune.model.mixers.mixer import DECAYS, Mixer, packed_convolution, packed_scan


def cost(mixer: Any) -> tuple[int, int]:
    size, keys = mixer.intermediate_size, mixer.n_groups * mixer.ssm_state_size
    return CHUNK * (keys + size) + 2 * size * mixer.ssm_state_size, 3 * mixer.conv_dim + size


def forward(mixer: Any, x: Tensor) -> Tensor:
    size, keys = mixer.intermediate_size, mixer.n_groups * mixer.ssm_state_size
    if hasattr(mixer, "mup_vector"):  # Falcon-H1 scales both sides of the projection.
        projected = (mixer.in_proj(x * mixer.ssm_in_multiplier) * mixer.mup_vector.flatten()).to(x.dtype)
    else:
        projected = mixer.in_proj(x)
    gate, inputs, dt = projected.split([size, mixer.conv_dim, mixer.num_heads], -1)
    values, B, C = mixer.act(packed_convolution(mixer.conv1d, inputs)).split([size, keys, keys], -1)
    values = values.unflatten(-1, (mixer.num_heads, -1))
    B, C = B.unflatten(-1, (mixer.n_groups, -1)), C.unflatten(-1, (mixer.n_groups, -1))
    dt = softplus(dt.float() + mixer.dt_bias).clamp(*mixer.time_step_limit)
    scanned = packed_scan(C, B, values, -mixer.A_log.float().exp() * dt, dt, delta=False)
    # Expanding tells the compiler that the head size is a constant, so its loops vectorize.
    skip = mixer.D[:, None].expand(-1, size // mixer.num_heads)
    scanned = scanned.addcmul(values, skip).flatten(1)[None]
    gated = mixer.norm(scanned, gate) if getattr(mixer, "mamba_rms_norm", True) else scanned * silu(gate)
    output: Tensor = mixer.out_proj(gated.squeeze(0).to(x.dtype))
    return output


MAMBA2 = Mixer(forward, cost, (*DECAYS, "D"))
MIXERS = {
    "BambaMixer": MAMBA2,
    "GraniteMoeHybridMambaLayer": MAMBA2,
    "FalconH1Mixer": MAMBA2._replace(not_adaptable=("out_proj",)),
    "NemotronHMamba2Mixer": MAMBA2._replace(not_adaptable=("out_proj",)),
}
