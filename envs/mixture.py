"""A weighted mixture of the games in game.games. Each game gets its own verdict."""

from playtune import Mixture

__all__ = ["Mixture"]
