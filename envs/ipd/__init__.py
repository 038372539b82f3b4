"""The iterated prisoner's dilemma, for two seats, with neutral labels."""

from .game import Dilemma

__all__ = ["Dilemma"]
