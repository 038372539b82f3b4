"""Finds a free run directory, and locks it against other processes."""

import errno
import fcntl
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from playtune.utils.errors import ConfigError
from playtune.utils.terminal import show

LOCK = ".lock"


@contextmanager
def writable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        place = f" at {error.filename}" if error.filename else ""
        fix = (
            "Free some space"
            if error.errno in (errno.ENOSPC, errno.EDQUOT)
            else "Pass another --out"
        )
        raise ConfigError(
            f"The run directory cannot be written{place}: {error.strerror}. {fix}."
        ) from error


@contextmanager
def held(path: Path, marker: str) -> Iterator[None]:
    """Lock a folder for the block. It must be empty, or contain `marker`, which shows its kind."""
    with writable():
        path.mkdir(parents=True, exist_ok=True)
        if not (path / marker).exists() and any(path.iterdir()):
            raise ConfigError(f"{path} holds other files. Pass another --out.")
        (path / marker).mkdir(exist_ok=True)
        descriptor = lock(path)
    try:
        yield
    finally:
        os.close(descriptor)


def require_empty(path: Path) -> None:
    if any(path.iterdir()):
        resume = ", or --resume to continue that run" if (path / LOCK).exists() else ""
        raise ConfigError(
            f"{path} is not empty, and a run is never overwritten. Pass another --out{resume}."
        )


def next_free(recipe: str) -> Path:
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        with suppress(FileExistsError):
            (path := Path("runs", f"{recipe}_run{number}")).mkdir()
            break
    return path


def lock(path: Path) -> int:
    """Lock a folder, and return the lock's file descriptor.

    The system releases the lock however the process ends. A forked worker does not inherit it.
    """
    descriptor = os.open(path / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EAGAIN):
            show(f"Warning: this file system has no locks. Let only one process use {path}.")
            return descriptor
        os.close(descriptor)
        raise ConfigError(
            f"Another process is using {path}. Wait for it, or end it first."
        ) from None
    return descriptor
