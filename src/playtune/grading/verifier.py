"""Runs math-verify in a child process, which executes this file as a script.

Checking an answer such as 9^{9^{9}} never finishes. A timeout that works from any thread needs a
separate process.
"""

import atexit
import json
import logging
import os
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from playtune.utils.processes import start_python

SECONDS = 5  # The timeout counts CPU time, so that a busy machine gives the same grades.
_MOST_BYTES = 2 * 2**30
_lock = threading.Lock()
# The key is the parent's process ID, because a forked process needs its own child.
_children: dict[int, subprocess.Popen[bytes]] = {}


@lru_cache(maxsize=4096)
def verify(given: str, wanted: str) -> bool:
    """Tell whether math-verify finds two pieces of LaTeX equal within `SECONDS`."""
    with _lock:
        # Try twice, because a scheduler's signal to the whole job may have killed the child.
        for _ in range(2):
            if reply := _ask(json.dumps([given, wanted])):
                return reply == b"True\n"
            if (status := _stop_child()) == -signal.SIGPROF:
                return False
    if status > 0:
        raise RuntimeError("math-verify could not be run. Install it with: pip install math-verify")
    return False


def _ask(request: str) -> bytes:
    """Send a request to the child and return its reply, which is empty if the child has exited."""
    if not (child := _children.get(os.getpid())):
        pipe = subprocess.PIPE
        child = start_python(
            "-Wignore", __file__, bufsize=0, stdin=pipe, stdout=pipe, start_new_session=True
        )
        _children[os.getpid()] = child
    assert child.stdin and child.stdout
    try:
        child.stdin.write(f"{request}\n".encode())
        return bytes(child.stdout.readline())
    except BrokenPipeError:
        return b""
    # Stop the child, or its late reply would be read as the reply to the next request.
    except BaseException:
        _stop_child()
        raise


@atexit.register
def _stop_child() -> int:
    """Close the child's pipes, and return its exit status."""
    if not (child := _children.pop(os.getpid(), None)):
        return 0
    with child:
        with suppress(subprocess.TimeoutExpired):
            return child.wait(0.1)
        child.kill()
    return child.returncode


def _serve() -> None:
    import math_verify

    logging.disable()
    with suppress(ValueError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))
    default = math_verify.LatexExtractionConfig()
    # math-verify's removal of units would drop the t from 2t.
    config = replace(
        default, normalization_config=replace(default.normalization_config, units=False)
    )
    for request in sys.stdin:
        # When this timer expires, its signal kills the process.
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        given, wanted = (
            math_verify.parse(f"$${latex}$$", [config], "no_fallback", "first_match", None)
            for latex in json.loads(request)
        )
        is_equal = not _differ_at_a_point(given, wanted) and math_verify.verify(
            wanted, given, allow_set_relation_comp=True, timeout_seconds=None
        )
        print(bool(is_equal), flush=True)


def _differ_at_a_point(given: list[Any], wanted: list[Any]) -> bool:
    """Tell whether two expressions have different values at one test point.

    This rejects a wrong answer quickly. It also separates values that math-verify would round to
    the same number.
    """
    # SymPy raises errors of many types for an expression that has no single value.
    with suppress(Exception):
        symbols = sorted(given[0].free_symbols | wanted[0].free_symbols, key=str)
        names = [str(symbol) for symbol in symbols]
        point = {symbol: 1.37 + names.index(str(symbol)) / 7 for symbol in symbols}
        first, second = (complex(side[0].doit().evalf(30, subs=point)) for side in (given, wanted))
        return abs(first - second) > 1e-12 * abs(second) + 1e-100
    return False


if __name__ == "__main__":
    _serve()
