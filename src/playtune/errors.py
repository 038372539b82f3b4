"""The ways in which a run ends on purpose. None prints a traceback."""

import difflib
import signal
from collections.abc import Iterable

from pydantic import ValidationError


class PlaytuneError(Exception):
    exit_status = 1


class BadInput(PlaytuneError):
    """A setting, file or machine is unusable. The message names the cause and the fix."""

    exit_status = 2


class Stopped(PlaytuneError):
    """Training cannot work. The message says what was seen and what to change."""

    exit_status = 3


class FaultInUserCode(Stopped):
    """A game or a reward failed."""


class Interrupted(KeyboardInterrupt):
    def __init__(self, cause: signal.Signals) -> None:
        super().__init__(f"Interrupted by {cause.name}.")
        self.exit_status = 128 + cause


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def unknown(what: str, name: str, known: Iterable[str]) -> BadInput:
    choices = sorted(set(known))
    near = [choice for choice in choices if choice.endswith(f".{name}")]
    near = near or difflib.get_close_matches(name, choices, n=1)
    listed = ", ".join(choices) or "(there are none)"
    hint = f"Did you mean {' or '.join(near)}?" if near else f"Choose from: {listed}."
    return BadInput(f"Unknown {what} {name!r}. {hint}")


def invalid_value(error: ValidationError, prefix: str = "") -> BadInput:
    first = error.errors()[0]
    key = prefix + ".".join(map(str, first["loc"][: 2 if first["loc"][:1] == ("checks",) else 1]))
    cause = first["msg"].removeprefix("Value error, ")
    if not first["loc"]:  # it is about the options as a whole
        return BadInput(f"{cause}.")
    given = "" if first["type"] == "missing" else f" cannot be {first['input']!r}"
    return BadInput(f"{key}{given}: {cause}.")
