"""Runs checks in a subprocess with a timeout."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

import psutil

from playtune.diagnostics.doctor.results import Check
from playtune.utils.processes import start_logged

OUT_OF_TIME = Check(None, "the time ran out; pass more --minutes, or name it with --only")
_LOG_LINES = 80  # This is enough for a traceback through the trainer, Unsloth and torch.


class Clock:
    """The time limit for several checks. One check may take at most `largest_share` of it."""

    def __init__(self, seconds: float, largest_share: float = 0.5) -> None:
        self.longest, self._end = seconds * largest_share, time.monotonic() + seconds

    @property
    def is_out(self) -> bool:
        return time.monotonic() > self._end


class Process:
    """A subprocess that runs `python -m` with the arguments, and is killed when its block ends.

    Checks run in subprocesses, so that one that crashes or hangs cannot hide the other results.
    """

    def __init__(self, log: Path, clock: Clock, *arguments: object) -> None:
        self._log, self._clock = log, clock
        self._process = start_logged(log, "-m", *arguments, variables={"PYTHONUNBUFFERED": "1"})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process.poll() is None:
            for process in (
                *psutil.Process(self._process.pid).children(recursive=True),
                self._process,
            ):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.wait()

    def wait_for(self, is_done: Callable[[], bool]) -> Check | None:
        """Wait until `is_done` is true. Return None then, or a result that says what went wrong."""
        began = time.monotonic()
        while True:
            # Poll before `is_done`, since the process may finish between the two calls.
            status = self._process.poll()
            if is_done():
                return None
            if status is not None:
                return self._failure(f"its process ended with status {status}")
            if self._clock.is_out:
                return replace(OUT_OF_TIME, log=_end_of(self._lines()))
            if time.monotonic() - began > self._clock.longest:
                return self._failure(f"it had not ended after {self._clock.longest:.0f} s")
            time.sleep(0.02)

    def _failure(self, reason: str) -> Check:
        lines = self._lines()
        starts = [at for at, line in enumerate(lines) if line.startswith(("Error: ", "Stopped: "))]
        if starts:  # Use playtune's own error message as the reason.
            lines, reason = lines[: starts[-1]], "\n".join(lines[starts[-1] :]).partition(": ")[2]
        return Check(False, reason, log=_end_of(lines))

    def _lines(self) -> list[str]:
        return self._log.read_text(errors="replace").strip().splitlines()


def _end_of(lines: list[str]) -> str:
    return "\n".join(f"{line:.300}" for line in lines[-_LOG_LINES:])
