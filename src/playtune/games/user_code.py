"""Calls a user's game or reward, so that an error names the file, the line and the answer."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from playtune.games.event_loop import event_loop, run_until_done
from playtune.games.plugins import describe_failure
from playtune.utils.errors import FaultInUserCode, Outage, raising_outages
from playtune.utils.folders import folder_of
from playtune.utils.time_limit import TimedOut, restart_time_limit, time_limit

LARGEST_NUMBER = 1e30  # its square and its sums are still finite
_SHOWN_CHARACTERS = 2000
_SECONDS_TO_CANCEL = 1


@dataclass(frozen=True)
class UserCode:
    name: str
    """The name to use in messages, such as `reward regret`."""
    path: Path
    timeout: float = 0

    @contextmanager
    def running(self, answer: str | None = None) -> Iterator[None]:
        try:
            if _bursts and _bursts[-1].keeps(self):
                yield
            else:
                with self.surroundings():
                    yield
        except (KeyboardInterrupt, Outage):
            raise
        except BaseException as error:
            raise self.failure(error, answer) from error

    @contextmanager
    def surroundings(self) -> Iterator[None]:
        """Switch to the code's working directory, and start its time limit."""
        with folder_of(self.path).in_use(), time_limit(self.timeout), raising_outages():
            yield

    def failure(self, error: BaseException, answer: str | None = None) -> FaultInUserCode:
        return self._stop(describe_failure(error, self.path), answer)

    def number(self, value: Any, what: str, answer: str | None = None) -> float:
        """Convert a Python, NumPy or torch number to a float, which must be within 1e30."""
        with suppress(Exception):
            number = value.item() if hasattr(value, "item") else value
            if not isinstance(number, str | bytes) and abs(float(number)) <= LARGEST_NUMBER:
                return float(number)
        raise self.fault(f"{what} {value!r:.200}, not a finite number within 1e30", answer)

    def fault(self, what: str, answer: str | None = None) -> FaultInUserCode:
        return self._stop(f"{self.path} {what}", answer)

    def _stop(self, cause: str, answer: str | None) -> FaultInUserCode:
        shown = "" if answer is None else f"\nThe answer was: {answer!r:.{_SHOWN_CHARACTERS}}"
        return FaultInUserCode(f"The {self.name} failed: {cause}{shown}")


@dataclass
class _Burst:
    stack: ExitStack
    code: UserCode | None = None

    def keeps(self, code: UserCode) -> bool:
        """Tell whether the code's surroundings are in place, as they are for the first to ask."""
        if self.code is None:
            self.code = code
            self.stack.enter_context(code.surroundings())
        return code is self.code


_bursts: list[_Burst] = []


@contextmanager
def in_a_burst() -> Iterator[None]:
    """Let the block's calls to a game share one switch of directory and one time limit.

    Setting those up takes longer than a step of a small game, and a playout has many steps. The
    block must not use relative paths.
    """
    _bursts.append(burst := _Burst(ExitStack()))
    try:
        with burst.stack:
            yield
    except TimedOut as error:  # The limit expired between two calls.
        raise (burst.code.failure(error) if burst.code else error) from None
    finally:
        _bursts.pop()


class Calls:
    """A group of async calls that run concurrently.

    The calls start when the first result is requested, and none outlives the `with` block.
    """

    def __init__(self) -> None:
        self._tasks: dict[asyncio.Task[Any], tuple[UserCode, str | None]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if cancelled := [task for task in self._tasks if task.cancel()]:
            run_until_done(asyncio.wait(cancelled, timeout=_SECONDS_TO_CANCEL))
        for task in self._tasks:
            _failure_of(task)  # asyncio prints any exception that was never retrieved

    def submit(
        self, code: UserCode, answer: str | None, call: Callable[[], Any]
    ) -> Callable[[], Any]:
        """Submit a call, and return a function that waits for its result."""
        with code.running(answer):
            value = call()
        if not inspect.iscoroutine(value):
            return lambda: value
        task = event_loop().create_task(_timed_alone(value))
        task.add_done_callback(lambda _: value.close())  # it may be cancelled before it begins
        self._tasks[task] = code, answer
        return lambda: self._result(task)

    def _result(self, task: asyncio.Task[Any]) -> Any:
        code, answer = self._tasks[task]
        try:
            with code.running(answer):
                return run_until_done(task)
        except FaultInUserCode as fault:
            # A call that exits, or blocks the loop, interrupts the wait for another.
            for other, (code, answer) in self._tasks.items():
                if other is not task and _failure_of(other) is fault.__cause__:
                    with code.running(answer):
                        other.result()
            raise


async def _timed_alone(call: Awaitable[Any]) -> Any:
    """Await a call, restarting the timeout when it starts and when it ends.

    Otherwise, calls that queue behind a semaphore or a blocking call would time out together.
    """
    restart_time_limit()
    value = await call
    restart_time_limit()
    return value


def _failure_of(task: asyncio.Task[Any]) -> BaseException | None:
    return task.exception() if task.done() and not task.cancelled() else None
