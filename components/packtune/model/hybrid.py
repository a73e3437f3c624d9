"""Nemotron-H's layers: a norm, then Mamba-2, attention without positions, or a squared-ReLU MLP."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu, softplus

from packtune.model.attention import varlen_attention
from packtune.model.parts import Linear, RMSNorm, project
from packtune.model.scan import convolve, scan
from packtune.model.spec import ATTENTION, MAMBA, MLP, SCAN_CHUNK, DecoderSpec
from packtune.packing.pack import Documents


class Dynamics(nn.Module):
    """Each Mamba head's decay rate, step and skip, which stay in fp32 whatever else is narrowed.

    The first two are logarithms, and bf16 would move what they stand for by up to 2%.
    """

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.A_log, self.dt_bias, self.D = (nn.Parameter(torch.empty(heads)) for _ in range(3))

    def forward(self) -> tuple[Tensor, ...]:
        """Copies, since sharding frees the weights themselves on return."""
        return -self.A_log.float().exp(), self.dt_bias.clone(), self.D.clone()


class _Layer(nn.Module):
    def __init__(self, spec: DecoderSpec, kind: str, bias: bool) -> None:
        super().__init__()
        self.norm = RMSNorm(spec.hidden_size, spec.norm_eps)
        matrices = {name: Linear(*sizes, bias=bias) for name, sizes in spec.matrices(kind).items()}
        self.mixer: Any = nn.ModuleDict(matrices)


class MambaLayer(_Layer):
    def __init__(self, spec: DecoderSpec) -> None:
        assert spec.mamba
        super().__init__(spec, MAMBA, spec.mamba.bias)
        self.spec, channels = spec.mamba, spec.mamba.channels
        self.mixer.conv1d = nn.Conv1d(1, channels, spec.mamba.conv_width, bias=spec.mamba.conv_bias)
        self.mixer.dynamics = Dynamics(spec.mamba.heads)
        self.mixer.norm = RMSNorm(spec.mamba.size, spec.norm_eps, spec.mamba.groups)

    def forward(self, x: Tensor, _: Tensor, __: Tensor, documents: Documents, rows: Tensor | None) -> Tensor:
        if documents.key_rows is not None or documents.split:
            raise ValueError("A Mamba layer needs whole samples: none may share a prefix or be split.")
        bounds, tokens = documents.query_bounds, len(x)
        starts = bounds[:-1].repeat_interleave(bounds.diff(), output_size=tokens)
        # Whole chunks, and at least two: the compiler makes a special case of any size of 1.
        spare = max(-tokens % SCAN_CHUNK, 2 * SCAN_CHUNK - tokens)
        positions = pad(torch.arange(tokens, device=x.device) - starts, (0, spare)).view(-1, SCAN_CHUNK)
        chunks = pad(x, (0, 0, 0, spare)).unflatten(0, positions.shape)
        # Laid out here, since the compiler would skip the copy and then read the channels one by one.
        taps = self.mixer.conv1d.weight[:, 0].to(x.dtype).T.contiguous().float().unbind()
        mixed = self.start(chunks, positions, taps, self.mixer.dynamics())
        return self.finish(*((x, mixed[:tokens]) if rows is None else (x[rows], mixed[rows])))

    def start(
        self, x: Tensor, positions: Tensor, taps: Sequence[Tensor], dynamics: Sequence[Tensor]
    ) -> Tensor:
        assert x.shape[1] == positions.shape[1] == SCAN_CHUNK  # The compiler then takes it for a constant.
        spec, bias, (rates, dt_bias, skips) = self.spec, self.mixer.conv1d.bias, dynamics
        projected = self.mixer.in_proj(self.norm(x).flatten(0, 1)).unflatten(0, positions.shape)
        gate, inputs, dt = projected.split([spec.size, spec.channels, spec.heads], -1)
        inputs = silu(convolve(inputs, taps, None if bias is None else bias.to(x.dtype), positions))
        values, writes, reads = inputs.split([spec.size, *[spec.groups * spec.state_size] * 2], -1)
        values = values.unflatten(-1, (spec.heads, -1))
        writes, reads = writes.unflatten(-1, (spec.groups, -1)), reads.unflatten(-1, (spec.groups, -1))
        dt = softplus(dt + dt_bias).clamp(*spec.dt_limits)
        scanned = scan(values, dt, rates, writes, reads, positions).addcmul(values, skips[:, None])
        mixed: Tensor = self.mixer.norm(scanned.flatten(2).to(x.dtype) * silu(gate))
        return mixed.flatten(0, 1)

    def finish(self, x: Tensor, mixed: Tensor) -> Tensor:
        return x.add(self.mixer.out_proj(mixed))


class AttentionLayer(_Layer):
    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__(spec, ATTENTION, bias=False)
        self.head_size = spec.head_size

    def forward(self, x: Tensor, _: Tensor, __: Tensor, documents: Documents, rows: Tensor | None) -> Tensor:
        q, k, v = self.start(x)
        mixed = varlen_attention(q, k, v, documents).flatten(1)
        return self.finish(*((x, mixed) if rows is None else (x[rows], mixed[rows])))

    def start(self, x: Tensor) -> list[Tensor]:
        flat = project(self.norm(x), self.mixer.q_proj, self.mixer.k_proj, self.mixer.v_proj)
        return [heads.unflatten(1, (-1, self.head_size)) for heads in flat]

    def finish(self, x: Tensor, mixed: Tensor) -> Tensor:
        return x.add(self.mixer.o_proj(mixed))


class MLPLayer(_Layer):
    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__(spec, MLP, spec.mlp_bias)

    def forward(self, x: Tensor, _: Tensor, __: Tensor, ___: Documents, rows: Tensor | None) -> Tensor:
        return self.finish(x if rows is None else x[rows])

    def finish(self, x: Tensor) -> Tensor:
        active = self.mixer.up_proj(self.norm(x)).relu()
        return x.add(self.mixer.down_proj(active * active))


HYBRID_LAYERS = {MAMBA: MambaLayer, ATTENTION: AttentionLayer, MLP: MLPLayer}
