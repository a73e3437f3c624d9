"""Tiny models, a tiny tokenizer and made-up chats, so that tests need no download."""

import json
import random

import numpy as np
from hypothesis import strategies as st

from packtune.data.rows import Location, Row, Sample

VOCABULARY = (
    "the a red blue small large cat dog bird river stone tree sees finds likes near under and one two"
)
WORDS = VOCABULARY.split()
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPE = {
    "vocab_size": 384,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": 2,
}


def sentence(rng, longest=12):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, longest))) + "."


def write_chats(path, n, seed=0):
    """`n` chats of one to three exchanges. Half of them start with the same system prompt."""
    rng = random.Random(seed)
    with path.open("w") as file:
        for _ in range(n):
            messages = [{"role": "system", "content": "one small bird sees the river."}] * rng.randint(0, 1)
            for _ in range(rng.randint(1, 3)):
                messages.append({"role": "user", "content": sentence(rng)})
                messages.append({"role": "assistant", "content": sentence(rng, 20)})
            print(json.dumps({"messages": messages}), file=file)
    return path


def write_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=SHAPE["vocab_size"],
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([VOCABULARY, "system\nuser\nassistant"], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "chat_template": CHATML,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_model(folder, model_type="llama", max_shard_size="1GB", **config):
    """A random checkpoint made by transformers. Norms and biases are random too, so that they matter."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **{**SHAPE, **config}))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def sample(input_ids, trained=None):
    """A sample in which every token but the first is trained, unless `trained` says otherwise."""
    mask = np.array([True] * len(input_ids) if trained is None else trained, dtype=bool)
    mask[0] = False
    return Sample(np.array(input_ids, dtype=np.int32), mask)


def random_samples(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [sample(rng.integers(SHAPE["vocab_size"], size=n), rng.random(n) < 0.6) for n in lengths]


@st.composite
def prefix_trees(draw, most_samples=8, longest_branch=12):
    """Samples that each start with some or all of an earlier one, with any tokens trained."""
    sequences = [[]]
    for _ in range(draw(st.integers(1, most_samples))):
        parent = draw(st.sampled_from(sequences))
        start = parent[: draw(st.integers(0, len(parent)) | st.just(len(parent)))]
        branch = st.lists(st.integers(3, 6), min_size=max(0, 2 - len(start)), max_size=longest_branch)
        sequences.append(start + draw(branch))
    masks = [draw(st.lists(st.booleans(), min_size=len(ids), max_size=len(ids))) for ids in sequences[1:]]
    return [sample(ids, [*mask[:-1], True]) for ids, mask in zip(sequences[1:], masks, strict=True)]


def batch_of(samples):
    """One step's rows, with one sample each."""
    from packtune.packing.steps import Batch

    return Batch(
        [Row(Location("made-up", line), samples=(one,)) for line, one in enumerate(samples, start=1)]
    )


def write_pairs(path, n, seed=0):
    """`n` preference rows of plain strings. Their prompts, and some answers, start alike."""
    rng = random.Random(seed)
    with path.open("w") as file:
        for _ in range(n):
            prompt = "one small bird sees the river. " * rng.randint(0, 1) + sentence(rng)
            start = " the red" * rng.randint(0, 1)
            chosen, rejected = (f"{start} {word} {sentence(rng, 20)}" for word in ("cat", "dog"))
            print(json.dumps({"prompt": prompt, "chosen": chosen, "rejected": rejected}), file=file)
    return path
