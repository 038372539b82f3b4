"""The iterated prisoner's dilemma for two players, with neutral names for the moves."""

from .game import Dilemma

__all__ = ["Dilemma"]
