"""How a command ends: errors become messages and exit statuses."""

import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from playtune.cli.leftovers import end_children_at_exit, leave_soon
from playtune.errors import BadInput, Interrupted, PlaytuneError
from playtune.runs.exhaustion import explaining
from playtune.runs.terminal import show


def status_of(command: Callable[[], None]) -> int:
    try:
        with explaining():
            command()
    except (PlaytuneError, Interrupted) as error:
        label = "Error" if isinstance(error, BadInput) else "Stopped"
        show("\n".join([f"{label}: {error}", *getattr(error, "__notes__", ())]), sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        show("Interrupted.", sys.stderr)
        return 128 + signal.SIGINT
    return 0


def own_the_process(run: Callable[[], int]) -> NoReturn:
    """Exits with its status, and leaves nothing running."""
    end_children_at_exit()
    status = 1
    try:
        status = run()
    finally:
        leave_soon(status)
    sys.exit(status)
