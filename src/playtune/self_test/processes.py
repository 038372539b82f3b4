"""Checks run in other processes, so that one that crashes or hangs cannot hide the rest."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from playtune.jobs.local import worker_environment
from playtune.self_test.results import Check

OUT_OF_TIME = Check(None, "the time ran out; pass more --minutes, or name it with --only")
_LOG_LINES = 12


class Clock:
    """No check may take over half of the time."""

    def __init__(self, seconds: float) -> None:
        self.longest, self._end = seconds / 2, time.monotonic() + seconds

    @property
    def is_out(self) -> bool:
        return time.monotonic() > self._end


class Process:
    """`python -m` with these arguments. It is killed at the end of its `with` block."""

    def __init__(self, log: Path, clock: Clock, *arguments: object) -> None:
        self._log, self._clock = log, clock
        with log.open("wb") as file:
            self._process = psutil.Popen(
                [sys.executable, "-P", "-m", *map(str, arguments)],
                env=os.environ | worker_environment() | {"PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process.poll() is None:
            for each in (*self._process.children(recursive=True), self._process):
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            self._process.wait()

    def wait_for(self, is_done: Callable[[], bool]) -> Check | None:
        """Returns why it did not get there, if it did not."""
        began = time.monotonic()
        while True:
            status = self._process.poll()  # first, since it may finish between the two looks
            if is_done():
                return None
            if status is not None:
                return self._failure(f"its process ended with status {status}")
            if self._clock.is_out:
                return OUT_OF_TIME
            if time.monotonic() - began > self._clock.longest:
                return self._failure(f"it had not ended after {self._clock.longest:.0f} s")
            time.sleep(0.02)

    def _failure(self, what: str) -> Check:
        lines = self._log.read_text(errors="replace").strip().splitlines()
        starts = [at for at, line in enumerate(lines) if line.startswith(("Error: ", "Stopped: "))]
        if starts:  # playtune has said why
            return Check(False, "\n".join(lines[starts[-1] :]).partition(": ")[2])
        return Check(False, what, log="\n".join(f"{line:.300}" for line in lines[-_LOG_LINES:]))
