"""A hybrid's weights have three names: the decoder's, that in transformers' model, and that in its files."""

import re


def transformers_name(name: str) -> str:
    name = name.replace("embed_tokens", "embeddings").replace("model.norm.", "model.norm_f.")
    return name.replace(".dynamics.", ".")


def file_name(name: str) -> str:
    return re.sub(r"^model\.", "backbone.", transformers_name(name))


def decoder_name(name: str) -> str:
    """From either of the others. The names of other families are the decoder's already."""
    name = re.sub(r"^backbone\.", "model.", name).replace("model.norm_f.", "model.norm.")
    name = name.replace("model.embeddings.", "model.embed_tokens.")
    return re.sub(r"mixer\.(A_log|dt_bias|D)$", r"mixer.dynamics.\1", name)
