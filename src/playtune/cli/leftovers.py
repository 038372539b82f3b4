"""Ends what games, rewards and libraries have left running when the command is over."""

import atexit
import os
import sys
import threading
import time
from contextlib import suppress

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
