"""The process that starts sandboxed programs. It runs as a script.

A program may open no file at all, so this process first imports every module that a program may
use. It then forks a supervisor for each program, and the supervisor forks the program. This process
never reads a program or its input, so no program can find another in its memory.
"""

import atexit
import builtins
import ctypes
import errno
import gc
import importlib
import json
import linecache
import os
import pkgutil
import random
import resource
import select
import signal
import socket
import sys
import time
import traceback
import types
import warnings
from contextlib import suppress
from typing import Any, NoReturn

MOST_OUTPUT = 2**24  # bytes, for each of stdout and stderr
_OUT_OF_MEMORY = 251  # the exit status after a MemoryError
_FILE = "<program>"
# These modules do something when they are imported, need a screen, or are large and of no use here.
_NOT_LOADED = {
    *("__main__", "antigravity", "curses", "distutils", "ensurepip", "idlelib", "lib2to3"),
    *("pydoc_data", "readline", "rlcompleter", "test", "this", "tkinter", "turtle", "turtledemo"),
    *("_tkinter", "venv"),
}
_NUMPY = ("numpy", "numpy.fft", "numpy.linalg", "numpy.ma", "numpy.polynomial", "numpy.random")
# A program may compute, read the clock, and use the descriptors that it was given. Any other system
# call fails, including those that open a file or a socket, start a process or send a signal.
_ALLOWED = """
    read readv pread64 write writev lseek close fstat dup dup2 dup3 exit exit_group
    brk mmap munmap mremap mprotect madvise futex sched_yield restart_syscall
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack alarm getitimer setitimer pause
    clock_getres clock_gettime clock_nanosleep gettimeofday nanosleep time times getrusage
    getrandom getpid gettid getuid geteuid getgid getegid
    poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait
    getsockname recvfrom sendto
"""
_ALL_BITS = 2**32 - 1
# Each entry has a call, the index of one of its arguments, a mask, and the value under that mask.
_ALLOWED_IF = [
    ("newfstatat", 3, _ALL_BITS, 0x1000),  # Some versions of glibc implement fstat with this.
    *(("fcntl", 1, _ALL_BITS, command) for command in (0, 1, 2, 3, 1030)),  # dup, and flags
    # asyncio needs a connected pair of stream sockets that do not block.
    ("socketpair", 1, 0xF, socket.SOCK_STREAM),
    ("ioctl", 1, _ALL_BITS, 0x5421),
]
_ALLOW, _FAIL, _MASKED_EQUAL = 0x7FFF0000, 0x00050000 | errno.EPERM, 7  # from seccomp.h


class _Condition(ctypes.Structure):
    _fields_ = [
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("mask", ctypes.c_uint64),
        ("value", ctypes.c_uint64),
    ]


class Filter:
    """The seccomp filter, built with libseccomp."""

    def __init__(self) -> None:
        self._library = library = ctypes.CDLL("libseccomp.so.2")
        library.seccomp_init.restype = ctypes.c_void_p
        self._rules = ctypes.c_void_p(library.seccomp_init(_FAIL))
        for name in _ALLOWED.split():
            self._allow(name)
        for name, argument, mask, value in _ALLOWED_IF:
            self._allow(name, _Condition(argument, _MASKED_EQUAL, mask, value))

    def _allow(self, name: str, *conditions: _Condition) -> None:
        number = self._library.seccomp_syscall_resolve_name(name.encode())
        array = (_Condition * len(conditions))(*conditions)
        if number >= 0:  # Not every processor has every call.
            _checked(
                self._library.seccomp_rule_add_array(self._rules, _ALLOW, number, len(array), array)
            )

    def apply(self) -> None:
        """Restrict this process for good, and confirm that the restriction holds."""
        _checked(self._library.seccomp_load(self._rules))
        with suppress(PermissionError):
            os.open(os.devnull, os.O_RDONLY)
            raise OSError("the kernel accepted the seccomp filter, but does not enforce it")


def _checked(result: int) -> None:
    if result < 0:
        raise OSError(-result, f"seccomp: {os.strerror(-result)}")


def import_everything(site_packages: str) -> None:
    def load(name: str) -> None:
        if name.rpartition(".")[2] not in _NOT_LOADED:
            with suppress(Exception):  # Some modules exist only on other systems.
                folders = getattr(importlib.import_module(name), "__path__", [])
                for module in pkgutil.iter_modules(folders, f"{name}."):
                    load(module.name)

    with warnings.catch_warnings(action="ignore"):
        for name in sorted(sys.stdlib_module_names):
            load(name)
    sys.path.append(site_packages)
    # An empty package stands for playtune, so that only the sandbox's own modules are imported.
    package = sys.modules["playtune"] = types.ModuleType("playtune")
    package.__path__ = [os.path.dirname(os.path.dirname(__file__))]
    for name in (*_NUMPY, "numpy.testing", "numpy.typing", "playtune.sandbox.harness"):
        importlib.import_module(name)
    "\N{DIGIT ONE}".encode("ascii", "namereplace")
    sys.path.clear()


def run_program(request: dict[str, Any], rules: Filter, ready: int) -> NoReturn:
    """Restrict this process, say so on the descriptor `ready`, and run the program."""
    try:
        with open("/proc/self/statm") as file:
            in_use = int(file.read().split()[0]) * resource.getpagesize()
        limits = {
            resource.RLIMIT_AS: in_use + int(request["memory_mb"] * 2**20),
            resource.RLIMIT_CPU: int(request["timeout"]) + 2,  # in case the supervisor is killed
            resource.RLIMIT_FSIZE: MOST_OUTPUT,
            resource.RLIMIT_NOFILE: 32,
            resource.RLIMIT_CORE: 0,
        }
        for kind, limit in limits.items():
            hard = resource.getrlimit(kind)[1]
            limit = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
            resource.setrlimit(kind, (limit, limit))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        sys.stdin = sys.__stdin__ = open(0, encoding="utf-8", closefd=False)  # type: ignore[misc]  # noqa: SIM115
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        random.seed(request["seed"])
        sys.modules["numpy"].random.seed(request["seed"])
        rules.apply()
    except Exception as error:
        os.write(ready, repr(error).encode())
        os._exit(1)
    os.write(ready, b"ready")
    os.close(ready)
    status = _execute(request["source"])
    for stream in (sys.stdout, sys.stderr, sys.__stdout__):
        with suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    os._exit(status)


def _execute(source: str) -> int:
    """Run the source as Python runs a script, and return its exit status."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(builtins).update(exit=sys.exit, quit=sys.exit)
    sys.argv[:] = [_FILE]
    linecache.cache[_FILE] = len(source), None, source.splitlines(keepends=True), _FILE
    try:
        exec(compile(source, _FILE, "exec"), vars(main))
    except SystemExit as ending:
        if not isinstance(ending.code, int | None):
            print(ending.code, file=sys.stderr)
        return int(ending.code not in (0, None))
    except MemoryError:
        return _OUT_OF_MEMORY
    except BaseException as error:
        traceback.print_exception(type(error), error, error.__traceback__.tb_next)  # type: ignore[union-attr]
        return 1
    finally:
        atexit._run_exitfuncs()
    return 0


def supervise(channel: socket.socket, streams: list[int], rules: Filter) -> None:
    """Read a request from the channel, run its program, and write the outcome to the channel."""
    with channel.makefile("rb") as lines:
        request = json.loads(lines.readline())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    from_program, ready = os.pipe()
    if not (program := os.fork()):
        try:
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
            os.closerange(len(streams), ready)
            os.closerange(ready + 1, 1024)
            run_program(request, rules, ready)
        finally:
            os._exit(1)
    for descriptor in (ready, *streams):
        os.close(descriptor)
    said = os.read(from_program, 4096).decode()
    outcome = _outcome(program, request["timeout"], channel)
    channel.sendall(json.dumps(outcome if said == "ready" else {"fault": said}).encode())


def _outcome(program: int, timeout: float, channel: socket.socket) -> dict[str, str]:
    """Wait for the program. Kill it at its time limit, or if playtune closes the channel."""
    began, (woken, waker) = time.monotonic(), os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(waker)
    while not (ended := os.waitpid(program, os.WNOHANG))[0]:
        left = began + timeout + _seconds_queued(program) - time.monotonic()
        if (
            left <= 0
            or channel.fileno()
            in select.select([woken, channel.fileno()], [], [], max(left, 0.01))[0]
        ):
            os.kill(program, signal.SIGKILL)
            os.waitpid(program, 0)
            return {"status": "timeout"}
    status = os.waitstatus_to_exitcode(ended[1])
    if status == -signal.SIGKILL:  # The program cannot send a signal, so this came from outside.
        return {"fault": "the system killed a program, probably for lack of memory"}
    if status == -signal.SIGXFSZ:
        return {"status": "error", "remark": f"The output is over {MOST_OUTPUT // 2**20} MiB."}
    if status < 0:
        return {"status": "error", "remark": f"{signal.strsignal(-status)}."}
    return {"status": {0: "ok", _OUT_OF_MEMORY: "memory"}.get(status, "error")}


def _seconds_queued(program: int) -> float:
    """Return how long the program has waited for a core. A busy machine must cause no timeout."""
    with suppress(OSError), open(f"/proc/{program}/schedstat") as file:
        return int(file.read().split()[1]) / 1e9
    return 0.0


def serve(requests: socket.socket, site_packages: str) -> None:
    """Start a supervisor for each request, until playtune closes the socket."""
    rules = Filter()
    import_everything(site_packages)
    os.environ.clear()
    atexit._clear()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        if not os.fork():
            try:
                requests.close()
                supervise(socket.socket(fileno=descriptors[0]), descriptors[1:], rules)
            finally:
                os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2])
