"""The gated delta net. Its families differ in how they name and fuse their projections."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from packtune.kernels.recurrent import CHUNK
from packtune.model.mixers.mixer import DECAYS, Mixer, packed_convolution, packed_scan


def cost(mixer: Any) -> tuple[int, int]:
    keys, values = mixer.head_k_dim, mixer.head_v_dim
    work = mixer.num_v_heads * (CHUNK * (3 * keys + 2 * values) + 3 * keys * values)
    return work, 2 * mixer.conv_dim + 4 * mixer.value_dim


def qwen3_5(mixer: Any, x: Tensor) -> Tensor:
    mixed = _mix(mixer, mixer.in_proj_qkv(x), mixer.in_proj_a(x), mixer.in_proj_b(x))
    return _project_out(mixer.norm, mixer.out_proj, mixed, mixer.in_proj_z(x))


def qwen3_next(mixer: Any, x: Tensor) -> Tensor:
    *qkv, gate, b, a = mixer.fix_query_key_value_ordering(
        mixer.in_proj_qkvz(x[None]), mixer.in_proj_ba(x[None])
    )
    mixed = _mix(mixer, torch.cat([each.flatten(2) for each in qkv], dim=2)[0], a[0], b[0])
    return _project_out(mixer.norm, mixer.out_proj, mixed, gate)


def olmo_hybrid(mixer: Any, x: Tensor) -> Tensor:
    qkv = torch.cat([mixer.q_proj(x), mixer.k_proj(x), mixer.v_proj(x)], dim=1)
    mixed = _mix(mixer, qkv, mixer.a_proj(x), mixer.b_proj(x), 2 if mixer.allow_neg_eigval else 1)
    return _project_out(mixer.o_norm, mixer.o_proj, mixed, mixer.g_proj(x))


def _mix(mixer: Any, qkv: Tensor, a: Tensor, b: Tensor, largest_beta: int = 1) -> Tensor:
    from transformers.activations import ACT2FN

    qkv = ACT2FN[mixer.activation](packed_convolution(mixer.conv1d, qkv))
    q, k, v = qkv.split([mixer.key_dim, mixer.key_dim, mixer.value_dim], dim=1)
    q, k = (each.unflatten(1, (mixer.num_k_heads, -1)) for each in (q, k))
    q, k = _normalize(q, mixer.head_k_dim**-0.5), _normalize(k, 1)
    log_decay = -mixer.A_log.float().exp() * softplus(a.float() + mixer.dt_bias)
    beta = largest_beta * b.float().sigmoid()
    output: Tensor = packed_scan(q, k, v.unflatten(1, (mixer.num_v_heads, -1)), log_decay, beta, delta=True)
    return output


def _normalize(x: Tensor, length: float) -> Tensor:
    squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square()
    scaled: Tensor = x * (length * (squares + 1e-6).rsqrt())
    return scaled.to(x.dtype)


def _project_out(norm: Any, projection: Any, mixed: Tensor, gate: Tensor) -> Tensor:
    output: Tensor = projection(norm(mixed, gate.reshape(mixed.shape)).flatten(1))
    return output


MIXERS = {
    "Qwen3_5GatedDeltaNet": Mixer(qwen3_5, cost, DECAYS),
    "Qwen3_5MoeGatedDeltaNet": Mixer(qwen3_5, cost, DECAYS),
    "Qwen3NextGatedDeltaNet": Mixer(qwen3_next, cost, DECAYS),
    "OlmoHybridGatedDeltaNet": Mixer(olmo_hybrid, cost, DECAYS),
}
