"""Runs a row's tests inside a sandbox, against an answer in another. An error means a failure."""

import ast
import asyncio
import builtins
import inspect
import sys
import types
import unittest
from collections.abc import Callable, Iterator
from typing import Any

from playtune.sandbox.calls import Line

ANSWER_MODULE = "solution"
_ALIASES = {"np": "numpy"}


def test(source: str, given: str, entry_point: str | None) -> None:
    """Run the tests. `given` is code from the prompt, whose helpers the tests may use."""
    sys.stdin.readline()
    line = Line.in_the_sandbox(lends_attributes=False)
    [offered] = line.receive()
    tests = sys.modules["__main__"] = types.ModuleType("__main__")
    exec(given, names := vars(tests))
    tree = ast.parse(f"{source}\n{entry_point}")
    for name in {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}:
        if f"{name}." in source and (module := sys.modules.get(_ALIASES.get(name, name))):
            names.setdefault(name, module)
    # An answer cannot replace a built-in function, a module or a helper that the tests rely on.
    taken = {*vars(builtins), *names} - {entry_point}
    defined = {name: value for name, value in offered.items() if name not in taken}
    vars(sys.modules.setdefault(ANSWER_MODULE, types.ModuleType(ANSWER_MODULE))).update(defined)
    names |= defined
    unittest.main = lambda *_, **__: None  # type: ignore[assignment]
    try:
        exec(source, names)
    except SystemExit as ending:
        if ending.code:
            raise
    for run in _defined_tests(tree, names, entry_point):
        if inspect.iscoroutine(result := run()):
            asyncio.run(result)
    assert line.requests, "The tests never called the answer."


def _defined_tests(
    tree: ast.Module, names: dict[str, Any], entry_point: str | None
) -> Iterator[Callable[[], Any]]:
    """Yield the tests that the source only defines: HumanEval's, pytest's and unittest's."""
    for node in tree.body:
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            continue
        value = names[node.name]
        if node.name == "check" and entry_point:
            yield lambda: names["check"](eval(entry_point, names))
        elif isinstance(value, type) and issubclass(value, unittest.TestCase):
            yield unittest.defaultTestLoader.loadTestsFromTestCase(value).debug
        elif isinstance(value, type) and node.name.startswith("Test"):
            yield from (getattr(value(), name) for name in dir(value) if name.startswith("test"))
        elif is_test_function(node):
            yield value


def is_test_function(node: ast.stmt) -> bool:
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return False
    return node.name.startswith("test") and len(node.args.args) == len(node.args.defaults)
