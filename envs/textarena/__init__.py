"""A TextArena game, selected with game.id."""

from .game import TextArena
from .working import CHOICES

__all__ = ["CHOICES", "TextArena"]
