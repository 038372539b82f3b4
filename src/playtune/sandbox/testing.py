"""Tests a model's code against a row's tests, which the code never gets to see."""

import ast
import json
import os
import re
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from playtune.sandbox.programs import Program, concurrently

TEST_COLUMNS = ("tests", "test_list", "test", "test_cases")
_SETUP_COLUMNS = ("test_imports", "test_setup_code")
_BLOCK = re.compile(r"^[^\n`]*```[ \t]*(\w*)[^\n`]*\n(.*?)(?:```|\Z)", re.S | re.M)
_CALLS = Path(__file__).with_name("calls.py")
# The tests wait while the answer waits for a core, so their own limit is only a last resort.
_PATIENCE = 20

Case = tuple[str, str]
"""A program's input, and the output that it must print."""


def code_in(answer: str) -> str:
    """Return an answer's program: its last block of Python that defines something.

    If no block defines anything, return the last block. If there is no block, return the answer.
    """
    found = _BLOCK.findall(answer.rpartition("</think>")[2])
    blocks = [code for language, code in found if language.lower().startswith("py")]
    blocks = blocks or [code for language, code in found if not language] or [answer]
    defining = [code for code in blocks if re.search(r"^\s*(def|class) ", code, re.M)]
    return textwrap.dedent((defining or blocks)[-1])


def pass_tests(
    programs: Sequence[str], rows: Sequence[Mapping[str, Any]], timeout: float, memory_mb: float
) -> list[bool]:
    """Tell whether each program passes all of its row's tests. Raise ValueError for bad tests."""
    jobs: dict[str, Callable[[], bool]] = {}
    keys = []
    for code, row in zip(programs, rows, strict=True):
        tests, entry_point = tests_of(row), row.get("entry_point") or None
        keys.append(key := repr((code, tests, entry_point)))
        if key in jobs:
            continue
        if isinstance(tests, str):
            calls = _CALLS.read_text(encoding="utf-8")
            answer = Program(f"{calls}\nanswer({code!r})", timeout, memory_mb)
            tester = Program(
                f"{calls}\ntest({tests!r}, {entry_point!r})", _PATIENCE * timeout, memory_mb
            )
            jobs[key] = partial(_passes_code, answer, tester)
        else:
            jobs[key] = partial(_passes_cases, Program(code, timeout, memory_mb), tests)
    passed = dict(zip(jobs, concurrently(list(jobs.values())), strict=True))
    return [passed[key] for key in keys]


def _passes_cases(program: Program, cases: Sequence[Case]) -> bool:
    def lines(text: str) -> list[str]:
        return [line.rstrip() for line in text.rstrip().splitlines()]

    results = ((program.run(given), expected) for given, expected in cases)
    return all(got.status == "ok" and lines(got.stdout) == lines(out) for got, out in results)


def _passes_code(answer: Program, tester: Program) -> bool:
    with ExitStack() as running:
        with ExitStack() as pipes:
            from_answer, to_tester, from_tester, to_answer = (
                pipes.enter_context(open(end, mode)).fileno()
                for _ in range(2)
                for end, mode in zip(os.pipe(), ("rb", "wb"), strict=True)
            )
            wait_for_answer = running.enter_context(answer.started(from_tester, to_tester))
            wait_for_tester = running.enter_context(tester.started(from_answer, to_answer))
        wait_for_answer()
        return wait_for_tester().status == "ok"


def tests_of(row: Mapping[str, Any]) -> str | list[Case]:
    """Return a row's tests, as Python source or as cases. Raise ValueError if it has none."""
    tests = next((_parsed(row[name]) for name in TEST_COLUMNS if row.get(name)), None)
    match tests:
        case {"inputs": list(inputs), "outputs": list(outputs)} if len(inputs) == len(outputs):
            tests = [{"input": a, "output": b} for a, b in zip(inputs, outputs, strict=True)]
    match tests:
        case str() | [str(), *_]:
            setup = (_parsed(row.get(name) or "") for name in _SETUP_COLUMNS)
            parts = [part for lines in (*setup, tests) for part in _as_list(lines)]
            return _checked_source("\n".join(map(textwrap.dedent, parts)), row.get("entry_point"))
        case [_, *_] if all(map(_is_case, tests)):
            return [(str(case["input"]), str(case["output"])) for case in tests]
    raise ValueError(
        f"its tests are {tests!r:.100}. Give it a column `tests` with Python's assert statements, "
        'or with a list of {"input": TEXT, "output": TEXT}'
    )


def _as_list(value: Any) -> list[str]:
    return list(map(str, value)) if isinstance(value, list | tuple) else [str(value)]


def _is_case(case: Any) -> bool:
    parts = (case.get("input"), case.get("output")) if isinstance(case, Mapping) else [None]
    return all(isinstance(part, str | int) for part in parts)


def _parsed(value: Any) -> Any:
    """Return the list or the mapping that a text holds, as a table's cell may. Else the value."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError):
                return parse(value.strip())
    return value


def _checked_source(source: str, entry_point: str | None) -> str:
    """Refuse tests that cannot fail, since every answer would pass them."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except SyntaxError as error:
        raise ValueError(f"its tests are not valid Python ({error}). Correct them") from None

    def is_run(node: ast.stmt) -> bool:
        if isinstance(node, ast.FunctionDef):
            is_called = len(re.findall(rf"\b{node.name}\b", source)) > 1
            is_test = node.name.startswith("test") and not node.args.args
            return is_called or is_test or (node.name == "check" and bool(entry_point))
        if isinstance(node, ast.ClassDef):
            return "TestCase" in " ".join(map(ast.unparse, node.bases))
        return not (isinstance(node, ast.If) and "__main__" in ast.unparse(node.test))

    if not any(re.search("assert|raise", ast.unparse(node)) for node in tree.body if is_run(node)):
        raise ValueError(
            "its tests run no assertion. Write assert statements, or add the column `entry_point` "
            "if they define `check(candidate)`"
        )
    return source
