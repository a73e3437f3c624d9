"""Packed forms of the layers that carry a state from token to token. They use transformers' own weights.

Each kind of layer has a module here, whose `MIXERS` lists its families by the name of transformers' class.
"""

import pkgutil
from importlib import import_module
from typing import Any

from packtune.model.mixers.mixer import Mixer

MIXERS: dict[str, Mixer] = {}
for _kind in pkgutil.iter_modules(__path__, f"{__name__}."):
    MIXERS |= getattr(import_module(_kind.name), "MIXERS", {})


def mixer_for(module: Any) -> Mixer | None:
    return MIXERS.get(type(module).__name__)
