"""Interrupts users' code that hangs."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class TimedOut(BaseException):
    """Not an `Exception`, which a retry loop would swallow."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raises in the code itself, so the traceback has its line. 0 is no limit.

    It takes a signal, so it acts only in the main thread, not inside a call to compiled code, and
    not where the code has an alarm handler of its own.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not seconds or not is_main or signal.getsignal(signal.SIGALRM) != signal.SIG_DFL:
        yield
        return
    raised = []

    def interrupt(*_: Any) -> None:
        raised.append(
            TimedOut(f"still running after {seconds:g} s. If it must, raise code_timeout")
        )
        raise raised[-1]

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        if signal.getsignal(signal.SIGALRM) is interrupt:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
    if raised:  # and a bare `except` swallowed it
        raise raised[0]
