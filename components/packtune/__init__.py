"""Fine-tune language models on packed, padding-free batches."""

from packtune.api import Result, run
from packtune.errors import UserError

__all__ = ["Result", "UserError", "run"]
