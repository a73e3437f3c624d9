"""What surrounds the loop: set-up, ranks, the optimizer, the run's folder and reporting."""

from packtune.training.build import build_model, build_teacher
from packtune.training.evaluation import evaluate
from packtune.training.optimizer.new_tokens import boost_new_tokens
from packtune.training.optimizer.update import build_optimizer, clip_gradients, set_learning_rate
from packtune.training.plan.backoff import Backoff
from packtune.training.ranks.gradients import reduce_step, require_finite
from packtune.training.ranks.sharding import microbatches, prefetch
from packtune.training.reference import score_reference
from packtune.training.reporting.meter import Meter
from packtune.training.reporting.metrics import open_log
from packtune.training.run.checkpointer import Checkpointer
from packtune.training.run.folder import Run, open_run

__all__ = [
    "Backoff",
    "Checkpointer",
    "Meter",
    "Run",
    "boost_new_tokens",
    "build_model",
    "build_optimizer",
    "build_teacher",
    "clip_gradients",
    "evaluate",
    "microbatches",
    "open_log",
    "open_run",
    "prefetch",
    "reduce_step",
    "require_finite",
    "score_reference",
    "set_learning_rate",
]
