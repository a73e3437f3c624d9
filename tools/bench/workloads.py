"""The benchmarks' random models, and their data. docs/performance.md says where to get the public sets."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

ROWS_PER_STEP = {"short": 32, "chat": 32, "prompted": 32, "long": 4, "documents": 8}
MEAN_LENGTHS = {"long": 2048, "documents": 512}  # of random tokens
EXAMPLES_IN_PROMPT = 4

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Hidden size, KV heads, Mamba's groups and the layers. The first has half of Nemotron-H-8B's pattern.
HYBRIDS = {"hybrid": (576, 3, 2, "M-M-M-M*-M-M-M-M-M*-M-M-M-"), "wide-hybrid": (1024, 4, 8, "M-M*-M-M-")}


def write_hybrid(name: str, folder: Path) -> str:
    """A Nemotron-H with random weights in bf16, and SmolLM2's tokenizer."""
    import torch
    from transformers import AutoTokenizer, NemotronHConfig, NemotronHForCausalLM

    hidden, kv_heads, groups, pattern = HYBRIDS[name]
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    sizes: dict[str, Any] = {
        "vocab_size": len(tokenizer),
        "hidden_size": hidden,
        "intermediate_size": 4 * hidden,
        "hybrid_override_pattern": pattern,
        "mamba_num_heads": hidden // 32,
        "n_groups": groups,
        "num_attention_heads": hidden // 64,
        "num_key_value_heads": kv_heads,
        "head_dim": 64,
        "max_position_embeddings": 8192,
    }
    torch.manual_seed(0)
    NemotronHForCausalLM(NemotronHConfig(**sizes)).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def write_workload(name: str, data: Path, folder: Path, vocab_size: int) -> Path:
    """A JSONL file of workload `name`. Any other name is taken for a data file, and used as it is."""
    if name not in ROWS_PER_STEP:
        return Path(name)
    if name == "chat":
        return data / "oasst_chats.jsonl"
    if name in MEAN_LENGTHS:
        rows = _random_documents(vocab_size, MEAN_LENGTHS[name])
    else:
        rows = _math_problems(data, prompted=name == "prompted")
    file = folder / f"{name}.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def _math_problems(data: Path, prompted: bool) -> Iterator[dict[str, Any]]:
    problems = [json.loads(line) for line in (data / "gsm8k_train.jsonl").read_bytes().splitlines()]
    system = []
    if prompted:
        solved = [f"{problem['question']}\n{problem['answer']}" for problem in problems[:EXAMPLES_IN_PROMPT]]
        system, problems = [{"role": "system", "content": "\n\n".join(solved)}], problems[EXAMPLES_IN_PROMPT:]
    for problem in problems:
        yield {
            "prompt": [*system, {"role": "user", "content": problem["question"]}],
            "completion": [{"role": "assistant", "content": problem["answer"]}],
        }


def _random_documents(vocab_size: int, mean: float, sigma: float = 1.1) -> Iterator[dict[str, Any]]:
    random = np.random.default_rng(0)
    for length in random.lognormal(np.log(mean) - sigma**2 / 2, sigma, size=1000).clip(64, 8192):
        yield {"input_ids": random.integers(vocab_size, size=int(length)).tolist()}
