"""An export's README.md: the base model, the data, the settings and the losses. It names no local path."""

import json
import re
from pathlib import Path
from typing import Any

import xxhash

from packtune.atomic import drafting
from packtune.config import DistillConfig, DpoConfig
from packtune.hub import is_hub_id
from packtune.training.reporting.history import METRICS, read_metrics
from packtune.training.reporting.summary import held_out_losses
from packtune.training.run.identity import deciding_settings
from packtune.training.setup import Setup
from packtune.training.state import RunState

# A card is often published, so it leaves out a recipe's own keys, and those that hold paths or free text.
SECTIONS = re.compile(r"(data|batch|optimizer|train|lora|dpo|distill)\.(?!branch_from)")
SHOWN = set(filter(SECTIONS.match, deciding_settings(DpoConfig) | deciding_settings(DistillConfig)))


def origin(setup: Setup) -> dict[str, Any]:
    path = setup.cfg.model.path
    rows = {name: len(source) for name, source in zip(setup.data.names, setup.data.sources, strict=True)}
    return {"base": path if is_hub_id(path) else Path(path).expanduser().resolve().name, "data": rows}


def write_card(folder: Path, state: RunState, run: Path) -> None:
    """A card that someone has written or edited stays. packtune's own end in a hash of their text."""
    file = folder / "README.md"
    if not file.exists() or (old := file.read_bytes()) == _signed(old.rpartition(b"\n<!--")[0]):
        with drafting(file) as draft:
            draft.write_bytes(_signed(_text(state, run).encode(errors="replace")))


def _signed(text: bytes) -> bytes:
    return text + f"\n<!-- packtune {xxhash.xxh3_64_hexdigest(text)} -->\n".encode()


def _text(state: RunState, run: Path) -> str:
    base, identity = str(state.origin.get("base", "")), state.identity
    random = identity.get("model.init") == "random"
    facts = {
        "Base model": "none: it began with random weights" if random else base,
        "Recipe": identity.get("the recipe"),
        "Data": ", ".join(f"{name} ({rows} rows)" for name, rows in state.origin.get("data", {}).items()),
        "Steps": f"{state.step:,}"
        + f", of which {state.first_step:,} in another run" * bool(state.first_step),
        "Tokens": f"{state.total_valid_tokens:,}, of which {state.total_loss_tokens:,} trained",
    }
    if lines := [line for line in read_metrics(run / METRICS) if line["step"] <= state.step]:
        facts[f"Training loss in step {lines[-1]['step']:,}"] = f"{lines[-1]['loss']:.4f}"
        losses = held_out_losses(lines)
        for step in sorted({min(losses, default=0), max(losses, default=0)} & losses.keys()):
            facts[f"Held-out loss after step {step:,}"] = f"{losses[step]:.4f}"
    settings = {key: json.dumps(x) for key, x in identity.items() if key in SHOWN and x not in (None, [])}
    return "\n".join(
        [
            "---",
            *[f"base_model: {base}"] * ("/" in base and not random),
            "pipeline_tag: text-generation\ntags: [packtune]\n---\n\n# Trained with packtune\n",
            *(f"- {name}: {fact}" for name, fact in facts.items() if fact),
            "\n| Setting | Value |\n|---|---|",
            *(f"| `{key}` | `{value}` |" for key, value in settings.items()),
            "",
        ]
    )
