"""Read a model's shape from its config.json, and refuse whatever the decoder would not compute faithfully."""

import json
import math
from dataclasses import dataclass, replace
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
    "nemotron_h": {"num_key_value_heads": 8, "max_position_embeddings": 4096, "head_dim": 128},
}

# Kinds of layer. A block is attention and then a gated MLP. The others are spelt as in a hybrid's pattern.
BLOCK, MAMBA, ATTENTION, MLP = "B", "M", "*", "-"
KINDS = {"linear_attention": MAMBA, "full_attention": ATTENTION, "mlp": MLP}
KINDS |= {"mamba": MAMBA, "attention": ATTENTION}  # their older names
EARLY_MATRICES = ("q_proj", "k_proj", "v_proj", "in_proj")  # They come before a layer mixes its tokens.
SCAN_CHUNK = 64  # tokens; it changes only speed and rounding, so config.json's chunk_size is not read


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
class MambaSpec:
    heads: int
    head_size: int
    state_size: int
    groups: int  # of heads, which share what they write to the state with, and read it with
    conv_width: int
    conv_bias: bool
    bias: bool
    dt_limits: tuple[float, float | None]
    init_dt: tuple[float, float, float]  # the least and the most that are drawn, and a floor
    init_rescaled: bool

    @property
    def size(self) -> int:
        return self.heads * self.head_size

    @property
    def channels(self) -> int:
        """Of the convolution."""
        return self.size + 2 * self.groups * self.state_size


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
    pattern: str = ""  # a hybrid's kinds of layer
    mamba: MambaSpec | None = None

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def kinds(self) -> str:
        return self.pattern or BLOCK * self.layers

    def matrices(self, kind: str) -> dict[str, tuple[int, int]]:
        """The inputs and outputs of each matrix in a layer of that kind."""
        hidden, queries, keys = self.hidden_size, self.heads * self.head_size, self.kv_heads * self.head_size
        if kind == MAMBA and (mamba := self.mamba):
            projected = mamba.size + mamba.channels + mamba.heads
            return {"in_proj": (hidden, projected), "out_proj": (mamba.size, hidden)}
        attention = {"q_proj": (hidden, queries), "k_proj": (hidden, keys), "v_proj": (hidden, keys)}
        attention["o_proj"] = (queries, hidden)
        mlp = {"up_proj": (hidden, self.mlp_size), "down_proj": (self.mlp_size, hidden)}
        return {ATTENTION: attention, MLP: mlp, BLOCK: {**attention, "gate_proj": mlp["up_proj"], **mlp}}[
            kind
        ]

    @property
    def layer_parameters(self) -> int:
        """The entries of all layers' matrices."""
        return sum(math.prod(sizes) for kind in self.kinds for sizes in self.matrices(kind).values())

    @property
    def parameters(self) -> int:
        """The entries of all matrices, which leaves out only norms, biases and Mamba's small weights."""
        embeddings = self.vocab_size * self.hidden_size * (1 if self.tied_embeddings else 2)
        return embeddings + self.layer_parameters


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
    pattern = _pattern(config) if family == "nemotron_h" else ""
    spec = DecoderSpec(
        vocab_size=int(config["vocab_size"]),
        hidden_size=int(config["hidden_size"]),
        mlp_size=int(config["intermediate_size"]),
        heads=heads,
        kv_heads=kv_heads,
        head_size=int(config.get("head_dim") or config["hidden_size"] // heads),
        windows=(None,) * len(pattern) or _windows(config),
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
    return _as_hybrid(spec, pattern, config) if pattern else spec


def _pattern(config: dict[str, Any]) -> str:
    """Older configs have a letter for each layer, newer ones a list of names."""
    key = next(filter(config.get, ("layers_block_type", "layer_types")), "hybrid_override_pattern")
    kinds = [KINDS.get(kind, kind) for kind in config[key]]
    if not kinds or not set(kinds) <= set(KINDS.values()):
        _refuse(key, config[key], "Mamba (M), attention (*) and MLP (-) layers, and no MoE (E)")
    return "".join(kinds)


def _as_hybrid(spec: DecoderSpec, pattern: str, config: dict[str, Any]) -> DecoderSpec:
    for key, supported in {
        "mlp_hidden_act": "relu2",
        "mamba_hidden_act": "silu",
        # transformers passes over the rest, so a model that had them would not be the same there.
        "attention_head_dim": spec.head_size,
        "attention_bias": False,
        "tie_word_embeddings": False,
        "hidden_dropout": 0,
        "num_nextn_predict_layers": 0,
        "sliding_window": None,
    }.items():
        if config.get(key) not in (None, supported):
            _refuse(key, config[key], f"{json.dumps(supported)} for this nemotron_h model")

    def setting(key: str, older: str, default: Any) -> Any:
        return config.get(f"mamba_{older}", config.get(key, default))

    least, most = map(_number, setting("time_step_limit", "dt_limit", (0, math.inf)))
    mamba = MambaSpec(
        heads=int(config.get("mamba_num_heads", 128)),
        head_size=int(config.get("mamba_head_dim", 64)),
        state_size=int(config.get("ssm_state_size", 128)),
        groups=int(setting("n_groups", "n_groups", 8)),
        conv_width=int(setting("conv_kernel", "d_conv", 4)),
        conv_bias=bool(setting("use_conv_bias", "conv_bias", True)),
        bias=bool(config.get("use_bias")),
        dt_limits=(least, None if most == math.inf else most),
        init_dt=(
            setting("time_step_min", "dt_min", 1e-3),
            setting("time_step_max", "dt_max", 0.1),
            setting("time_step_floor", "dt_init_floor", 1e-4),
        ),
        init_rescaled=bool(config.get("rescale_prenorm_residual", True)),
    )
    if mamba.groups < 1 or mamba.heads % mamba.groups:
        _refuse("n_groups", mamba.groups, f"divisors of mamba_num_heads, which is {mamba.heads}")
    return replace(
        spec,
        pattern=pattern,
        mamba=mamba,
        norm_eps=float(config.get("layer_norm_epsilon", 1e-5)),
        mlp_bias=bool(config.get("mlp_bias")),
        pad_token_id=None,  # transformers trains its embedding like any other.
    )


def _number(value: Any) -> float:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    return float(value["__float__"] if isinstance(value, dict) else value)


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
