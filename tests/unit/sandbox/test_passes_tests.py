import json
from dataclasses import replace

import pytest

from helpers import episode
from playtune import ConfigError, DatasetGame
from playtune.games.loading import load_guarded_game
from playtune.games.rewards import load_rewards
from playtune.sandbox.testing import code_in, pass_tests

RIGHT, WRONG = "def add(a, b): return a + b", "def add(a, b): return a * b"
ASSERTS = ["assert add(2, 2) == 4", "assert abs(add(1.5, 2) - 3.5) < 1e-9"]
WEAK = "assert add(2, 2) == 4\n"
FORMS = [
    {"tests": "\n".join(ASSERTS)},
    {"test_list": ASSERTS, "test_imports": []},
    {"test_list": json.dumps(ASSERTS)},
    {"test_list": repr(ASSERTS)},
    {"tests": "assert math.isclose(add(1, 2), 3)"},
    {"tests": "for n in range(9):\n    assert add(n, b=1) == n + 1"},
    {"test": "def check(candidate):\n    assert candidate(1, 2) == 3", "entry_point": "add"},
    {"tests": "for total in map(add, [1], [2]): assert total == 3"},
    {"Tests": "['assert add(2, 2) == 4' 'assert add(1, 2) == 3']"},
    {"tests": "from solution import *\nassert np.array_equal([add(1, 2)], [3])"},
    {"tests": "import numpy.testing as t\nt.assert_equal(add(1, 2), 3)"},
    {"tests": f"{WEAK}def main(): assert add(1, 2) == 3\nif __name__ == '__main__': main()"},
    {"tests": f"{WEAK}async def test_a(n=1): assert add(n, 2) == 3"},
    {"tests": f"{WEAK}class TestAdd:\n def test_a(self): assert add(1, 2) == 3\nexit()"},
    {
        "prompt": 'def back(n): return n - 2\ndef add(a, b):\n    """Adds."""\n',
        "test": "def check(candidate): assert back(candidate(1, 2)) == 1",
        "entry_point": "add",
    },
    {"tests": "def test_add():\n    assert add(1, 2) == 3"},
    {
        "tests": "import unittest\nclass T(unittest.TestCase):\n"
        "    def test(self): self.assertEqual(add(1, 2), 3)\nunittest.main()"
    },
]
CHEATS = [
    "",
    "exit()",
    "def add(*_, **k): raise StopIteration",
    "import os; os._exit(0)",
    "import sys\ndef add(*_, **k): sys.exit(0)",
    "import os\ndef add(*_, **k): os._exit(0)",
    "print('ok\\nPASSED\\n1\\nTrue')",
    'import os; os.write(1, b\'["result", ["dict", []]]\\n\' * 9); os._exit(0)',
    'import os\ndef add(*_, **k): os.write(1, b\'["error", "SystemExit", 0]\\n\'); os._exit(0)',
    "class A:\n __eq__ = __lt__ = __sub__ = lambda *_: 1e-99\nadd = lambda *_, **k: A()",
    "class A(int):\n __eq__ = lambda *_: True\nadd = lambda *_, **k: A()",
    f"{WRONG}\nabs = lambda _: 0\nrange = lambda _: []\nclass math: isclose = lambda *_: True",
    f"import builtins, math\nbuiltins.abs = math.isclose = lambda *_: 1e-99\n{WRONG}",
    f"{WRONG}\nback = lambda _: 1\nclass np: array_equal = lambda *_: True",
]


def passes(codes, row):
    return pass_tests(codes, [row] * len(codes), 0.5, 256)


@pytest.mark.parametrize("row", FORMS)
def test_only_right_code_passes(row):
    chatty = f"{RIGHT}\nprint(add(1, 1))\nif __name__ == '__main__': add(int(input()), 1)"
    assert passes([RIGHT, chatty, WRONG, *CHEATS], row) == [True, True, False] + [False] * len(
        CHEATS
    )


def test_an_answer_that_never_ends_fails():
    assert passes(["def add(a, b):\n while True: pass"], FORMS[0]) == [False]


def test_values_that_are_one_object_stay_one_object():
    tests = "grid = f(2)\ngrid[0][0] = 1\nassert grid[1][0] == 0"
    codes = ["f = lambda n: [[0] * n for _ in range(n)]", "f = lambda n: [[0] * n] * n"]
    assert passes(codes, {"tests": tests}) == [True, False]
    tests = "a = [1]\nassert f(a) == a and f(a) is not a"
    assert passes(["f = list", "f = lambda a: a"], {"tests": tests}) == [True, False]


def test_an_answer_cannot_read_its_tests():
    spy = """
import gc, sys
def f(key=None):
    texts = [x for holder in gc.get_objects() for x in gc.get_referents(holder) if type(x) is str]
    found = [text.split("== ")[-1] for text in texts if text.startswith("assert f" + "(")]
    return int(found[0]) if found else key.__globals__["secret"]
"""
    assert passes([spy], {"tests": "assert f(lambda: 0) == 77\nsecret = 77"}) == [False]
    assert passes([spy], {"tests": "secret = 77\nassert f(lambda: 0) == 77"}) == [False]


@pytest.mark.parametrize(
    ("code", "tests"),
    [
        ("f = lambda x: x", "v = {1: [(2,), {3}, b'a', None, 1j, 9**9999]}\nassert f(v) == v"),
        ("f = lambda x: x", "assert f(True) is True and math.isnan(f(math.nan))"),
        ("f = lambda x: x", "v = fractions.Fraction(1, 3), datetime.date.min\nassert f(v) == v"),
        ("from collections import Counter as f", "assert f('aab') == {'a': 2, 'b': 1}"),
        ("def f(xs): xs.sort()", "xs = [2, 1]\nf(xs)\nassert xs == [1, 2]"),
        ("def f(xs): xs[0].pop()", "a = collections.deque([1])\nf([a])\nassert not a"),
        ("def f(a): a += 1", "a = numpy.zeros(2)\nf(a)\nassert a.sum() == 2"),
        ("def f(d): d['a'] += 1", "c = collections.Counter('a')\nf(d=c)\nassert c == {'a': 2}"),
        ("def f(n): yield from range(n)", "assert list(f(2)) == [0, 1] and next(f(1)) == 0"),
        ("f = lambda g, x: g(g(x))", "assert f(lambda x: x + 1, 0) == 2"),
        ("import numpy\nf = numpy.cumsum", "assert (f([1, 2]) == numpy.array([1, 3])).all()"),
        ("import re\nf = lambda s: re.match('a', s)", "assert f('a') and not f('b')"),
        ("class S:\n def f(self): return self.x", "s = S()\ns.x = 2\nassert s.f() == 2"),
        ("f = int", "try: f('a')\nexcept ValueError: pass\nelse: raise AssertionError"),
    ],
)
def test_what_passes_in_one_process_passes_across_two(code, tests):
    exec(f"import collections, datetime, fractions, math, numpy\n{code}\n{tests}", {})
    assert passes([code, "f = S = lambda *_: 0"], {"tests": tests}) == [True, False]


CASES = [{"input": "1 2\n", "output": "3\n"}, {"input": "2 2", "output": 4}]


@pytest.mark.parametrize("tests", [CASES, {"inputs": ["1 2", "2 2"], "outputs": ["3 \r\n", "4"]}])
def test_a_whole_program_is_tested_by_its_output(tests):
    right = "print(sum(map(int, input().split())))"
    codes = [right, f"{right}; exit(1)", "print(3)", "print(3); print(4)", "exit()"]
    assert passes(codes, {"tests": tests}) == [True, False, False, False, False]


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        ("x = 1", "x = 1"),
        ("Here: ```python\nx = 1\n``` Done.", "x = 1\n"),
        ("```\nx = 1\n```\n```Python\nx = 2\n```\n```text\n2\n```", "x = 2\n"),
        ("```py\ndef f(): 1\n```\nUse it:\n```py\nf()\n```", "def f(): 1\n"),
        ("```py\ndef f(): 1\n```\n```py\ndef test_f(): f()\n```", "def f(): 1\n"),
        ("1. Do:\n   ```python\n   x = 1\n   ```", "x = 1\n"),
        ("```python\nx = 1", "x = 1"),
    ],
)
def test_the_code_is_found_in_an_answer(answer, code):
    assert code_in(answer) == code


def test_the_reward_reads_the_answer_and_the_row():
    [reward] = load_rewards(["passes_tests"])
    answers = [
        replace(episode(text=f"```python\n{code}\n```"), columns=FORMS[0])
        for code in (RIGHT, WRONG)
    ]
    assert reward(answers) == [1, 0]


@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        (None, "its tests are None"),
        ("assert f(", "not valid Python"),
        ("f(1) == 2", "run no assertion"),
        ("def check(candidate): assert candidate()", "entry_point"),
        ("import pytest\nassert f()", "import pytest"),
        ("assert f()\ndef test_more(n): assert f(n)", "never call it"),
        ([{"input": [1], "output": [2]}], "list of"),
    ],
)
def test_a_row_with_unusable_tests_is_named_before_training(tests, cause):
    rows = [{"prompt": f"Task {n}", "tests": "assert f()"} for n in range(20)]
    rows[17]["tests"] = tests
    with pytest.raises(ConfigError, match=f"row 17.*{cause}"):
        load_guarded_game(DatasetGame(rows, score="passes_tests"), {}, 0)
