"""Calls into a game or a reward, so that a fault names its file, its line and the answer."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from playtune.errors import FaultInUserCode
from playtune.plugins import describe_failure
from playtune.time_limit import time_limit

LARGEST_NUMBER = 1e30  # its square and its sums are still finite
_SHOWN_CHARACTERS = 2000


@dataclass(frozen=True)
class UserCode:
    name: str
    """Such as `reward regret`."""
    path: Path
    timeout: float = 0

    @contextmanager
    def running(self, answer: str | None = None) -> Iterator[None]:
        try:
            with time_limit(self.timeout):
                yield
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            raise self._stop(describe_failure(error, self.path), answer) from error

    def number(self, value: Any, what: str, answer: str | None = None) -> float:
        """From a float, an int, a bool, or one of NumPy's or torch's."""
        with suppress(Exception):
            number = value.item() if hasattr(value, "item") else value
            if not isinstance(number, str | bytes) and abs(float(number)) <= LARGEST_NUMBER:
                return float(number)
        raise self.fault(f"{what} {value!r:.200}, not a finite number within 1e30", answer)

    def fault(self, what: str, answer: str | None = None) -> FaultInUserCode:
        return self._stop(f"{self.path} {what}", answer)

    def _stop(self, cause: str, answer: str | None) -> FaultInUserCode:
        shown = "" if answer is None else f"\nThe answer was: {answer!r:.{_SHOWN_CHARACTERS}}"
        return FaultInUserCode(f"The {self.name} failed: {cause}{shown}")
