"""Chooses the command, and turns errors into messages and exit statuses."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from playtune import plugins
from playtune.cli.bench import bench
from playtune.cli.doctor import doctor
from playtune.cli.listing import list_bundled
from playtune.cli.train import train
from playtune.config.recipe import Recipe, load_recipe
from playtune.errors import BadInput, PlaytuneError, Stopped, unknown
from playtune.runs.terminal import show

_INTERRUPTED = 130


def main(recipe: Recipe | None = None, arguments: Sequence[str] | None = None) -> NoReturn:
    """The command line. Given a recipe, it takes that recipe's options alone."""
    given = list(sys.argv[1:] if arguments is None else arguments)
    try:
        if recipe is None:
            _dispatch(given)
        else:
            train(recipe, Path(sys.argv[0]).stem, given)
    except PlaytuneError as error:
        show(f"{'Stopped' if isinstance(error, Stopped) else 'Error'}: {error}", sys.stderr)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        show("Interrupted.", sys.stderr)
        sys.exit(_INTERRUPTED)
    sys.exit(0)


def _dispatch(arguments: list[str]) -> None:
    commands: dict[str, Callable[[list[str]], None]] = {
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
