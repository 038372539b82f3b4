"""Interrupts users' code that hangs."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_AT_ONCE = 1e-3


class TimedOut(BaseException):
    """Not an `Exception`, which a retry loop would swallow."""


class _Alarm:
    def __init__(self, seconds: float) -> None:
        self.error = TimedOut(f"still running after {seconds:g} s. If it must, raise code_timeout")
        self.has_rung = False

    def __call__(self, *_: Any) -> None:
        self.has_rung = True
        raise self.error


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raises in the code itself, so the traceback has its line. 0 is no limit.

    It takes a signal, so it acts only in the main thread, not inside a call to compiled code, and
    not where the code has an alarm handler of its own. An outer limit waits for an inner one.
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
    if alarm.has_rung:  # and a bare `except` swallowed it
        raise alarm.error


def restart_time_limit() -> None:
    """Gives the innermost limit its whole time again."""
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and isinstance(signal.getsignal(signal.SIGALRM), _Alarm):
        seconds = signal.getitimer(signal.ITIMER_REAL)[1]
        signal.setitimer(signal.ITIMER_REAL, seconds, seconds)
