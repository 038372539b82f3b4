"""Options that several commands share."""

import argparse
import os
from pathlib import Path
from typing import Any

from playtune.config.resolve import parse_assignment
from playtune.utils.errors import ConfigError


def user_path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def add_assignments(parser: argparse.ArgumentParser, flag: str, meaning: str) -> None:
    parser.add_argument(flag, action="append", default=[], metavar="KEY=VALUE", help=meaning)


def add_data_and_set(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument("--data", metavar="FILE", help="short for --set game.data=FILE")
    add_assignments(parser, "--set", meaning)


def data_and_set(options: argparse.Namespace) -> list[tuple[str, Any]]:
    data = [] if options.data is None else [("game.data", options.data)]
    return [*data, *map(parse_assignment, options.set)]


def add_trust_code(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trust-code",
        action="store_true",
        help="allow loading a game or reward file that came with the run, which runs its code, "
        "and sending your key to a server that the run names",
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", type=user_path, metavar="FILE", help="also write the results to this file"
    )


def require_writable(path: Path) -> None:
    """Raise ConfigError if `path` cannot be written, before minutes are spent on measuring."""
    has_folder = os.path.isdir(path.parent) and not os.path.isdir(path)
    if not has_folder or not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise ConfigError(f"{path} cannot be written. Give --json a file in a folder that exists.")
