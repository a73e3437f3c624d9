"""One decoder for Llama, Mistral, Qwen and Nemotron-H, on flat [tokens, hidden] activations.

Parameters have Hugging Face's shapes, and its names but for what `names.py` lists. They stay in fp32, so that
small updates are not rounded away, and each layer casts them to the activations' type as it goes.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu
from torch.utils.checkpoint import checkpoint

from packtune.model.attention import varlen_attention
from packtune.model.hybrid import HYBRID_LAYERS
from packtune.model.loss import Softmax, softmax_with_log_sum, summed_loss, token_log_probs
from packtune.model.parts import Embedding, Linear, RMSNorm, project
from packtune.model.rope import rotate, rotation
from packtune.model.spec import DecoderSpec
from packtune.packing.pack import Documents, Pack


class Attention(nn.Module):
    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__()
        self.head_size = spec.head_size
        self.q_proj, self.k_proj, self.v_proj = (
            Linear(spec.hidden_size, heads * spec.head_size, bias=spec.qkv_bias)
            for heads in (spec.heads, spec.kv_heads, spec.kv_heads)
        )
        self.o_proj = Linear(spec.heads * spec.head_size, spec.hidden_size, bias=spec.output_bias)
        self.q_norm, self.k_norm = (
            RMSNorm(spec.head_size, spec.norm_eps) if spec.qk_norm else nn.Identity() for _ in range(2)
        )

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each [tokens, its heads, head_size]."""
        flat = project(x, self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (heads.unflatten(1, (-1, self.head_size)) for heads in flat)
        return rotate(self.q_norm(q), cos, sin), rotate(self.k_norm(k), cos, sin), v


class MLP(nn.Module):
    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__()
        self.gate_proj = Linear(spec.hidden_size, spec.mlp_size, bias=spec.mlp_bias)
        self.up_proj = Linear(spec.hidden_size, spec.mlp_size, bias=spec.mlp_bias)
        self.down_proj = Linear(spec.mlp_size, spec.hidden_size, bias=spec.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = project(x, self.gate_proj, self.up_proj)
        return self.down_proj.forward(silu(gate) * up)


class Layer(nn.Module):
    def __init__(self, spec: DecoderSpec, window: int | None) -> None:
        super().__init__()
        self.window = window
        self.input_layernorm = RMSNorm(spec.hidden_size, spec.norm_eps)
        self.self_attn = Attention(spec)
        self.post_attention_layernorm = RMSNorm(spec.hidden_size, spec.norm_eps)
        self.mlp = MLP(spec)

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, documents: Documents, rows: Tensor | None
    ) -> Tensor:
        """The layer's output, for the given `rows` only or for all."""
        attended = varlen_attention(*self.start(x, cos, sin), documents, self.window)
        if rows is not None:
            x, attended = x[rows], attended[rows]
        return self.finish(x, attended.flatten(1))

    def start(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.self_attn.forward(self.input_layernorm(x), cos, sin)

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.self_attn.o_proj.forward(attended)
        return x + self.mlp.forward(self.post_attention_layernorm(x))


class Trunk(nn.Module):
    """Holds all but the head, as Hugging Face's `model` does."""

    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__()
        table = torch.empty(spec.vocab_size, spec.hidden_size)
        self.embed_tokens = Embedding(spec.vocab_size, spec.hidden_size, spec.pad_token_id, _weight=table)
        self.layers = nn.ModuleList(
            HYBRID_LAYERS[kind](spec) if spec.pattern else Layer(spec, window)
            for kind, window in zip(spec.kinds, spec.windows, strict=True)
        )
        self.norm = RMSNorm(spec.hidden_size, spec.norm_eps)


class Decoder(nn.Module):
    """Computes in `dtype`. Its weights mean nothing until `load_weights` or `init_weights` has run."""

    def __init__(self, spec: DecoderSpec, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.spec, self.dtype = spec, dtype
        self.checkpoint_layers = 0  # this many layers, from the first, keep no activations and run twice
        self.softmax: Softmax = softmax_with_log_sum  # `compile_layers` replaces it
        self.model = Trunk(spec)
        self.lm_head = (
            None if spec.tied_embeddings else nn.Linear(spec.hidden_size, spec.vocab_size, bias=False)
        )

    def to_empty(self, *, device: Any, recurse: bool = True) -> Self:
        """As torch's, but without `empty_like` of a meta tensor, which takes 0.4 s to import its kernel."""
        if hasattr(self.head, "device_mesh"):
            return super().to_empty(device=device, recurse=recurse)
        self._apply(lambda x: torch.empty(x.shape, dtype=x.dtype, device=device), recurse)  # type: ignore[no-untyped-call]
        return self

    def forward(self, pack: Pack) -> Tensor:
        """The loss, summed over the pack's trained tokens."""
        hidden = self.hidden(pack, pack.target_rows)
        return summed_loss(hidden, self.head, pack.targets, pack.target_counts, self.softmax)

    def log_probs(self, pack: Pack) -> Tensor:
        """The log-probability of each trained token, sample after sample, with gradients."""
        return token_log_probs(self.hidden(pack, pack.target_rows), self.head, pack.targets)[
            pack.target_order
        ]

    def logits(self, pack: Pack) -> Tensor:
        """[tokens, vocabulary], for a look at a small pack. Training never builds this."""
        return linear(self.hidden(pack), self.head.to(self.dtype))

    @property
    def head(self) -> Tensor:
        return (self.model.embed_tokens if self.lm_head is None else self.lm_head).weight

    def hidden(self, pack: Pack, rows: Tensor | None = None) -> Tensor:
        """The head's input at `rows`, or at all. The last layer's `finish` computes no others."""
        x: Tensor = self.model.embed_tokens(pack.input_ids).to(self.dtype)
        cos, sin = (
            part.to(self.dtype) for part in rotation(pack.position_ids, self.spec.rope, self.spec.head_size)
        )
        for number, layer in enumerate(self.model.layers, start=1):
            inputs = (x, cos, sin, pack.documents, rows if number == self.spec.layers else None)
            recompute = number <= self.checkpoint_layers and torch.is_grad_enabled()
            x = checkpoint(layer, *inputs, use_reentrant=False) if recompute else layer(*inputs)
        return self.model.norm.forward(x)


def compile_layers(model: Decoder) -> None:
    """Compile each layer's `start` and `finish`, which is all of it but attention, and the loss's softmax.

    Layers of a kind share the same code, and the token count is symbolic, so a few graphs serve all packs.
    A CPU has other graphs from 4,096 rows on, so there the last `finish`, which sees fewer, is left out.
    """
    for layer in model.model.layers:
        for name in ("start", "finish"):
            if hasattr(layer, name):
                last = (layer, name) == (model.model.layers[-1], "finish")
                setattr(layer, name, _compiled(getattr(layer, name), on_cpu=not last))
    # A CPU's logits are in its cache anyway. After a first chunk of few rows, all would be summed in pieces.
    model.softmax = _compiled(model.softmax, on_cpu=False, split_reductions=False)


def _compiled(function: Callable[..., Any], on_cpu: bool, **options: Any) -> Callable[..., Any]:
    # This fusion is chosen by three thresholds on the rows, and crossing any would compile the layer again.
    options["triton.mix_order_reduction"] = False
    compiled = torch.compile(function, dynamic=True, fullgraph=True, options=options)

    def run(*inputs: Any) -> Any:
        if len(inputs[0]) < 2 or (inputs[0].is_cpu and not on_cpu):  # 0 or 1 row would need its own graph.
            return function(*inputs)
        # So would each way of being a view, which differs among layers and under FSDP. This hides it.
        x, *others = (torch.ops.aten._unsafe_view(y, y.shape) if torch.is_tensor(y) else y for y in inputs)
        torch._dynamo.mark_static(x, x.ndim - 1)  # Triton reads rows of a known width in wider loads.
        return compiled(x, *others)

    return run
