"""Detects whether a tool uses an object that works only in the thread that created it."""

import gc
import inspect
import itertools
import sysconfig
from collections import deque
from collections.abc import Iterable
from functools import partial
from typing import Any

_BOUND_PACKAGES = {"sqlite3", "apsw", "duckdb", "shelve", "dbm", "playwright", "greenlet", "signal"}
_BOUND_PACKAGES |= {"tkinter", "pygame"}
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib"))
_MOST_OBJECTS, _MOST_ITEMS = 2000, 20


def is_thread_bound(tool: Any) -> bool:
    """Tell whether a tool uses a thread-bound object, such as an SQLite connection.

    The search covers the tool's variables and attributes, and those of the functions that it calls.
    """
    waiting, seen = deque([tool]), dict[int, Any]()
    while waiting and len(seen) < _MOST_OBJECTS:
        if id(value := waiting.popleft()) not in seen:
            seen[id(value)] = value
            if _is_bound(value):
                return True
            waiting.extend(_held_by(value))
    return False


def _is_bound(value: Any) -> bool:
    module = value.__name__ if inspect.ismodule(value) else type(value).__module__
    is_a_loop = type(value).__name__.endswith("EventLoop")
    return is_a_loop or str(module).partition(".")[0] in _BOUND_PACKAGES


def _held_by(value: Any) -> Iterable[Any]:
    if inspect.isfunction(value):
        if value.__code__.co_filename.startswith(_LIBRARIES):
            return ()
        names = _names_in(value.__code__)
        referenced = [value.__globals__[name] for name in names if name in value.__globals__]
        modules = [vars(module) for module in referenced if inspect.ismodule(module)]
        referenced += [module[name] for module in modules for name in names if name in module]
        return [*referenced, *(value.__closure__ or ()), *(value.__defaults__ or ())]
    if inspect.ismethod(value):
        return value.__self__, value.__func__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, dict | list | tuple):
        return list(itertools.islice(value.values() if type(value) is dict else value, _MOST_ITEMS))
    if type(value).__name__ == "cell":
        return gc.get_referents(value)
    if inspect.ismodule(value) or inspect.isclass(value):
        return ()
    return [*getattr(value, "__dict__", {}).values(), *vars(type(value)).values()]


def _names_in(code: Any) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if inspect.iscode(constant))
    return set(code.co_names).union(*inner)
