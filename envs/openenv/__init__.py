"""An environment on a running OpenEnv server: --set game.url=URL."""

from .game import OpenEnv

__all__ = ["OpenEnv"]
