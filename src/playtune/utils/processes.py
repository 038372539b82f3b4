"""Starts Python subprocesses that can import playtune."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def import_variables() -> dict[str, str]:
    """Return the environment variables that let a subprocess import playtune from a checkout."""
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]
    is_installed = Path(paths[0]).name.endswith("-packages")
    return {} if is_installed else {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def start_python(
    *arguments: object, variables: Mapping[str, str] | None = None, **options: Any
) -> "subprocess.Popen[Any]":
    """Start the current interpreter in a subprocess, passing `options` to Popen.

    The subprocess imports nothing from the working directory.
    """
    command = [sys.executable, "-P", *map(str, arguments)]
    environment = os.environ | import_variables() | dict(variables or {})
    options.setdefault("stdin", subprocess.DEVNULL)
    return subprocess.Popen(command, env=environment, **options)


def start_logged(
    log: Path, *arguments: object, variables: Mapping[str, str] | None = None
) -> "subprocess.Popen[Any]":
    """Start the current interpreter in a subprocess, and write all of its output to `log`."""
    with log.open("wb") as file:
        return start_python(*arguments, variables=variables, stdout=file, stderr=subprocess.STDOUT)
