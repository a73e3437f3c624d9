"""A model and a pack in, a summed loss and its metrics out."""

from packtune.objectives.cross_entropy import balanced_cross_entropy, cross_entropy
from packtune.objectives.distillation import distillation
from packtune.objectives.objective import Objective, Stats
from packtune.objectives.preference import preference

__all__ = ["Objective", "Stats", "balanced_cross_entropy", "cross_entropy", "distillation", "preference"]
