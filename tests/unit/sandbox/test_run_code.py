"""The sandbox's limits, tried against files, servers and processes that the tests set up."""

import os
import random
import shutil
import socket
import subprocess
import sys

import psutil
import pytest

from helpers import episode
from playtune import ConfigError, TrainingStopped, run_code, run_programs
from playtune.games.rewards import Reward
from playtune.games.side_by_side import Wait, finish
from playtune.games.tools import Call, reply_to
from playtune.games.user_code import UserCode
from playtune.sandbox import programs
from playtune.utils.seeds import seed_globals

ORDINARY = [
    "print(sum(map(int, input().split())), input())",
    "import sys; print(sys.stdin.buffer.read())",
    "print(open(0).read().upper())",
    "import os; print(os.read(0, os.fstat(0).st_size or 99))",
    "from collections import Counter; print(Counter('abbccc').most_common(2))",
    "import datetime; print(datetime.datetime.strptime('2020-02-30', '%Y-%d-%M'))",
    "print('é'.encode('cp1252'), 'é'.encode('idna'), '\\N{SNOWMAN}')",
    "import numpy as np; print(np.linalg.inv(np.eye(300) @ np.eye(300)).sum(), np.median([1, 2]))",
    "import numpy as np; print(np.unique([2, 1, 2]), np.arange(6).reshape(2, 3).mean(0))",
    "import asyncio\nasync def f(): await asyncio.sleep(0); return 3\nprint(asyncio.run(f()))",
    "import dataclasses\n@dataclasses.dataclass\nclass A: x: 'int'\nprint(A(1), __name__)",
    "import sys; sys.setrecursionlimit(10**6); f = lambda n: n and 1 + f(n - 1); print(f(10**5))",
    "import atexit, hashlib; atexit.register(print, hashlib.md5(b'').hexdigest())",
    "import xml.etree.ElementTree as T, sqlite3; print(T.fromstring('<a b=\"1\"/>').attrib)",
    "print('a', end=''); exit()",
    "print('a'); exit(3)",
    "import sys; sys.exit('why')",
    "print(1 / 0)",
    "def f(:",
    "\0",
    "",
]


@pytest.mark.parametrize("source", ORDINARY)
def test_an_ordinary_program_runs_as_in_plain_python(source, tmp_path):
    (file := tmp_path / "program.py").write_text(source + "x" * (source == "\0"))
    given = "1 2\nnaïve\n"
    plain = subprocess.run(
        [sys.executable, "-Xutf8", file], input=given, capture_output=True, encoding="utf-8"
    )
    result = run_code(source, stdin=given)
    assert (result.stdout, result.status) == (plain.stdout, "error" if plain.returncode else "ok")
    assert source == "\0" or result.stderr.splitlines()[-1:] == plain.stderr.splitlines()[-1:]


def refused(source):
    result = run_code(source)
    return result.status == "error" and "not permitted" in result.stderr


def test_files_can_be_neither_read_nor_changed(tmp_path):
    (file := tmp_path / "private.txt").write_text("private")
    before, name = file.stat(), repr(str(file))
    attempts = [
        *(f"open({name}, {mode!r})" for mode in "rwa"),
        *(f"os.{call}({name})" for call in ("stat", "remove")),
        *(f"os.{call}({name}, 0)" for call in ("truncate", "chmod")),
        f"os.rename({name}, {name} + '2')",
        f"os.listdir({str(tmp_path)!r})",
        f"os.mkdir({name} + '2')",
        f"open('/proc/{os.getpid()}/environ')",
    ]
    assert [each for each in attempts if not refused(f"import os; {each}")] == []
    raw = f"import ctypes; print(ctypes.CDLL(None).open({name}.encode(), 0))"
    assert run_code(raw).stdout == "-1\n"
    assert file.stat() == before and list(tmp_path.iterdir()) == [file]


def test_no_descriptor_but_its_own_three_is_open():
    source = "import os\nfor n in range(32):\n try: os.fstat(n); print(n)\n except OSError: pass"
    assert run_code(source).stdout.split() == ["0", "1", "2"]


def test_variables_and_earlier_programs_are_not_in_its_memory(monkeypatch):
    monkeypatch.setenv("A_VARIABLE", "of the user")
    monkeypatch.setattr(programs._Jail, "_current", None)
    run_code("'an earlier' ' program'")
    source = """
import ctypes, gc, os
libc = ctypes.CDLL(None)
print(dict(os.environ), libc.getenv(b"A_VARIABLE"))
texts = (each for holder in gc.get_objects() for each in gc.get_referents(holder))
print(any("an earlier"[::-1][::-1] + "' '" in each for each in texts if type(each) is str))
"""
    assert run_code(source).stdout == "{} 0\nFalse\n"


@pytest.mark.parametrize("kind", ["tcp", "udp", "unix", "unix by a pair"])
def test_a_server_gets_nothing(kind, tmp_path):
    family = socket.AF_UNIX if "unix" in kind else socket.AF_INET
    style = socket.SOCK_STREAM if kind == "tcp" else socket.SOCK_DGRAM
    with socket.socket(family, style) as server:
        server.bind(str(tmp_path / "s") if "unix" in kind else ("127.0.0.1", 0))
        server.setblocking(False)
        if kind == "tcp":
            server.listen()
        make = "socketpair({}, {})[0]" if "pair" in kind else "socket({}, {})"
        client = f"import socket; s = socket.{make.format(int(family), int(style))}"
        assert refused(f"{client}; s.connect({server.getsockname()!r}); s.send(b'x')")
        with pytest.raises(BlockingIOError):
            server.accept() if kind == "tcp" else server.recv(1)


def test_it_can_start_and_signal_no_process():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other:
        attempts = ["os.fork()", "os.execv(sys.executable, ['x'])", f"os.kill({other.pid}, 9)"]
        attempts += [f"fcntl.fcntl(0, fcntl.F_SETOWN, {other.pid})"]
        assert all(refused(f"import fcntl, os, sys; {each}") for each in attempts)
        assert other.poll() is None
        other.communicate(b"\n")
    assert "can't start" in run_code("import threading; threading.Thread().start()").stderr


@pytest.mark.parametrize(
    "source",
    [
        "while True: pass",
        "import time; time.sleep(99)",
        "import os, signal\nfor s in (2, 14, 15): signal.signal(s, signal.SIG_IGN)\n9**9**9",
    ],
)
def test_a_program_that_does_not_end_times_out_and_is_gone(source):
    result = run_code(f"import os; print(os.getpid())\n{source}", timeout=0.3)
    assert result.status == "timeout" and not psutil.pid_exists(int(result.stdout))


def test_memory_is_limited_to_what_was_asked():
    source = "x = bytearray(100 * 2**20)"
    assert [run_code(source, memory_mb=mb).status for mb in (64, 128)] == ["memory", "ok"]
    assert run_code("x = []\nwhile True: x.append([0] * 99)", memory_mb=32).status == "memory"
    assert run_code("import numpy; numpy.ones(2**30)").status == "memory"


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_output_is_limited(stream):
    result = run_code(f"import sys\nwhile True: print('x' * 9999, file=sys.{stream})", timeout=60)
    assert result.status == "error" and result.stderr.endswith("The output is over 16 MiB.")
    assert len(result.stdout + result.stderr) < 2**24 + 99


def test_programs_overlap_and_keep_their_order():
    source = "import time; t = time.time(); time.sleep(0.5); print(input(), t, time.time())"
    rows = [each.stdout.split() for each in run_programs([source] * 4, stdin=list("abcd"))]
    assert [row[0] for row in rows] == list("abcd")
    assert float(rows[1][1]) < float(rows[0][2])


def test_randomness_is_fresh_for_each_program_and_repeats_with_the_run():
    def draws(step):
        seed_globals(step)
        state = random.getstate()
        source = "import random, numpy; print(random.random(), numpy.random.rand())"
        printed = [each.stdout for each in run_programs([source] * 3)]
        assert random.getstate() == state
        return " ".join(printed).split()

    assert draws(1) == draws(1) and len({*draws(1), *draws(2)}) == 12


@pytest.mark.parametrize(
    "options", [{"timeout": 0}, {"timeout": float("nan")}, {"memory_mb": "1"}, {"stdin": b""}]
)
def test_bad_arguments_are_refused(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        run_code("", **options)


@pytest.fixture(params=["no library", "no seccomp", "not enforced"])
def broken(request, monkeypatch, tmp_path):
    """Replace the sandbox's script with one that meets a fault."""
    call = "_checked(self._library.seccomp_load(self._rules))"
    old, new = {
        "no library": ("libseccomp.so.2", "libabsent.so.2"),
        "no seccomp": (call, "_checked(-22)"),
        "not enforced": (call, "pass"),
    }[request.param]
    copy = shutil.copytree(os.path.dirname(programs.__file__), tmp_path / "sandbox")
    (copy / "jail.py").write_text((copy / "jail.py").read_text().replace(old, new))
    monkeypatch.setattr(programs, "__file__", str(copy / "programs.py"))
    monkeypatch.setattr(programs._Jail, "_current", None)


def test_without_a_sandbox_nothing_runs_and_nothing_is_scored(broken, tmp_path):
    def forgiving(_: str = "") -> float:
        try:
            return float(run_code(f"open({str(tmp_path / 'ran')!r}, 'w')").status == "ok")
        except Exception:
            return 0.0

    cause = "The sandbox failed.*(libabsent|Invalid argument|does not enforce)"
    with pytest.raises(TrainingStopped, match=cause):
        Reward("r", 1, UserCode("reward r", tmp_path), forgiving)([episode()])
    with pytest.raises(TrainingStopped, match=cause):
        finish([Wait(lambda: reply_to(Call("forgiving", {}), [forgiving], 60), 60)])
    assert not (tmp_path / "ran").exists()
