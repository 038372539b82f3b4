"""OpenSpiel's two-player games: tic-tac-toe, Kuhn poker, Nim and others."""

from .game import OpenSpiel

VERSION = 2

__all__ = ["OpenSpiel"]
