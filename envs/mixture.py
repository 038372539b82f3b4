"""Several games with weights, from game.games, with a verdict for each."""

from playtune import Mixture

__all__ = ["Mixture"]
