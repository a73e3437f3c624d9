"""What transformers makes of a file of tiny chats, with masks that owe nothing to packtune."""

import json
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


class Score(NamedTuple):
    loss: float
    accuracy: float
    tokens: int
    by_row: list[float]


@torch.no_grad()
def score_in_transformers(folder, file, model=None):
    model, tokenizer = (
        model or AutoModelForCausalLM.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
    )
    losses, hits = [], []
    for line in Path(file).read_text().splitlines():
        ids, trained = [], []
        for message in json.loads(line)["messages"]:
            parts = f"<|im_start|>{message['role']}\n", f"{message['content']}<|im_end|>", "\n"
            for number, part in enumerate(map(tokenizer.encode, parts)):
                ids += part
                trained += [number == 1 and message["role"] == "assistant"] * len(part)
        logits = model(input_ids=torch.tensor([ids])).logits[0, :-1][trained[1:]].float()
        targets = torch.tensor(ids)[trained]
        losses.append(torch.nn.functional.cross_entropy(logits, targets, reduction="none"))
        hits += (logits.argmax(-1) == targets).tolist()
    return Score(
        torch.cat(losses).mean().item(), sum(hits) / len(hits), len(hits), [x.mean().item() for x in losses]
    )
