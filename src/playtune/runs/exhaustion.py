"""Recognises a full disk and a full memory, which each library reports in its own way."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from playtune.errors import PlaytuneError, Stopped

MEMORY_ADVICE = (
    "Lower token_budget, which leaves the gradient as it is. If that is not enough, start a run "
    "with a lower max_answer_tokens, a smaller model or, on a GPU, load_in_4bit."
)
_NO_MEMORY = re.compile("out of memory|(can't|cannot) allocate memory|bad_alloc|ALLOC_FAILED", re.I)
_NO_DISK = re.compile(
    "no (disk )?space left|of free disk|quota exceeded|file too large|StreamWriter failed", re.I
)
_NO_DISK_NUMBERS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_out_of_memory(error: BaseException) -> bool:
    return any(
        isinstance(each, MemoryError) or _NO_MEMORY.search(str(each)) for each in _causes(error)
    )


def is_out_of_disk(error: BaseException) -> bool:
    return any(
        getattr(each, "errno", None) in _NO_DISK_NUMBERS or _NO_DISK.search(str(each))
        for each in _causes(error)
    )


def explained(error: BaseException) -> BaseException:
    """A stop that says what to do, or else the error itself."""
    if is_out_of_disk(error):
        return Stopped("The disk is full. Free some space, or move the run directory to another.")
    if is_out_of_memory(error):
        return Stopped(f"The run is out of memory. {MEMORY_ADVICE}")
    return error


@contextmanager
def explaining() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (stop := explained(error)) is error:
            raise
        raise stop from error


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Up to a message of ours, which has said it already and may quote a model's answer."""
    while isinstance(error, Exception) and not isinstance(error, PlaytuneError):
        yield error
        error = error.__cause__ or error.__context__
