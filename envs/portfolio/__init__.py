"""Read a headline, then hold one portfolio through what follows; or decide every quarter."""

from .game import Portfolio

__all__ = ["Portfolio"]
