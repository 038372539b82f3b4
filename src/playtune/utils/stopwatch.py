"""Measures the time that each part of a step takes."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Stopwatch:
    """A timer for nested parts. Time counts only for the innermost part, so the parts add up."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._running = ["other"]
        self._seconds: dict[str, float] = defaultdict(float)
        self._since = clock()

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        self._settle()
        self._running.append(name)
        try:
            yield
        finally:
            self._settle()
            self._running.pop()

    def lap(self) -> dict[str, float]:
        """Return each part's seconds since the last lap. Time in no part is under `other`."""
        self._settle()
        seconds, self._seconds = self._seconds, defaultdict(float)
        return seconds

    def _settle(self) -> None:
        now = self._clock()
        self._seconds[self._running[-1]] += now - self._since
        self._since = now
