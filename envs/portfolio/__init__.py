"""Read a headline, then hold one portfolio through what follows."""

from .game import Portfolio

__all__ = ["Portfolio"]
