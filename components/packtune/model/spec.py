"""Read a model's shape from its config.json, and refuse whatever the decoder would not compute faithfully."""

import json
from dataclasses import dataclass
from typing import Any, NoReturn

from packtune.errors import UserError
from packtune.hub import model_folder

# What transformers takes for a key that config.json leaves out, where the families differ.
_QWEN = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": {**_QWEN, "head_dim": 128},
}


@dataclass(frozen=True)
class RopeSpec:
    """Rotary position settings, under config.json's names. All but the first two are for scaled RoPE."""

    rope_type: str = "default"
    rope_theta: float = 10000.0
    factor: float = 1.0
    original_max_position_embeddings: int = 0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None
    truncate: bool = True


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    windows: tuple[int | None, ...]  # per layer: how many tokens a query sees, itself included
    context_length: int
    rope: RopeSpec = RopeSpec()
    norm_eps: float = 1e-6
    tied_embeddings: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    pad_token_id: int | None = None
    init_std: float = 0.02

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def qkv_parameters(self) -> int:
        """The entries of one layer's matrices before its attention."""
        return self.hidden_size * (self.heads + 2 * self.kv_heads) * self.head_size

    @property
    def layer_parameters(self) -> int:
        """The entries of all of one layer's matrices."""
        return self.qkv_parameters + self.hidden_size * (self.heads * self.head_size + 3 * self.mlp_size)

    @property
    def parameters(self) -> int:
        """The entries of all matrices, which leaves out only norms and biases."""
        embeddings = self.vocab_size * self.hidden_size * (1 if self.tied_embeddings else 2)
        return embeddings + self.layers * self.layer_parameters


def read_config(path: str) -> dict[str, Any]:
    """The config.json of a hub id or folder."""
    file = model_folder(path, ["config.json"]) / "config.json"
    try:
        return dict(json.loads(file.read_bytes()))
    except FileNotFoundError:
        raise UserError(
            f"{path} has no config.json. Set model.path to a Hugging Face model's folder or id."
        ) from None
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} is not a JSON object: {error}") from None


def read_spec(path: str) -> DecoderSpec:
    config = read_config(path)
    try:
        return spec_from_config(config)
    except KeyError as error:
        raise UserError(f"{path}: config.json lacks {error}.") from None
    except (ValueError, TypeError) as error:
        raise UserError(f"{path}: {error}") from None


def spec_from_config(config: dict[str, Any]) -> DecoderSpec:
    family = config["model_type"]
    if family not in FAMILY_DEFAULTS:
        _refuse("model_type", family, ", ".join(FAMILY_DEFAULTS))
    config = {**FAMILY_DEFAULTS[family], **config}
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        _refuse("hidden_act", config["hidden_act"], "silu")
    if config.get("attention_dropout"):
        _refuse("attention_dropout", config["attention_dropout"], "0")
    if config.get("quantization_config"):
        _refuse(
            "quantization_config", config["quantization_config"].get("quant_method"), "unquantized weights"
        )
    for key in ("is_causal", "per_layer_config"):
        if config.get(key) not in (None, True, {}):
            _refuse(key, config[key], "causal decoders whose layers are alike")

    heads = int(config["num_attention_heads"])
    kv_heads = int(config.get("num_key_value_heads") or heads)
    if heads % kv_heads:
        _refuse("num_key_value_heads", kv_heads, f"divisors of num_attention_heads, which is {heads}")
    attention_bias = family in ("llama", "qwen3") and bool(config.get("attention_bias"))
    return DecoderSpec(
        vocab_size=int(config["vocab_size"]),
        hidden_size=int(config["hidden_size"]),
        mlp_size=int(config["intermediate_size"]),
        heads=heads,
        kv_heads=kv_heads,
        head_size=int(config.get("head_dim") or config["hidden_size"] // heads),
        windows=_windows(config),
        context_length=int(config["max_position_embeddings"]),
        rope=_rope(config),
        norm_eps=float(config.get("rms_norm_eps", DecoderSpec.norm_eps)),
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
        qk_norm=family == "qwen3",
        pad_token_id=config.get("pad_token_id"),
        init_std=float(config.get("initializer_range", DecoderSpec.init_std)),
    )


def _windows(config: dict[str, Any]) -> tuple[int | None, ...]:
    layers, kinds = int(config["num_hidden_layers"]), config.get("layer_types")
    if config["model_type"] == "llama":
        return (None,) * layers
    if config["model_type"] == "mistral" and not kinds:
        return (config["sliding_window"],) * layers
    window = config["sliding_window"] if config.get("use_sliding_window") else None
    if not kinds:
        return tuple(window if layer >= config["max_window_layers"] else None for layer in range(layers))
    windows = {"full_attention": None, "sliding_attention": window}
    if config["model_type"] == "mistral" or len(kinds) != layers or not windows.keys() >= set(kinds):
        _refuse("layer_types", kinds, f"{' or '.join(windows)} for each layer of a Qwen model")
    return tuple(windows[kind] for kind in kinds)


def _rope(config: dict[str, Any]) -> RopeSpec:
    """Older configs spell it `rope_theta` and `rope_scaling`, newer ones `rope_parameters`."""
    inner = config.get("rope_scaling") or config.get("rope_parameters") or {}
    outer = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    rope = {key: value for key, value in [*outer.items(), *inner.items()] if value is not None}
    kind = rope.setdefault("rope_type", rope.pop("type", "default"))
    if kind not in ("default", "llama3", "yarn"):
        _refuse("rope_type", kind, "default, llama3, yarn")
    if (share := rope.pop("partial_rotary_factor", 1)) != 1:
        _refuse("partial_rotary_factor", share, "1")
    for key in sorted(rope.keys() - RopeSpec.__dataclass_fields__.keys()):
        _refuse(f"the RoPE setting {key}", rope[key], ", ".join(RopeSpec.__dataclass_fields__))
    if kind != "default":
        original = "original_max_position_embeddings"
        rope[original] = config.get(original) or rope.get(original) or config["max_position_embeddings"]
        rope.setdefault("factor", config["max_position_embeddings"] / rope[original])
    return RopeSpec(**rope)


def _refuse(key: str, value: object, supported: str) -> NoReturn:
    raise UserError(
        f"config.json has {key} = {value!r}, which packtune cannot train. It supports {supported}."
    )
