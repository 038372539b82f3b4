"""A function that a model wrote, which runs in the sandbox and can be called like any other."""

import ast
import socket
import threading
import weakref
from contextlib import ExitStack
from typing import Any, NoReturn

from playtune.sandbox import calls
from playtune.sandbox.programs import LONGEST_TIMEOUT, Program, require_limit
from playtune.sandbox.testing import serving_calls


class SandboxedFunction:
    """Runs `source` in the sandbox, and stands for the function `name`, or else for its last one.

    Arguments and results are copied. A call that takes over `timeout` seconds raises TimeoutError,
    and an exception in the function is raised as the nearest built-in one.
    """

    def __init__(
        self, source: str, name: str | None = None, *, timeout: float = 5, memory_mb: float = 512
    ) -> None:
        require_limit("timeout", timeout, LONGEST_TIMEOUT)
        defined = [
            node.name for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)
        ]
        if not (name := name or next(reversed(defined), None)):
            raise ValueError("The code defines no function.")
        program = Program(serving_calls(source), LONGEST_TIMEOUT, memory_mb)
        self.__name__, self._lock = name, threading.RLock()
        running = ExitStack()
        self._close = weakref.finalize(self, running.close)
        ours, theirs = map(running.enter_context, socket.socketpair())
        with theirs:
            wait = running.enter_context(program.started(theirs.fileno(), theirs.fileno()))

        def has_ended() -> NoReturn:
            result = wait()
            cause = "".join(result.stderr.splitlines()[-1:]) or result.status
            raise calls.Ended(MemoryError() if result.status == "memory" else RuntimeError(cause))

        reader = running.enter_context(ours.makefile("r", encoding="utf-8"))
        self._line = calls.Line(reader, lambda text: ours.sendall(text.encode()), has_ended)
        self._guarded(reader.readline)  # The time limit begins once the sandbox has started.
        ours.settimeout(timeout)
        [functions] = self._guarded(self._line.receive)
        if name not in functions:
            raise NameError(f"The code defines no function called {name}.")
        self._function = functions[name]

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._guarded(self._function, *arguments, **keywords)

    def _guarded(self, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        with self._lock:
            if not self._close.alive:
                raise RuntimeError("The function has ended, after a timeout or a crash.")
            try:
                return function(*arguments, **keywords)
            except calls.Ended as ending:
                self._close()
                raise ending.args[0] from None
            except BaseException:
                if self._line.is_waiting:  # A late result would be taken for the next call's.
                    self._close()
                raise
