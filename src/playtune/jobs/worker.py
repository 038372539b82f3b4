"""The process of one run. Its order comes in a file."""

import os
import signal
import sys
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter

from playtune.cli.exits import own_the_process, status_of
from playtune.cli.leftovers import end_children_at_exit, leave_soon
from playtune.runs.launch import launch
from playtune.runs.order import Order

ORDERS = TypeAdapter(Order)


def work(file: str) -> int:
    """Returns the exit status."""
    # Slurm's notice of the time limit.
    signal.signal(signal.SIGUSR2, lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    return status_of(partial(launch, ORDERS.validate_json(Path(file).read_bytes())))


def work_on_a_node(file: str) -> int:
    """submitit has yet to store the result, so the process cannot exit here."""
    end_children_at_exit()
    leave_soon(status := work(file))
    return status


if __name__ == "__main__":
    own_the_process(partial(work, sys.argv[1]))
