"""The benchmarks' training data, made from public data sets. docs/performance.md says where to get them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

ROWS_PER_STEP = {"short": 32, "chat": 32, "prompted": 32, "long": 4}
EXAMPLES_IN_PROMPT = 4


def write_workload(name: str, data: Path, folder: Path, vocab_size: int) -> Path:
    """A JSONL file of workload `name`. Any other name is taken for a data file, and used as it is."""
    if name not in ROWS_PER_STEP:
        return Path(name)
    if name == "chat":
        return data / "oasst_chats.jsonl"
    rows = (
        _long_documents(vocab_size) if name == "long" else _math_problems(data, prompted=name == "prompted")
    )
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


def _long_documents(vocab_size: int, mean: float = 2048, sigma: float = 1.1) -> Iterator[dict[str, Any]]:
    random = np.random.default_rng(0)
    for length in random.lognormal(np.log(mean) - sigma**2 / 2, sigma, size=1000).clip(64, 8192):
        yield {"input_ids": random.integers(vocab_size, size=int(length)).tolist()}
