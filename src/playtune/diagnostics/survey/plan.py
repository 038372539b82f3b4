"""Assigns the survey's checks to its calls, and divides each call's time among them."""

from collections.abc import Sequence
from dataclasses import dataclass

from playtune.diagnostics.doctor.runner import FULL, MAIN_JOB, SPEEDS

CALLS = 3
# In half an hour, three calls of this length leave six minutes to start machines and unpack.
MINUTES = 8


@dataclass(frozen=True)
class Part:
    """Checks that share a model or a run, and so must stay in one call."""

    checks: tuple[str, ...]
    call: int
    share: float
    """The share of a call's time that is reserved for this part."""
    largest_share: float = 1.0
    """The share of the part's time that one of its checks may take."""
    shortest_context: int = 0
    """The least context that the part needs. Doctor's default for a tiny model can be too short."""

    @property
    def name(self) -> str:
        return self.checks[0]


_RUN = ("resume", "learning")
_FIRST_SPEED, *_OTHER_SPEEDS = SPEEDS
# The stock trainer changes the model's settings, so each workload loads the model anew.
PARTS = (
    Part(tuple(name for name in FULL if name not in (*_RUN, *SPEEDS)), 1, 0.75, largest_share=0.5),
    Part((_FIRST_SPEED,), 1, 0.25),
    Part((MAIN_JOB,), 2, 0.55),
    Part(_RUN, 2, 0.45),
    *(Part((name,), 3, 1 / len(_OTHER_SPEEDS), shortest_context=1024) for name in _OTHER_SPEEDS),
)
CHECKS = tuple(name for part in PARTS for name in part.checks)


def seconds_for(waiting: Sequence[Part], due: int, left: float, length: float) -> float | None:
    """Return the seconds for the first waiting part, or None if it must wait for the next call.

    The current call must run the parts of call number `due`. It lasts `length` seconds, of which
    `left` remain. A part may use time that earlier parts saved, but never the time that is reserved
    for later parts.
    """
    part, *later = waiting
    if part.call > due:
        return left if left >= part.share * length else None
    reserved = sum(other.share for other in later if other.call == due)
    return max(left - reserved * length, left * part.share / (part.share + reserved))
