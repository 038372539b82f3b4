"""A reasoning-gym task, selected with game.task."""

from .game import ReasoningGym
from .working import CHOICES

__all__ = ["CHOICES", "ReasoningGym"]
