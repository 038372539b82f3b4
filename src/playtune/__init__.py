"""Fine-tune a language model to play games. The names here are the whole public Python API."""

from playtune.api import RunResult, load_run, train
from playtune.cli.main import main
from playtune.config.recipe import Recipe, load_recipe
from playtune.config.settings import GRPO, SFT, Distill
from playtune.games.dataset import DatasetGame
from playtune.games.mixture import Mixture
from playtune.games.types import (
    Control,
    Dialogue,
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
from playtune.sandbox.functions import SandboxedFunction
from playtune.sandbox.programs import CodeResult, run_code, run_programs
from playtune.utils.errors import ConfigError, TrainingStopped
from playtune.utils.files import read_text

__all__ = [
    "GRPO",
    "SFT",
    "CodeResult",
    "ConfigError",
    "Control",
    "DatasetGame",
    "Dialogue",
    "Distill",
    "Episode",
    "Game",
    "Match",
    "Messages",
    "Mixture",
    "Opponent",
    "Outcome",
    "Picture",
    "Recipe",
    "RunResult",
    "SandboxedFunction",
    "Split",
    "Step",
    "TrainingStopped",
    "Turn",
    "load_recipe",
    "load_run",
    "main",
    "read_text",
    "run_code",
    "run_live",
    "run_programs",
    "show_report",
    "train",
]
