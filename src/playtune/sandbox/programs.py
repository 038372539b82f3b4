"""Runs programs in the sandbox. docs/programs.md says what it allows, and what it does not stop."""

import atexit
import importlib.util
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import IO, Any, Literal, TypeVar

import psutil

from playtune.utils.errors import ConfigError, Outage
from playtune.utils.seeds import fresh_seed
from playtune.utils.time_limit import restart_time_limit

T = TypeVar("T")
_MOST_INPUT = 2**26  # characters, of the source or of stdin
LONGEST_TIMEOUT, _MOST_MEMORY_MB = 86_400, 2**20
_MOST_AT_ONCE = 32


@dataclass(frozen=True)
class CodeResult:
    status: Literal["ok", "error", "timeout", "memory"]
    stdout: str
    stderr: str


def run_code(
    source: str, *, stdin: str = "", timeout: float = 5, memory_mb: float = 512
) -> CodeResult:
    """Run Python without files, network, processes or environment variables.

    The program may import the standard library and NumPy. If the sandbox itself fails, this raises
    `TrainingStopped`.
    """
    return run_programs([source], stdin=stdin, timeout=timeout, memory_mb=memory_mb)[0]


def run_programs(
    sources: Iterable[str],
    *,
    stdin: str | Sequence[str] = "",
    timeout: float = 5,
    memory_mb: float = 512,
) -> list[CodeResult]:
    """Run programs concurrently, as `run_code` runs one. `stdin` is for all, or one for each."""
    if isinstance(sources, str):
        raise ConfigError("run_programs takes a list of programs. For one, call run_code.")
    programs = [Program(source, timeout, memory_mb) for source in sources]
    inputs: Any = stdin if isinstance(stdin, list | tuple) else [stdin] * len(programs)
    if len(inputs) != len(programs):
        raise ConfigError(f"There are {len(programs)} programs, but stdin has {len(inputs)} texts.")
    for text in inputs:
        _require_text("stdin", text)
    return concurrently(
        [partial(program.run, text) for program, text in zip(programs, inputs, strict=True)]
    )


def concurrently(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Do jobs that each run a program, as many at once as the machine has room for."""

    def in_turn(job: Callable[[], T]) -> T:
        with _slots():
            return job()

    pool, results = ThreadPoolExecutor(_MOST_AT_ONCE), []
    try:
        for result in pool.map(in_turn, jobs):
            results.append(result)
            restart_time_limit()  # Each program has its own limit.
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return results


@cache
def _slots() -> threading.Semaphore:
    """Allow two programs a core, so that one that sleeps wastes none, and 1 GiB of memory each."""
    gibibytes = psutil.virtual_memory().available // 2**30
    return threading.Semaphore(max(min(2 * len(os.sched_getaffinity(0)), gibibytes), 2))


class Program:
    def __init__(self, source: str, timeout: float, memory_mb: float) -> None:
        _require_text("A program", source)
        require_limit("timeout", timeout, LONGEST_TIMEOUT)
        require_limit("memory_mb", memory_mb, _MOST_MEMORY_MB)
        self._request = {"source": source, "timeout": timeout, "memory_mb": memory_mb}
        self._request["seed"] = fresh_seed(source)

    def run(self, stdin: str) -> CodeResult:
        with (
            _reporting_faults(),
            tempfile.TemporaryFile() as given,
            tempfile.TemporaryFile() as out,
        ):
            given.write(stdin.encode(errors="replace"))
            given.seek(0)
            with self.started(given.fileno(), out.fileno()) as wait:
                result = wait()
            return CodeResult(result.status, _text_of(out), result.stderr)

    @contextmanager
    def started(self, stdin: int, stdout: int) -> Iterator[Callable[[], CodeResult]]:
        """Start the program on these descriptors. Yield a function that waits for its end.

        If the block is left before the program has ended, the program is killed.
        """
        with ExitStack() as stack:
            with _reporting_faults():
                stderr = stack.enter_context(tempfile.TemporaryFile())
                channel, other_end = map(stack.enter_context, socket.socketpair())
                jail = _Jail.running()
            with _reporting_faults(), jail.explaining():
                jail.submit([other_end.fileno(), stdin, stdout, stderr.fileno()])
                other_end.close()
                channel.sendall(f"{json.dumps(self._request)}\n".encode())

            def wait() -> CodeResult:
                with _reporting_faults(), jail.explaining(), channel.makefile("rb") as reply:
                    outcome = json.load(reply)
                    if "fault" in outcome:
                        raise OSError(outcome["fault"])
                text = _text_of(stderr) + outcome.get("remark", "")
                return CodeResult(outcome["status"], "", text)

            yield wait


def require_limit(name: str, value: Any, most: int) -> None:
    if not (isinstance(value, int | float) and 0 < value <= most):
        raise ConfigError(f"{name} is {value!r:.50}. Give a number above 0, up to {most:,}.")


def _require_text(name: str, value: Any) -> None:
    if not isinstance(value, str):
        raise ConfigError(f"{name} must be text, not {value!r:.100}.")
    if len(value) > _MOST_INPUT:
        raise ConfigError(f"{name} is over {_MOST_INPUT:,} characters. Shorten it.")


def _text_of(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")


@contextmanager
def _reporting_faults() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Outage(
            f"The sandbox failed, so a program has no result: {error}. The sandbox needs Linux "
            "with seccomp, the library libseccomp (on Debian: apt install libseccomp2), and room "
            "for temporary files."
        ) from error


class _Jail:
    """The process of jail.py. It ends when this process does."""

    _lock = threading.Lock()
    _current: "_Jail | None" = None

    @classmethod
    def running(cls) -> "_Jail":
        with cls._lock:
            if not cls._current or cls._current._process.poll() is not None:
                cls._current = cls()
            return cls._current

    def __init__(self) -> None:
        numpy = importlib.util.find_spec("numpy")
        assert numpy and numpy.origin
        script, site_packages = Path(__file__).with_name("jail.py"), Path(numpy.origin).parents[1]
        variables = {"PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
        if libraries := os.environ.get("LD_LIBRARY_PATH"):  # Python itself may need it to start.
            variables["LD_LIBRARY_PATH"] = libraries
        self._requests, other_end = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        with other_end:
            self._process = subprocess.Popen(
                [sys.executable, "-SP", "-Xutf8", script, str(other_end.fileno()), site_packages],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._log,
                pass_fds=[other_end.fileno()],
                cwd="/",
                env=variables,
                start_new_session=True,  # Ctrl-C must not look like a failure of the programs.
            )
        atexit.register(self._requests.close)

    def submit(self, descriptors: list[int]) -> None:
        socket.send_fds(self._requests, [b"."], descriptors)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """If the process or a supervisor has died, raise OSError with its last words."""
        try:
            yield
        except (ConnectionError, ValueError) as error:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            lines = _text_of(self._log).splitlines() or ["its process ended"]
            raise OSError(lines[-1]) from error
