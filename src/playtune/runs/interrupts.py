"""SIGINT, SIGTERM and SIGHUP end a run at once, except during an update or a save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from playtune.errors import Interrupted


class Interrupts:
    def __init__(self) -> None:
        self.received: Interrupted | None = None
        self._is_held = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        hangup = [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)  # nohup
        numbers = (signal.SIGINT, signal.SIGTERM, *hangup) if is_main else ()
        earlier = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def hold(self) -> None:
        self._is_held = True

    def release(self) -> None:
        """Raises a signal that was held, or that some `except` swallowed."""
        self._is_held = False
        if self.received:
            raise self.received

    def _receive(self, number: int, _: Any) -> None:
        self.received = self.received or Interrupted(signal.Signals(number))
        if not self._is_held:
            raise self.received
