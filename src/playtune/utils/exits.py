"""Handles the end of a command: signals, exit statuses, missing extras and child processes."""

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
    "websockets": "websockets",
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
        # Python flushes standard output at exit, which would fail again on the broken pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0


def _has_no_reader() -> bool:
    """Return whether standard output is piped to a program that has ended, such as `head`."""
    (poll := select.poll()).register(sys.stdout, select.POLLERR)
    return bool(poll.poll(0))


def own_the_process(run: Callable[[], int]) -> NoReturn:
    """Call `run`, exit with the status that it returns, and leave no child process running."""
    end_children_at_exit()
    status = 1
    try:
        status = run()
    finally:
        leave_soon(status)
    sys.exit(status)


_EXIT_TIMEOUT_SECONDS = 10
_GRACE_SECONDS = 2


def end_children_at_exit() -> None:
    """Register a handler that terminates all child processes at exit.

    Call this first. Exit handlers run in reverse order, so each library's own, gentler shutdown
    then runs before this one.
    """
    atexit.register(_end_children)


def leave_soon(status: int) -> None:
    """Force an exit shortly after the main thread ends.

    Otherwise Python would wait forever for a thread or a worker process that never ends.
    """

    def leave() -> None:
        threading.main_thread().join()  # A caller that catches SystemExit may keep running.
        time.sleep(_EXIT_TIMEOUT_SECONDS)
        _end_children()
        sys.stdout.flush()
        os._exit(status)

    threading.Thread(target=leave, daemon=True).start()


def _end_children() -> None:
    import psutil

    children = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            # multiprocessing's resource tracker ends with its parent, and must remove files first.
            if "resource_tracker" not in " ".join(child.cmdline()):
                child.terminate()
                children.append(child)
    for child in psutil.wait_procs(children, timeout=_GRACE_SECONDS)[1]:
        with suppress(psutil.Error):
            child.kill()


class Interrupts:
    """Makes SIGINT, SIGTERM and SIGHUP end a run at once, except during an update or a save."""

    def __init__(self) -> None:
        self.received: Interrupted | None = None
        self._is_held = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        # Under nohup SIGHUP is ignored, and it must stay ignored.
        hangup = [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)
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
        """Stop deferring signals, and raise any that was deferred or swallowed by an `except`."""
        self._is_held = False
        if self.received:
            raise self.received

    def _receive(self, number: int, _: Any) -> None:
        self.received = self.received or Interrupted(signal.Signals(number))
        if not self._is_held:
            raise self.received


def start_again_with_extra(error: BaseException | None) -> None:
    """Under run.sh, install the optional package that caused `error`, and restart the command.

    This function returns only if no missing extra caused the error, or the extra cannot be
    installed.
    """
    while error and not (isinstance(error, ModuleNotFoundError) and error.name in _PACKAGES):
        error = error.__context__
    if isinstance(error, ModuleNotFoundError) and (script := os.environ.get("PLAYTUNE_RUN_SH")):
        package = _PACKAGES[str(error.name)]
        if not subprocess.run(["bash", script, "install-extra", package], check=False).returncode:
            sys.stdout.flush()
            os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
