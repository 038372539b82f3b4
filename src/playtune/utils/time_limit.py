"""Interrupts users' code that hangs."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_AT_ONCE = 1e-3


class TimedOut(BaseException):
    """A time limit has expired. This is not an `Exception`, which a retry loop would swallow."""


class _Alarm:
    def __init__(self, seconds: float) -> None:
        self.error = TimedOut(
            f"still running after {seconds:g} s. If it needs longer, raise code_timeout"
        )
        self.has_rung = False

    def __call__(self, *_: Any) -> None:
        self.has_rung = True
        raise self.error


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raise `TimedOut` if the block runs for longer than `seconds`. 0 means no limit.

    The error is raised inside the running code, so the traceback shows the line that hung.

    The limit uses SIGALRM. So it works only in the main thread, cannot interrupt a call to compiled
    code, and is off if the code has its own alarm handler. An outer limit cannot expire until an
    inner one has ended.
    """
    is_main = threading.current_thread() is threading.main_thread()
    outer = signal.getsignal(signal.SIGALRM)
    if not seconds or not is_main or not (outer == signal.SIG_DFL or isinstance(outer, _Alarm)):
        yield
        return
    alarm, began = _Alarm(seconds), time.monotonic()
    signal.signal(signal.SIGALRM, alarm)
    outer_left, outer_period = signal.setitimer(signal.ITIMER_REAL, seconds, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        if signal.getsignal(signal.SIGALRM) is alarm:
            signal.signal(signal.SIGALRM, outer)
            if outer_left:
                left = max(outer_left - (time.monotonic() - began), _AT_ONCE)
                signal.setitimer(signal.ITIMER_REAL, left, outer_period)
    if alarm.has_rung:  # A bare `except` in the block swallowed the error.
        raise alarm.error


def restart_time_limit() -> None:
    """Reset the innermost time limit to its full length."""
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and isinstance(signal.getsignal(signal.SIGALRM), _Alarm):
        seconds = signal.getitimer(signal.ITIMER_REAL)[1]
        signal.setitimer(signal.ITIMER_REAL, seconds, seconds)
