"""Import torchao when it is needed, and without its noise."""

import logging
from importlib import import_module
from typing import Any


def import_torchao() -> Any:
    """As it is imported, torchao logs a warning for each GPU kernel that it cannot load."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        return import_module("torchao")
    finally:
        logging.disable(before)
