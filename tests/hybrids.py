"""A tiny Nemotron-H."""

from tiny import SHAPE, write_model

HYBRID = {
    **SHAPE,
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M*-M-",
    "num_hidden_layers": 5,
    "head_dim": 8,
    "mamba_num_heads": 4,
    "mamba_head_dim": 12,
    "ssm_state_size": 8,
    "n_groups": 2,
    "chunk_size": 16,
}


def write_hybrid(folder, **config):
    """A random checkpoint made by transformers, with convolutions strong enough for the state to matter."""
    import torch
    from transformers import AutoModelForCausalLM

    shards = config.pop("max_shard_size", "1GB")
    model = AutoModelForCausalLM.from_pretrained(write_model(folder / "plain", **{**HYBRID, **config}))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("conv1d.weight"):
                weight.uniform_(-1, 1)
    model.save_pretrained(folder, max_shard_size=shards)
    return folder
