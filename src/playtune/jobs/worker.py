"""Carries out one run in a job's process. The run's request is read from a file."""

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
    """Carry out the request in `file`, and return the exit status."""
    # Slurm sends SIGUSR2 shortly before the job's time limit.
    signal.signal(signal.SIGUSR2, lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    return status_of(partial(launch, REQUESTS.validate_json(Path(file).read_bytes())))


def work_on_a_node(file: str) -> int:
    """Carry out the request on a Slurm node, and return the exit status.

    The process must not exit here, because submitit still has to store the result.
    """
    end_children_at_exit()
    leave_soon(status := work(file))
    return status
