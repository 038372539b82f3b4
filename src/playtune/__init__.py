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
    Picture,
    Split,
    Step,
    Turn,
)
from playtune.notebook import run_live, show_report
from playtune.text_files import read_text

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
    "Picture",
    "Recipe",
    "Split",
    "Step",
    "Turn",
    "load_recipe",
    "main",
    "read_text",
    "run_live",
    "show_report",
]
