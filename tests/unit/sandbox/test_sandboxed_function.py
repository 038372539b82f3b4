import time

import psutil
import pytest

from playtune import SandboxedFunction


def is_gone(pid):
    for _ in range(3000):
        if not psutil.pid_exists(pid):
            return True
        time.sleep(0.01)
    return False


def test_it_keeps_its_state_survives_its_errors_and_ends_when_dropped():
    source = (
        "import os\nseen = []\ndef f(x): seen.append(1 / x); print(x); return seen, os.getpid()"
    )
    function = SandboxedFunction(f"def helper(): pass\n{source}")
    assert function(2)[0] == [0.5]
    with pytest.raises(ZeroDivisionError):
        function(0)
    seen, pid = function(x=4)
    assert seen == [0.5, 0.25]
    del function
    assert is_gone(pid)


def test_a_call_that_hangs_is_killed():
    source = "import os\ndef f(hangs):\n while hangs: pass\n return os.getpid()"
    pid = (function := SandboxedFunction(source, timeout=2))(False)
    with pytest.raises(TimeoutError):
        function(True)
    assert is_gone(pid)
    with pytest.raises(RuntimeError, match="has ended"):
        function(False)


@pytest.mark.parametrize(
    ("source", "error", "cause"),
    [
        ("def f(): open(__import__('os').devnull)", PermissionError, "not permitted"),
        ("def f(): exit()", RuntimeError, "ok"),
        ("def f(): bytearray(2**31)", MemoryError, None),
        ("import sympy\ndef f(): pass", RuntimeError, "No module named 'sympy'"),
        ("f = 1", ValueError, "no function"),
        ("def f(:", SyntaxError, None),
    ],
)
def test_a_failure_is_an_ordinary_exception(source, error, cause):
    with pytest.raises(error, match=cause):
        SandboxedFunction(source)()
