"""Runs the tool calls of many matches at once, so that their waits overlap.

An async tool runs on the event loop. A synchronous tool starts in the main thread, as in TRL,
because alarms and thread-bound clients work there. If its calls turn out to spend most of their
time waiting, it moves to worker threads. It stays in the main thread if it needs that thread, or if
it changes shared state, such as the global random generators or the working directory.
"""

import asyncio
import inspect
import os
import random
import re
import resource
import signal
import threading
import time
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from playtune.games.event_loop import MOST_AT_ONCE, Worker, as_tasks, run_until_done
from playtune.games.thread_bound import is_thread_bound
from playtune.utils.errors import raising_outages
from playtune.utils.time_limit import TimedOut, restart_time_limit, time_limit

Surroundings = Callable[[], AbstractContextManager[Any]]
"""A context that switches to a match's own random generators and working directory."""

_LEAST_WAIT = 0.1  # seconds, over all of a tool's calls
_WRONG_THREAD = re.compile("(same|main|different) thread|event loop in thread")


class Wait(NamedTuple):
    """The work that a match must await before its next step."""

    start: Callable[[], Awaitable[None]]
    timeout: float
    """The timeout of each tool call, in seconds."""


def finish(waits: Sequence[Wait]) -> None:
    """Run the waits concurrently, and return when all are done."""

    async def in_turn(slots: asyncio.Semaphore, wait: Wait) -> None:
        async with slots:
            await wait.start()

    if not waits:
        return
    slots = asyncio.Semaphore(MOST_AT_ONCE)
    with as_tasks(in_turn(slots, wait) for wait in waits) as tasks:
        while not all(task.done() for task in tasks):
            # This timeout catches a task that a tool started itself and that blocks the loop.
            longest = 2 * max(wait.timeout for wait in waits) + 1
            with raising_outages(), suppress(TimedOut), time_limit(longest):
                run_until_done(asyncio.wait(tasks))
        for task in tasks:
            task.result()


class _Progress:
    """The time when a call last ended. Timeouts count from it, so queued calls do not time out."""

    at = 0.0


async def call_tool(
    tool: Callable[..., Any], arguments: dict[str, Any], timeout: float, surroundings: Surroundings
) -> Any:
    """Return the tool's result, or raise its error. Raise TimedOut if it hangs."""
    began, call = time.monotonic(), _call(tool, arguments, timeout, os.getcwd())
    task = asyncio.ensure_future(_caught(_in_slices(call, timeout, surroundings)))
    try:
        while not task.done():
            restart_time_limit()
            if (left := max(began, _Progress.at) + timeout - time.monotonic()) <= 0:
                raise TimedOut
            await asyncio.wait([task], timeout=left)
    finally:
        task.cancel()
    value, error = task.result()
    if error:
        raise error
    return value


def is_interruption(error: BaseException) -> bool:
    """Tell whether an error comes from outside the tool: a signal, or its task's cancellation."""
    if isinstance(error, asyncio.CancelledError):
        return bool((task := asyncio.current_task()) and task.cancelling())
    return isinstance(error, KeyboardInterrupt | GeneratorExit)


async def _caught(call: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    """Return a call's result and its error.

    The error is returned because a SystemExit that escaped a task would stop the loop.
    """
    try:
        outcome: tuple[Any, BaseException | None] = await call, None
    except BaseException as error:
        if is_interruption(error):
            raise
        outcome = None, error
    _Progress.at = time.monotonic()
    return outcome


@types.coroutine
def _in_slices(
    call: Coroutine[Any, Any, Any], timeout: float, surroundings: Surroundings
) -> Generator[Any, None, Any]:
    """Await a call, applying the match's surroundings and a timeout to each part between awaits."""
    resume: Callable[[], Any] = partial(call.send, None)
    while True:
        with surroundings(), time_limit(timeout):
            try:
                awaited = resume()
            except StopIteration as end:
                return end.value
        try:
            yield awaited
            resume = partial(call.send, None)
        except BaseException as error:
            resume = partial(call.throw, error)


@dataclass
class _Habits:
    """Measurements of a synchronous tool's calls, which decide whether it moves to a thread."""

    waited: float = 0
    worked: float = 0
    needs_main_thread: bool = False

    @property
    def mostly_waits(self) -> bool:
        return self.waited > max(_LEAST_WAIT, 4 * self.worked)

    @contextmanager
    def watched(self) -> Iterator[None]:
        state, began, used = _shared_state(), time.monotonic(), _processor_time()
        sleeps = _sleeps()
        try:
            yield
        finally:
            self.worked += (worked := _processor_time() - used)
            if _sleeps() > sleeps:  # on a busy machine, a call may only have waited for a core
                self.waited += time.monotonic() - began - worked
            self.needs_main_thread |= _shared_state() != state


def _sleeps() -> int:
    """Return the number of voluntary context switches of this thread."""
    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_nvcsw


def _processor_time() -> float:
    """Return the CPU time of this thread and of child processes.

    Child processes count as work, because running more of them at once would only slow them down.
    """
    times = os.times()
    return time.thread_time() + times.children_user + times.children_system


def _shared_state() -> tuple[Any, ...]:
    import numpy

    _, keys, *rest = numpy.random.get_state()
    generators = random.getstate(), numpy.asarray(keys).tobytes(), rest
    return generators, os.getcwd(), signal.getsignal(signal.SIGALRM)


_HABITS = WeakKeyDictionary[Any, _Habits]()


def _habits_of(tool: Callable[..., Any]) -> _Habits:
    function = getattr(tool, "__func__", tool)  # all environments of a class share their methods
    try:
        return _HABITS.setdefault(function, _Habits())
    except TypeError:  # the tool cannot be a weak key, so it stays in the main thread
        return _Habits()


async def _call(
    tool: Callable[..., Any], arguments: dict[str, Any], timeout: float, folder: str
) -> Any:
    call, habits = partial(tool, **arguments), _habits_of(tool)
    is_free = not habits.needs_main_thread and getattr(tool, "side_by_side", True)
    if inspect.iscoroutinefunction(tool):
        value = call()
    elif is_free and habits.mostly_waits and folder == os.getcwd() and not is_thread_bound(tool):
        value = await _in_worker(call, habits)
    else:
        # Alarms work only in the main thread. Elsewhere, a call needs a worker for its timeout.
        has_alarm = threading.current_thread() is threading.main_thread()
        with habits.watched(), _outside_the_loop():
            value = call() if has_alarm or is_thread_bound(tool) else _joined(call, timeout)
    return await value if inspect.isawaitable(value) else value


@contextmanager
def _outside_the_loop() -> Iterator[None]:
    """Let a synchronous tool run its own event loop, for example with `asyncio.run`."""
    loop = asyncio.get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)


async def _in_worker(call: Callable[[], Any], habits: _Habits) -> Any:
    worker = Worker(call)
    try:
        return await asyncio.wrap_future(worker.outcome)
    except Exception as error:  # the call is not retried, since it may have had side effects
        habits.needs_main_thread |= bool(_WRONG_THREAD.search(str(error)))
        raise
    finally:
        worker.abandon()


def _joined(call: Callable[[], Any], timeout: float) -> Any:
    (worker := Worker(call)).join(timeout)
    if not worker.outcome.done():
        worker.abandon()
        raise TimedOut
    return worker.outcome.result()
