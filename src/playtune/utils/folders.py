"""Lets users' code change its working directory without affecting playtune's relative paths."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path


class OwnFolder:
    """A separate working directory for some code. It is the caller's until that code changes it."""

    def __init__(self) -> None:
        self.path: str | None = None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        outer = os.getcwd()
        if self.path:
            with suppress(FileNotFoundError):  # A temporary folder may have been deleted.
                os.chdir(self.path)
        try:
            yield
        finally:
            self.path = None
            with suppress(FileNotFoundError):
                self.path = inner if (inner := os.getcwd()) != outer else None
            os.chdir(outer)


@cache
def folder_of(file: Path) -> OwnFolder:
    """Return the working directory that all code in this file shares."""
    return OwnFolder()
