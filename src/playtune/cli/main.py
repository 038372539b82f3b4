"""Chooses the command."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

from playtune import plugins
from playtune.cli.ablate import ablate
from playtune.cli.ask import ask
from playtune.cli.bench import bench
from playtune.cli.doctor import doctor
from playtune.cli.evaluate import compare, evaluate
from playtune.cli.exits import own_the_process, status_of
from playtune.cli.export import export_run
from playtune.cli.gold import write_gold
from playtune.cli.listing import list_bundled
from playtune.cli.play import play_game
from playtune.cli.report import report
from playtune.cli.train import check_recipe, train
from playtune.config.recipe import Recipe, load_recipe
from playtune.errors import BadInput, unknown
from playtune.runs.terminal import show


def main(recipe: Recipe | None = None, arguments: Sequence[str] | None = None) -> NoReturn:
    """The command line. Given a recipe, it takes that recipe's options alone."""
    command = _dispatch if recipe is None else partial(train, recipe, Path(sys.argv[0]).stem)
    if arguments is not None:
        sys.exit(status_of(partial(command, list(arguments))))
    own_the_process(lambda: status_of(partial(command, sys.argv[1:])))


def _dispatch(arguments: list[str]) -> None:
    commands: dict[str, Callable[[list[str]], None]] = {
        "check": check_recipe,
        "ablate": ablate,
        "eval": evaluate,
        "compare": compare,
        "ask": ask,
        "report": report,
        "export": export_run,
        "gold": write_gold,
        "play": play_game,
        "list": list_bundled,
        "doctor": doctor,
        "bench": bench,
    }
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        # A file, so that run.sh can show it before anything is installed.
        show(Path(__file__).with_name("usage.txt").read_text(encoding="utf-8").rstrip())
        return
    name, *options = arguments
    if name in commands:
        commands[name](options)
    elif name == "test":
        raise BadInput("The tests are not installed. In a checkout, run: bash run.sh test")
    elif name.startswith("-"):
        raise BadInput(f"Name a recipe first, as in: playtune v2_phase_all {' '.join(arguments)}")
    elif name in plugins.bundled("recipe") or name.endswith(".py") or "/" in name:
        train(load_recipe(name), Path(name).stem, options)
    else:
        raise unknown("recipe or command", name, [*plugins.bundled("recipe"), *commands, "test"])
