"""The entry point of the command line, which dispatches to a command."""

import argparse
import sys
import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

from playtune.cli.ablate import ablate
from playtune.cli.bench import bench
from playtune.cli.doctor import doctor
from playtune.cli.evaluate import ask, compare, evaluate, report
from playtune.cli.export import export_run
from playtune.cli.play import play_game
from playtune.cli.survey import survey
from playtune.cli.traces import write_traces
from playtune.cli.train import check_recipe, train, write_gold
from playtune.config.recipe import Recipe, load_recipe
from playtune.games import plugins
from playtune.utils.errors import ConfigError, unknown
from playtune.utils.exits import own_the_process, status_of
from playtune.utils.terminal import show


def main(recipe: Recipe | None = None, arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command line. If `recipe` is given, train it and accept only a recipe's options."""
    command = _dispatch if recipe is None else partial(train, recipe, Path(sys.argv[0]).stem)
    if arguments is not None:
        sys.exit(status_of(partial(command, list(arguments))))
    own_the_process(lambda: status_of(partial(command, sys.argv[1:]), is_whole_process=True))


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
        "traces": write_traces,
        "play": play_game,
        "list": list_bundled,
        "doctor": doctor,
        "bench": bench,
        "survey": survey,
    }
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        # The text is in a file, so that run.sh can show it before anything is installed.
        show(Path(__file__).with_name("usage.txt").read_text(encoding="utf-8").rstrip())
        return
    name, *options = arguments
    trainable = plugins.bundled("recipe") | plugins.bundled("game")
    if name in commands:
        commands[name](options)
    elif name == "test":
        raise ConfigError("The tests are not installed. In a checkout, run: bash run.sh test")
    elif name.startswith("-"):
        raise ConfigError(
            f"Name a recipe first, as in: playtune v2_phase_all {' '.join(arguments)}"
        )
    elif name in trainable or name.endswith(".py") or "/" in name:
        train(load_recipe(name), Path(name).stem, options)
    else:
        raise unknown("recipe or command", name, [*trainable, *commands, "test"])


def list_bundled(arguments: list[str]) -> None:
    description = "Lists the bundled recipes, games and rewards."
    argparse.ArgumentParser(prog="playtune list", description=description).parse_args(arguments)
    kinds: tuple[plugins.Kind, ...] = ("recipe", "game", "reward")
    for kind in kinds:
        show(f"{kind}s:")
        for name in plugins.bundled(kind):
            module = plugins.load(kind, name)
            first_line = (module.__doc__ or "").partition("\n")[0]
            show(f"  {name:20}{first_line}")
            choices = ", ".join(getattr(module, "CHOICES", ()))
            for line in textwrap.wrap(choices, 76, break_on_hyphens=False):
                show(f"{'':24}{line}")
