"""Fine-tune a language model to play games. The names here are the whole public Python API."""

from playtune.cli.main import main
from playtune.config.recipe import Recipe, load_recipe
from playtune.config.settings import GRPO, SFT
from playtune.games.types import Control, Episode, Game, Match, Messages, Outcome, Split, Step, Turn

__all__ = [
    "GRPO",
    "SFT",
    "Control",
    "Episode",
    "Game",
    "Match",
    "Messages",
    "Outcome",
    "Recipe",
    "Split",
    "Step",
    "Turn",
    "load_recipe",
    "main",
]
