"""Runs each trainer in a fresh process, so that its time and peak memory are measured apart."""

import multiprocessing
import os
import pkgutil
import threading
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path
from typing import Any

from playtune.config.settings import Settings
from playtune.models.backends import import_stack
from playtune.utils.errors import ConfigError

_NO_MEMORY = "To use less memory, pass a smaller --model or lower token_budget."


def apart(settings: Settings, scratch: Path, function: str, *arguments: Any) -> Any:
    """Call the named function in a fresh process, and return its result."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(_call, settings, scratch, function, arguments).result()
        except BrokenExecutor:
            raise ConfigError(f"A process of the benchmark was killed. {_NO_MEMORY}") from None
        except KeyboardInterrupt:
            # Otherwise the pool would wait for the child's step to end.
            for child in multiprocessing.active_children():
                child.terminate()
            raise


def _call(settings: Settings, scratch: Path, function: str, arguments: tuple[Any, ...]) -> Any:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    import_stack(settings, scratch)
    import torch

    try:
        return pkgutil.resolve_name(function)(*arguments)
    except torch.OutOfMemoryError:
        raise ConfigError(f"The GPU is out of memory. {_NO_MEMORY}") from None


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
