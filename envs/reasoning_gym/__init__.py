"""A reasoning-gym task, by game.task."""

from .game import ReasoningGym
from .working import CHOICES

__all__ = ["CHOICES", "ReasoningGym"]
