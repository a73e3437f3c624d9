"""Read a model's architecture off transformers' own class, or refuse it. No weights are needed."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from packtune.config.model_file import read_config
from packtune.errors import UserError
from packtune.kernels.check import cause_of
from packtune.kernels.quiet import quietly
from packtune.model.architecture import Architecture, auto_class, build_network, context_length, first_names
from packtune.model.probe.rules import Unsupported, logit_rule, rotary_rule
from packtune.model.probe.trace import Trace

WIDEST = 2**26  # the sum of the weights' longest sides, which bounds a trace; Llama 405B has half of it
DECODED = ("mxfp4", "fp8")  # quantization methods that are decoded as the weights load
LAYER_TYPES = ("full_attention", "sliding_attention", "linear_attention", "conv", "hybrid", "mlp", "moe")


@quietly()
def read_architecture(path: str) -> Architecture:
    """The architecture of a hub id or folder. Raises UserError unless packs give transformers' numbers."""
    config = read_config(path)
    try:
        return _describe(path, config, _settings(config))
    except Unsupported as error:
        cause = str(error)
    except Exception as error:  # A config can make transformers fail in any way.
        cause = f"transformers could not build or run it from its config.json ({cause_of(error)})"
    raise UserError(f"{path} (model_type {config.get('model_type')}) cannot be trained: {cause}.")


def _describe(path: str, config: dict[str, Any], settings: Any) -> Architecture:
    network = build_network(settings, torch.bfloat16)
    embedding, head = network.get_input_embeddings(), network.get_output_embeddings()
    if not isinstance(embedding, nn.Embedding) or type(head) is not nn.Linear:
        raise Unsupported("it does not have one embedding and one linear head")
    saved = {name: network.get_parameter_or_buffer(name).shape for name in first_names(network).values()}
    if sum(max(shape, default=1) for shape in saved.values()) > WIDEST:
        raise Unsupported("the sizes in its config.json are far beyond those of any real model")
    trace = Trace(network)
    layers = tuple(trace.layers.values())
    if not any(layer.attention or layer.mixers for layer in layers):
        raise Unsupported("its layers do not attend through transformers' AttentionInterface")
    within = tuple(f"{layer.name}." for layer in layers)
    shapes = {name: shape for name, shape in saved.items() if name in trace.used or name.startswith(within)}
    if idle := [name for name, shape in shapes.items() if len(shape) > 1 and name not in trace.used]:
        raise Unsupported(f"its layers do not use {idle[0]} for all text")

    context, thresholds = context_length(settings), dict[str, int]()
    learnt = [name for name in shapes if re.search("pos|wpe", name)]
    tables = [module for module, name in trace.names.items() if f"{name}.weight" in learnt]
    if any(getattr(table, "padding_idx", None) is not None for table in tables):
        raise Unsupported("it counts positions from its pad token's id")
    bounded = any(isinstance(table, nn.Embedding) for table in tables)  # Learnt positions end with it.
    for module, args, options in trace.rotary_calls:
        threshold, changes = rotary_rule(module, args, options, context or 0)
        thresholds |= {trace.names[module]: threshold} if threshold else {}
        bounded |= changes
    ends = trace.weight_names[id(embedding.weight)], trace.weight_names[id(head.weight)]
    logits = logit_rule(trace.logits[0, -1].detach(), head.out_features)
    positions = thresholds, context if bounded else None
    return Architecture(path, config, settings, shapes, layers, trace.experts, *ends, *logits, *positions)


def _settings(config: dict[str, Any]) -> Any:
    import transformers

    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise Unsupported(
            f"transformers {transformers.__version__} does not know this type. Upgrade transformers; "
            "packtune runs no code that comes with a model"
        )
    method = (config.get("quantization_config") or {}).get("quant_method", "bitsandbytes")
    is_intx = method == "torchao" and "'IntxWeightOnlyConfig'" in str(config["quantization_config"])
    if config.get("quantization_config") and method not in DECODED and not is_intx:
        raise Unsupported(
            f"its weights are quantized with {method} (quantization_config). Give the unquantized model "
            "instead, and to train in 4 bits run lora_sft with lora.quantize=nf4"
        )
    with tempfile.TemporaryDirectory() as folder:  # so that transformers sees this very config and no code
        plain = {key: config[key] for key in config if key not in ("auto_map", "quantization_config")}
        Path(folder, "config.json").write_text(json.dumps(plain))
        settings = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if settings.is_encoder_decoder or not auto_class(settings):
        raise Unsupported("it is not a causal language model")
    text = settings.get_text_config()
    if unknown := [kind for kind in getattr(text, "layer_types", None) or () if kind not in LAYER_TYPES]:
        raise Unsupported(f"packtune has no packed form of its {unknown[0]} layers")
    for section in (settings, text):
        for key in ("output_router_logits", "output_hidden_states", "output_attentions"):
            if getattr(section, key, False):
                setattr(section, key, False)
    return settings
