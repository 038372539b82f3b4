"""The `report` command."""

import argparse

from jinja2 import UndefinedError

from playtune.cli.options import user_path
from playtune.errors import BadInput
from playtune.report.page import write_report
from playtune.runs.claims import writable
from playtune.runs.terminal import show


def report(arguments: list[str]) -> None:
    description = "Writes a run's report.html again, also while it is running."
    parser = argparse.ArgumentParser(prog="playtune report", description=description)
    parser.add_argument("run", type=user_path, metavar="RUN", help="the run directory")
    run = parser.parse_args(arguments).run
    try:
        with writable():
            show(f"Wrote {write_report(run)}")
    except (LookupError, TypeError, UndefinedError) as error:
        raise BadInput(f"A file of {run} has been altered ({error!r}). Restore it.") from error
