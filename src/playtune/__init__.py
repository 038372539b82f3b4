"""Fine-tune a language model to play games. The names here are the whole public Python API."""

from playtune.cli.main import main
from playtune.config.recipe import Recipe, load_recipe
from playtune.config.settings import GRPO, SFT, Distill
from playtune.games.dialogue import Dialogue
from playtune.games.types import (
    Control,
    Episode,
    Game,
    Match,
    Messages,
    Opponent,
    Outcome,
    Split,
    Step,
    Turn,
)

__all__ = [
    "GRPO",
    "SFT",
    "Control",
    "Dialogue",
    "Distill",
    "Episode",
    "Game",
    "Match",
    "Messages",
    "Opponent",
    "Outcome",
    "Recipe",
    "Split",
    "Step",
    "Turn",
    "load_recipe",
    "main",
]
