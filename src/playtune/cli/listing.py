"""The `list` command."""

import argparse

from playtune import plugins
from playtune.runs.terminal import show


def list_bundled(arguments: list[str]) -> None:
    description = "Lists the bundled recipes, games and rewards."
    argparse.ArgumentParser(prog="playtune list", description=description).parse_args(arguments)
    kinds: tuple[plugins.Kind, ...] = ("recipe", "game", "reward")
    for kind in kinds:
        show(f"{kind}s:")
        for name in plugins.bundled(kind):
            first_line = (plugins.load(kind, name).__doc__ or "").partition("\n")[0]
            show(f"  {name:20}{first_line}")
