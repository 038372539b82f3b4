"""The model reads a headline and chooses a portfolio, either once or in every quarter."""

from .game import Portfolio

__all__ = ["Portfolio"]
