"""How a command ends: signals, exit statuses, a missing extra, and nothing left running."""

import atexit
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from playtune.utils.errors import ConfigError, Interrupted, PlaytuneError, explaining
from playtune.utils.terminal import show

_PACKAGES = {
    "axelrod": "axelrod",
    "gymnasium": "gymnasium",
    "open_spiel": "open-spiel",
    "pyspiel": "open-spiel",
    "reasoning_gym": "reasoning-gym",
    "sentencepiece": "sentencepiece",
    "submitit": "submitit",
    "textarena": "textarena",
}


def status_of(command: Callable[[], object], is_whole_process: bool = False) -> int:
    try:
        with explaining():
            command()
    except (PlaytuneError, Interrupted) as error:
        if is_whole_process and isinstance(error, ConfigError):
            start_again_with_extra(error)
        label = "Error" if isinstance(error, ConfigError) else "Stopped"
        show("\n".join([f"{label}: {error}", *getattr(error, "__notes__", ())]), sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        show("Interrupted.", sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        if not (is_whole_process and _has_no_reader()):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return 128 + signal.SIGPIPE
    return 0


def _has_no_reader() -> bool:
    """Tell whether the output went to a program that has ended, such as `head`."""
    (poll := select.poll()).register(sys.stdout, select.POLLERR)
    return bool(poll.poll(0))


def own_the_process(run: Callable[[], int]) -> NoReturn:
    """Exits with its status, and leaves nothing running."""
    end_children_at_exit()
    status = 1
    try:
        status = run()
    finally:
        leave_soon(status)
    sys.exit(status)


_PATIENCE = 10
_GRACE = 2


def end_children_at_exit() -> None:
    """Call it first, so that it comes after each library's own, gentler shutdown."""
    atexit.register(_end_children)


def leave_soon(status: int) -> None:
    """Python would wait for good on a thread or a worker process that never ends."""

    def leave() -> None:
        threading.main_thread().join()  # a caller that catches SystemExit may go on
        time.sleep(_PATIENCE)
        _end_children()
        sys.stdout.flush()
        os._exit(status)

    threading.Thread(target=leave, daemon=True).start()


def _end_children() -> None:
    import psutil

    children = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            # multiprocessing's own helper ends with its parent, and has files to remove first.
            if "resource_tracker" not in " ".join(child.cmdline()):
                child.terminate()
                children.append(child)
    for child in psutil.wait_procs(children, timeout=_GRACE)[1]:
        with suppress(psutil.Error):
            child.kill()


class Interrupts:
    """SIGINT, SIGTERM and SIGHUP end a run at once, except during an update or a save."""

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


def start_again_with_extra(error: BaseException | None) -> None:
    """Under run.sh, an optional package is installed when a command turns out to need it.

    Returns only if no missing extra is behind the error, or it cannot be had.
    """
    while error and not (isinstance(error, ModuleNotFoundError) and error.name in _PACKAGES):
        error = error.__context__
    if isinstance(error, ModuleNotFoundError) and (script := os.environ.get("PLAYTUNE_RUN_SH")):
        package = _PACKAGES[str(error.name)]
        if not subprocess.run(["bash", script, "install-extra", package], check=False).returncode:
            sys.stdout.flush()
            os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
