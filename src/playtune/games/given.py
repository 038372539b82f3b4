"""Tracks the rewards, games and traces that are passed as Python objects.

A run can store only text, so each object gets a placeholder in the settings.
"""

import inspect
import itertools
import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from playtune.utils.errors import ConfigError
from playtune.utils.secrets import remember_secrets

_SOURCE = re.compile(r"<python \d+>|<python>")

Given = dict[str, Any]
"""Python objects by their placeholder in the settings, such as `<python>::correctness`."""


def is_given(text: str) -> bool:
    return bool(_SOURCE.match(text))


def name_of(value: Any) -> str:
    if isinstance(value, partial):
        return name_of(value.func)
    return re.sub(r"\W", "", getattr(value, "__name__", type(value).__name__))


def add(given: Given, value: Any) -> str:
    """Register an object, and return its placeholder.

    Objects with the same name, such as those from one factory, are numbered.
    """
    remember_secrets(getattr(value, "__globals__", {}))  # a notebook's, for instance
    sources = itertools.chain(["<python>"], (f"<python {n}>" for n in itertools.count(2)))
    texts = (f"{source}::{name_of(value)}" for source in sources)
    return next(text for text in texts if given.setdefault(text, value) is value)


def as_text(given: Given, value: Any) -> str:
    """Return a path or a name as it is. Register any other object and return its placeholder."""
    return os.fspath(value) if isinstance(value, str | os.PathLike) else add(given, value)


def find(given: Mapping[str, Any], text: str) -> Any:
    if text not in given:
        raise ConfigError(
            f"{text.partition('::')[2]} was given to this run as a Python object, which is not "
            "stored. Pass the same object to playtune.train again. Other commands need the game "
            "or reward to be in a file."
        )
    return given[text]


def file_of(value: Any) -> Path:
    """Return the file that defines an object, so that an error can name the line that failed."""
    value = inspect.unwrap(value.func if isinstance(value, partial) else value)
    entries = (value, getattr(type(value), "match", None), type(value).__call__)
    codes = (getattr(entry, "__code__", None) for entry in entries)
    return Path(next((code.co_filename for code in codes if code), "<python>"))
