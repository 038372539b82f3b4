"""Fingerprints a Python object by its code and the plain values that it reads.

A class in a notebook has no source text. Pickling fails on an API client, and a pickle changes
whenever a counter does. So this module hashes bytecode, and leaves out anything that may be mutable
state: lists, dicts, and variables that the code assigns to.
"""

import dis
import hashlib
import importlib.util
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from inspect import getattr_static
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_PLAIN = str | bytes | int | float | complex | Path | Enum | None
_LIBRARIES = {"site-packages", "dist-packages"}
_CONSTRUCTORS = ("__init__", "__post_init__", "__attrs_post_init__", "model_post_init")


def fingerprint(value: Any, options: Mapping[str, Any] | None = None) -> str:
    """Return a hash of an object. `options` are hashed in full, including their lists and dicts."""
    assigned: set[tuple[str, str]] = set()
    for _ in range(2):  # the first walk only finds the variables that are assigned to
        walk = _Walk(assigned)
        parts = [*walk.of(value), *walk.of(options, is_argument=True)]
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()


def imported_files(value: Any, options: Mapping[str, Any] | None = None) -> set[Path]:
    """Return the files of the user's modules that the object imports or refers to by name."""
    walk = _Walk(set())
    list(walk.of((value, options), is_argument=True))
    names = set()
    for visited in walk.followed.values():
        if isinstance(visited, ModuleType):
            names.add(visited.__name__)
        elif isinstance(visited, FunctionType) and _is_own(visited.__globals__.get("__name__", "")):
            names |= {
                step.argval
                for step in _instructions(visited.__code__)
                if step.opname == "IMPORT_NAME"
            }
    return {file for name in names for file in _own_files(name.partition(".")[0])}


def _own_files(module: str) -> list[Path]:
    if module in sys.stdlib_module_names or module.startswith(("playtune", "__main__")):
        return []
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(module)
        if (
            spec
            and spec.origin
            and _LIBRARIES.isdisjoint((file := Path(spec.origin).resolve()).parts)
        ):
            files = file.parent.rglob("*.py") if spec.submodule_search_locations else [file]
            return [path for path in files if path.is_file()]
    return []


class _Walk:
    def __init__(self, assigned: set[tuple[str, str]]) -> None:
        self._assigned = assigned
        self.followed: dict[int, object] = {}

    def of(self, value: Any, is_argument: bool = False) -> Iterator[Any]:
        """Yield the parts of a value that go into its fingerprint."""
        if isinstance(value, _PLAIN):
            yield value
        elif isinstance(value, frozenset) or (is_argument and isinstance(value, set)):
            yield sorted(repr([*self.of(item)]) for item in value)
        elif isinstance(value, tuple) or (is_argument and isinstance(value, list | dict)):
            items = value.items() if isinstance(value, dict) else value
            yield [[*self.of(item, is_argument)] for item in items]
        elif isinstance(value, re.Pattern):
            yield value.pattern, value.flags
        elif isinstance(value, partial):
            yield from self.of((value.func, value.args, value.keywords), is_argument=True)
        elif isinstance(value, MethodType):
            yield from self.of((value.__func__, value.__self__))
        elif isinstance(value, classmethod | staticmethod):
            yield from self.of(value.__func__)
        elif isinstance(value, property | cached_property):
            yield from self.of(value.fget if isinstance(value, property) else value.func)
        elif isinstance(value, CodeType):
            yield [(op.opname, *self.of(op.argval)) for op in dis.get_instructions(value)]
        elif id(value) not in self.followed:
            self.followed[id(value)] = value
            if isinstance(value, FunctionType):
                yield from self._of_function(value)
            else:
                yield from (self._of_class if isinstance(value, type) else self._of_instance)(value)

    def _of_function(self, function: FunctionType) -> Iterator[Any]:
        """Yield a function's parts.

        For a library's function, only the name and the closure count. It may be a decorator's
        wrapper around the user's function.
        """
        code, enclosed = function.__code__, {}
        steps = list(_instructions(code))
        is_own = _is_own(function.__globals__.get("__name__", ""))
        for step in steps:
            if step.opname == "STORE_DEREF" and step.argval in code.co_freevars:
                self._assigned.add((step.opname, step.argval))
            is_state = step.opname == "STORE_ATTR" and function.__name__ not in _CONSTRUCTORS
            if is_own and (is_state or step.opname == "STORE_GLOBAL"):
                self._assigned.add((step.opname, step.argval))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable was never set
                enclosed[name] = cell.cell_contents
        yield function.__name__, *self._of_variables("STORE_DEREF", enclosed)
        if is_own:
            defaults = function.__defaults__, *(function.__kwdefaults__ or {}).items()
            read = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
            values = {name: function.__globals__.get(name) for name in read}
            yield *self.of((code, *defaults)), *self._of_variables("STORE_GLOBAL", values)

    def _of_class(self, kind: type) -> Iterator[Any]:
        yield kind.__name__
        for base in (parent for parent in kind.__mro__ if _is_own(parent.__module__)):
            members = {
                name: member
                for name, member in vars(base).items()
                if name[:2] != "__" or callable(member)
            }
            yield from self._of_variables("STORE_ATTR", members)

    def _of_instance(self, value: object) -> Iterator[Any]:
        """Yield an object's parts.

        A library's object counts only if it is callable, and its private attributes are skipped.
        """
        is_own = _is_own(type(value).__module__)
        if is_own or callable(value):
            attributes: dict[str, Any] = {}
            with suppress(AttributeError):
                attributes |= object.__getattribute__(value, "__dict__")
            for name in (
                slot for base in type(value).__mro__ for slot in vars(base).get("__slots__", ())
            ):
                with suppress(AttributeError):
                    attributes[name] = object.__getattribute__(value, name)
            kept = {
                name: attribute
                for name, attribute in attributes.items()
                if not name.startswith("__" if is_own else "_")
                and not isinstance(getattr_static(type(value), name, None), cached_property)
            }
            yield *self.of(type(value)), *self._of_variables("STORE_ATTR", kept)
            yield from self.of(getattr_static(value, "__wrapped__", None))

    def _of_variables(self, assignment: str, variables: Mapping[str, Any]) -> Iterator[Any]:
        for name in sorted(variables):
            if (assignment, name) not in self._assigned:
                yield name, *self.of(variables[name])


def _is_own(module: str) -> bool:
    """Tell whether a module is the user's code rather than a library."""
    if module.partition(".")[0] in {*sys.stdlib_module_names, "playtune"}:
        return False
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module == "__main__" or _LIBRARIES.isdisjoint(Path(file).parts)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of a code object and of the functions nested in it."""
    for instruction in dis.get_instructions(code):
        yield instruction
        if isinstance(instruction.argval, CodeType):
            yield from _instructions(instruction.argval)
