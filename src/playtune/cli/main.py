"""Chooses the command, and turns errors into messages and exit statuses."""

import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from playtune import plugins
from playtune.cli.bench import bench
from playtune.cli.doctor import doctor
from playtune.cli.export import export_run
from playtune.cli.gold import write_gold
from playtune.cli.leftovers import end_children_at_exit, leave_soon
from playtune.cli.listing import list_bundled
from playtune.cli.play import play_game
from playtune.cli.train import check_recipe, train
from playtune.config.recipe import Recipe, load_recipe
from playtune.errors import BadInput, Interrupted, PlaytuneError, unknown
from playtune.runs.exhaustion import explaining
from playtune.runs.terminal import show


def main(recipe: Recipe | None = None, arguments: Sequence[str] | None = None) -> NoReturn:
    """The command line. Given a recipe, it takes that recipe's options alone."""
    if arguments is not None:
        sys.exit(_run(recipe, list(arguments)))
    end_children_at_exit()  # without `arguments`, the process is ours
    status = 1
    try:
        status = _run(recipe, sys.argv[1:])
    finally:
        leave_soon(status)
    sys.exit(status)


def _run(recipe: Recipe | None, arguments: list[str]) -> int:
    try:
        with explaining():
            if recipe is None:
                _dispatch(arguments)
            else:
                train(recipe, Path(sys.argv[0]).stem, arguments)
    except (PlaytuneError, Interrupted) as error:
        label = "Error" if isinstance(error, BadInput) else "Stopped"
        show("\n".join([f"{label}: {error}", *getattr(error, "__notes__", ())]), sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        show("Interrupted.", sys.stderr)
        return 128 + signal.SIGINT
    return 0


def _dispatch(arguments: list[str]) -> None:
    commands: dict[str, Callable[[list[str]], None]] = {
        "check": check_recipe,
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
