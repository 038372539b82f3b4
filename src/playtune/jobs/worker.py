"""The process of one run. Its request comes in a file."""

import os
import signal
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter

from playtune.pipeline.launch import launch
from playtune.pipeline.request import RunRequest
from playtune.utils.exits import end_children_at_exit, leave_soon, status_of

REQUESTS = TypeAdapter(RunRequest)


def work(file: str) -> int:
    """Returns the exit status."""
    # Slurm's notice of the time limit.
    signal.signal(signal.SIGUSR2, lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    return status_of(partial(launch, REQUESTS.validate_json(Path(file).read_bytes())))


def work_on_a_node(file: str) -> int:
    """submitit has yet to store the result, so the process cannot exit here."""
    end_children_at_exit()
    leave_soon(status := work(file))
    return status
