"""Errors that end a run with a message and no traceback, such as a full disk or a bad setting."""

import difflib
import errno
import re
import signal
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import ClassVar

from pydantic import ValidationError

from playtune.utils.secrets import without_secrets


class PlaytuneError(Exception):
    exit_status = 1

    def __init__(self, message: str) -> None:
        """Hide secrets in the message, which may quote a user's exception and is stored."""
        super().__init__(without_secrets(message))


class ConfigError(PlaytuneError):
    """A setting, file or machine is unusable. The message names the cause and the fix."""

    exit_status = 2


class UnusableCheckpoint(ConfigError):
    """A checkpoint cannot be used, so resuming again would give the same error."""


class TrainingStopped(PlaytuneError):
    """Training cannot work. The message says what was seen and what to change."""

    exit_status = 3


class FaultInUserCode(TrainingStopped):
    """A game or a reward failed."""


class Outage(TrainingStopped):
    """The sandbox or a server has failed. It is no fault of the answer, which gets no score."""

    latest: ClassVar["Outage | None"] = None

    def __init__(self, message: str) -> None:
        super().__init__(message)
        Outage.latest = self


@contextmanager
def raising_outages() -> Iterator[None]:
    """Raise any outage that occurs in the block, even if the block catches it.

    Many rewards and tools catch every exception, and would score an outage as a wrong answer.
    """
    before = Outage.latest
    try:
        yield
    except Exception:
        if Outage.latest is before:
            raise
    if Outage.latest and Outage.latest is not before:
        raise Outage.latest


class Interrupted(KeyboardInterrupt):
    def __init__(self, cause: signal.Signals) -> None:
        super().__init__(f"Interrupted by {cause.name}.")
        self.exit_status = 128 + cause


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def unknown(what: str, name: str, known: Iterable[str]) -> ConfigError:
    choices = sorted(set(known))
    near = [choice for choice in choices if choice.endswith(f".{name}")]
    near = near or difflib.get_close_matches(name, choices, n=1)
    listed = ", ".join(choices) or "(there are none)"
    hint = f"Did you mean {' or '.join(near)}?" if near else f"Choose from: {listed}."
    return ConfigError(f"Unknown {what} {name!r}. {hint}")


def invalid_value(error: ValidationError, prefix: str = "") -> ConfigError:
    first = error.errors()[0]
    key = prefix + ".".join(map(str, first["loc"][: 2 if first["loc"][:1] == ("checks",) else 1]))
    cause = first["msg"].removeprefix("Value error, ")
    if not first["loc"]:  # The error is about the options as a whole.
        return ConfigError(f"{cause}.")
    rejected = "" if first["type"] == "missing" else f" cannot be {first['input']!r}"
    return ConfigError(f"{key}{rejected}: {cause}.")


MEMORY_ADVICE = (
    "Lower token_budget, which does not change the gradient. If that is not enough, start a run "
    "with a lower max_answer_tokens, a smaller model or, on a GPU, load_in_4bit."
)
_NO_MEMORY = re.compile("out of memory|(can't|cannot) allocate memory|bad_alloc|ALLOC_FAILED", re.I)
_NO_DISK = re.compile(
    "no (disk )?space left|of free disk|quota exceeded|file too large|StreamWriter failed", re.I
)
_NO_DISK_NUMBERS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_out_of_memory(error: BaseException) -> bool:
    return any(
        isinstance(cause, MemoryError) or _NO_MEMORY.search(str(cause)) for cause in _causes(error)
    )


def is_out_of_disk(error: BaseException) -> bool:
    return any(
        getattr(cause, "errno", None) in _NO_DISK_NUMBERS or _NO_DISK.search(str(cause))
        for cause in _causes(error)
    )


def explained(error: BaseException) -> BaseException:
    """Return a `TrainingStopped` with advice if disk or memory ran out, or else the same error."""
    if is_out_of_disk(error):
        return TrainingStopped(
            "The disk is full. Free some space, or move the run directory to another disk."
        )
    if is_out_of_memory(error):
        return TrainingStopped(f"The run is out of memory. {MEMORY_ADVICE}")
    return error


@contextmanager
def explaining() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (stop := explained(error)) is error:
            raise
        raise stop from error


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error and its chain of causes, stopping before any `PlaytuneError`.

    A `PlaytuneError` has already explained its cause, and its message may quote a model's answer.
    """
    while isinstance(error, Exception) and not isinstance(error, PlaytuneError):
        yield error
        error = error.__cause__ or error.__context__


def listed(names: Iterable[object]) -> str:
    """Join names for a message, without duplicates."""
    return textwrap.shorten(", ".join(dict.fromkeys(f"{name!s:.40}" for name in names)), 300)
