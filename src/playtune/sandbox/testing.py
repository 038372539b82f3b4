"""Tests a model's code against a row's tests, which the code never gets to see."""

import ast
import os
import re
import sys
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from playtune.rows.cells import literal
from playtune.rows.columns import lower
from playtune.sandbox.harness import ANSWER_MODULE, is_test_function
from playtune.sandbox.programs import Program, concurrently

TEST_COLUMNS = ("tests", "test_list", "test", "test_cases")
_SETUP_COLUMNS = ("test_imports", "test_setup_code")
_BLOCK = re.compile(r"^[^\n`]*```[ \t]*(\w*)[^\n`]*\n(.*?)(?:```|\Z)", re.S | re.M)
# The tests wait while the answer waits for a core, so their own limit is only a last resort.
_PATIENCE = 20

Case = tuple[str, str]
"""A program's input, and the output that it must print."""


def code_in(answer: str) -> str:
    """Return an answer's program: its last block of Python that defines more than tests.

    If no block defines anything, return the last block. If there is no block, return the answer.
    """
    found: list[tuple[str, str]] = _BLOCK.findall(answer.rpartition("</think>")[2])
    blocks = [code for language, code in found if language.lower().startswith("py")]
    blocks = blocks or [code for language, code in found if not language] or [answer]
    blocks = list(map(textwrap.dedent, blocks))
    defining = [code for code in blocks if re.search(r"^(def|class) (?![tT]est)", code, re.M)]
    return (defining or blocks)[-1]


def serving_calls(code: str) -> str:
    """Return a program that runs the code, and then lets its functions be called."""
    return f"from playtune.sandbox.calls import answer; answer({code!r})"


def pass_tests(
    programs: Sequence[str], rows: Sequence[Mapping[str, Any]], timeout: float, memory_mb: float
) -> list[bool]:
    """Tell whether each program passes all of its row's tests. Raise ValueError for bad tests."""
    jobs: dict[str, Callable[[], bool]] = {}
    keys = []
    for code, row in zip(programs, rows, strict=True):
        tests, entry_point = tests_of(row), row.get("entry_point") or None
        given = _code_of_prompt(row) if entry_point else ""
        keys.append(key := repr((code, tests, entry_point, given)))
        if key in jobs:
            continue
        if isinstance(tests, str):
            answer = Program(
                serving_calls(f"{given}\n{code}" if given else code), timeout, memory_mb
            )
            call = f"from playtune.sandbox.harness import test; test{tests, given, entry_point}"
            jobs[key] = partial(_passes_code, answer, Program(call, _PATIENCE * timeout, memory_mb))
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
    row = {lower(name): value for name, value in row.items()}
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
    return literal(value.strip()) if isinstance(value, str) and value.strip()[:1] in "[{" else value


def _parse(source: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


def _code_of_prompt(row: Mapping[str, Any]) -> str:
    """Return the prompt if it is Python that defines the entry point, as in HumanEval."""
    with suppress(SyntaxError, ValueError):
        if isinstance(prompt := row.get("prompt"), str) and f"def {row['entry_point']}(" in prompt:
            return ast.unparse(_parse(prompt))
    return ""


def _checked_source(source: str, entry_point: str | None) -> str:
    """Refuse tests that no answer could pass, or that have an assertion which would never run."""
    try:
        tree = _parse(source)
    except SyntaxError as error:
        raise ValueError(f"its tests are not valid Python ({error}). Correct them") from None
    for node in ast.walk(tree):
        modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for module in [str(node.module)] if isinstance(node, ast.ImportFrom) else modules:
            if module.partition(".")[0] not in {*sys.stdlib_module_names, "numpy", ANSWER_MODULE}:
                raise ValueError(
                    f"its tests import {module}, which the sandbox lacks. Use only the standard "
                    f"library and NumPy. The answer is the module `{ANSWER_MODULE}`"
                )
    asserting = [node for node in tree.body if re.search("assert|raise", ast.unparse(node))]
    for node in asserting:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and not is_test_function(node):
            is_used = len(re.findall(rf"\b{node.name}\b", source)) > 1
            if not is_used and not (node.name == "check" and entry_point):
                raise ValueError(
                    f"its tests define {node.name}, but never call it. Call it, or add the column "
                    "`entry_point` if it is `check(candidate)`"
                )
    if not asserting:
        raise ValueError("its tests run no assertion. Write assert statements")
    return source
