"""What to say about a key that is no setting: our name for another trainer's, or the one spelt most alike."""

import re
from collections.abc import Collection
from difflib import SequenceMatcher

OTHER_NAMES = {
    "learning_rate": "optimizer.lr",
    ".*batch_size|.*accumulation.*": "batch.size",
    "datasets?": "data.train",
    "save_steps": "checkpoint.every",
    "eval_steps": "train.eval_every",
    "bf16|fp16|.*dtype": "train.precision",
}


def advice(key: str, settings: Collection[str]) -> str:
    """A sentence about `key`, which is not among this recipe's `settings`."""

    def likeness(known: str) -> float:
        """The last part counts most, since a key is often put in the wrong section."""
        last_parts = SequenceMatcher(None, name, known.rpartition(".")[2]).ratio()
        return 2 * last_parts**2 + SequenceMatcher(None, key, known).ratio()

    key = key.lower()[:100]  # Comparing long text is slow.
    name = key.rpartition(".")[2]
    meant = [known for other, known in OTHER_NAMES.items() if known in settings and re.fullmatch(other, name)]
    return f"Did you mean {max(meant or settings, key=likeness)}?"
