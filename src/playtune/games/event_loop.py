"""Provides one event loop for users' async code, and threads that cannot block the exit."""

import asyncio
import atexit
import ctypes
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, TypeVar

from playtune.utils.time_limit import TimedOut

T = TypeVar("T")
MOST_AT_ONCE = 32


class Worker(threading.Thread):
    """A thread for one call. Unlike a pool's thread, it cannot block other calls or the exit."""

    def __init__(self, call: Callable[[], Any]) -> None:
        super().__init__(daemon=True)
        self._call, self.outcome = call, Future[Any]()
        self.outcome.set_running_or_notify_cancel()
        self.start()

    def run(self) -> None:
        try:
            self.outcome.set_result(self._call())
        except BaseException as error:
            if not self.outcome.done():
                self.outcome.set_exception(error)

    def abandon(self) -> None:
        """Raise TimedOut in the call at its next line of Python, to stop an endless loop."""
        if not self.outcome.done():
            thread, error = ctypes.c_ulong(self.ident or 0), ctypes.py_object(TimedOut)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)


class _Loop(asyncio.SelectorEventLoop):
    """An event loop that runs `asyncio.to_thread` calls in `Worker` threads.

    A cancelled call frees its slot, even if its thread hangs.
    """

    def __init__(self) -> None:
        super().__init__()
        self._slots = asyncio.Semaphore(MOST_AT_ONCE)

    def run_in_executor(  # type: ignore[override]
        self, executor: Any, func: Any, *args: Any
    ) -> "asyncio.Future[Any]":
        if executor:
            return super().run_in_executor(executor, func, *args)
        return self.create_task(self._in_worker(partial(func, *args)))

    async def _in_worker(self, call: Callable[[], Any]) -> Any:
        async with self._slots:
            return await asyncio.wrap_future(Worker(call).outcome)


@cache
def event_loop() -> asyncio.AbstractEventLoop:
    """Return the process's only loop. A semaphore or a client works only on its first loop."""
    loop = _Loop()
    atexit.register(loop.close)
    return loop


def gather(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Run calls concurrently, and return their results. If one fails, the others are cancelled."""
    with as_tasks(calls) as tasks:
        return list(run_until_done(asyncio.gather(*tasks))) if tasks else []


@contextmanager
def as_tasks(calls: Iterable[Awaitable[T]]) -> Iterator[list["asyncio.Task[T]"]]:
    """Schedule the calls. Cancel those that are unfinished when the block ends, as after Ctrl-C."""
    tasks = [asyncio.ensure_future(call, loop=event_loop()) for call in calls]
    try:
        yield tasks
    finally:
        if unfinished := [task for task in tasks if task.cancel()]:
            run_until_done(asyncio.wait(unfinished, timeout=1))


def run_until_done(work: Awaitable[Any]) -> Any:
    """Run the loop until `work` is done, in this thread so that timeouts and Ctrl-C reach it.

    A loop that is already running, such as Jupyter's, is paused meanwhile.
    """
    outer = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        return event_loop().run_until_complete(work)
    finally:
        asyncio._set_running_loop(outer)
