import asyncio
import signal
from dataclasses import replace

import pytest

from helpers import episode
from playtune.games.rewards import RewardSpec, compute_rewards, load_rewards
from playtune.utils.errors import ConfigError, TrainingStopped

EPISODES = [episode(text="ab"), episode(text="wxyz")]


def load(tmp_path, source, suffix="", timeout=0):
    (tmp_path / "mine.py").write_text(source)
    return load_rewards([f"{tmp_path}/mine.py{suffix}"], timeout)[0]


def test_bundled_rewards_on_a_worked_example():
    facts = dict(has_reasoning=True, regret=0.3, sharpe=0.5, drawdown=0.2, carbon_charge=0.06)
    rewards = load_rewards(["format", "regret", "sharpe", "drawdown", "carbon"])
    values = [reward([replace(episode(), facts=facts)])[0] for reward in rewards]
    assert values == pytest.approx([0.15, 0.3, 0.05, -0.05, -0.06])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("regret", ("regret", "reward", 1)),
        ("regret:0.5", ("regret", "reward", 0.5)),
        ("a b/c.py::short:-2", ("a b/c.py", "short", -2)),
    ],
)
def test_reward_specs(text, expected):
    assert RewardSpec.parse(text) == RewardSpec(*expected)


@pytest.mark.parametrize(
    ("source", "suffix"),
    [
        ("def reward(episode): return len(episode.text)", ""),
        ("import numpy\ndef reward(e): return numpy.float32(len(e.text))", ""),
        ("def reward(completions): return [len(c[0]['content']) for c in completions]", ""),
        ("import torch\ndef reward(e): return torch.tensor([len(e.text)])", ""),
        ("import torch\ndef reward(completions): return torch.tensor([2, 4])", ""),
        ("import numpy\ndef reward(completions): return numpy.array([2, 4])", ""),
        ("async def reward(completions): return [2, 4]", ""),
        (
            "def size(prompts, completions, **kwargs):\n"
            "    assert prompts[0] == [{'role': 'user', 'content': 'question'}]\n"
            "    return [len(c[0]['content']) for c in completions]",
            "::size",
        ),
    ],
)
def test_our_style_and_trls_give_the_same_values(tmp_path, source, suffix):
    assert load(tmp_path, source, suffix)(EPISODES) == [2, 4]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def reward(e):\n    return 1 / 0", r"(?s)mine.py, line 2: ZeroDivisionError.*'ab'"),
        ("def reward(e): raise SystemExit", "line 1: SystemExit"),
        ("def reward(e): return float('nan')", r"(?s)returned nan.*'ab'"),
        ("def reward(e): return '1'", "returned '1'"),
        ("def reward(e): pass", "returned None"),
        ("def reward(completions): return [1]", "must return 2 values"),
        ("def reward(completions): return {0: 1, 1: 2}", "must return 2 values"),
        ("import numpy\ndef reward(completions): return numpy.float32(1)", "must return 2 values"),
        ("import numpy\ndef reward(e): return numpy.ones(2)", "returned array"),
        ("def reward(e): return -float('inf')", "returned -inf"),
        ("def reward(e): return 1e200", "within 1e30"),
        ("def reward(e): return 1j", "returned 1j"),
        ("def reward(completions, answer): return [1, 3]", "takes `answer`, which is not a column"),
        (
            "def reward(completions):\n"
            "    return [1 / (4 - len(c[0]['content'])) for c in completions]",
            r"(?s)line 2: ZeroDivisionError.*'wxyz'",
        ),
    ],
)
def test_a_broken_reward_stops_the_run_and_is_named(tmp_path, source, message):
    with pytest.raises(TrainingStopped, match=message):
        load(tmp_path, source)(EPISODES)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1", "needs a function"),
        ("def reward(): return 1", "needs a function"),
        ("\ndef reward(:", "line 2"),
        ("\nimport nope", "line 2"),
    ],
)
def test_an_unusable_file_is_bad_input(tmp_path, source, message):
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, source)


def test_none_for_a_whole_group_means_that_the_reward_does_not_apply(tmp_path):
    reward = load(tmp_path, "def reward(completions): return [None, None, 3, True]")
    values = reward([episode(seed=seed) for seed in (1, 1, 2, 2)])
    assert values == pytest.approx([float("nan"), float("nan"), 3, 1], nan_ok=True)


@pytest.mark.parametrize(
    "body",
    [
        "while True: pass",
        "try: __import__('time').sleep(60)\n    except: return 0",
        "__import__('time').sleep(60)",
        "__import__('re').match('(a+)+b', 'a' * 60)",
        "while True:\n        try: __import__('time').sleep(1)\n        except Exception: pass",
    ],
)
def test_a_hang_is_named_by_its_line(tmp_path, body):
    reward = load(tmp_path, f"def reward(e):\n    {body}")
    reward = replace(reward, code=replace(reward.code, timeout=0.05))
    with pytest.raises(
        TrainingStopped, match=r"(?s)mine.py, line [23]: still running.*code_timeout.*'ab'"
    ):
        reward(EPISODES)


def test_a_reward_keeps_an_alarm_of_its_own(tmp_path):
    source = (
        "import signal, time\n"
        "def give_up(*_): raise TimeoutError\n"
        "signal.signal(signal.SIGALRM, give_up)\n"
        "def reward(e):\n"
        "    try: signal.setitimer(signal.ITIMER_REAL, 0.01); time.sleep(60)\n"
        "    except TimeoutError: return -1"
    )
    try:
        assert load(tmp_path, source, timeout=30)(EPISODES) == [-1, -1]
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)


def test_the_search_for_the_answer_does_not_replace_the_error(tmp_path):
    source = (
        "def reward(completions):\n"
        "    values = [{'ab': 1}[c[0]['content']] for c in completions]\n"
        "    return [value - values[1] for value in values]"
    )
    with pytest.raises(TrainingStopped, match=r"(?s)line 2: KeyError.*answer was: 'wxyz'"):
        load(tmp_path, source)(EPISODES)


def test_a_hang_while_loading_is_named_too(tmp_path):
    with pytest.raises(ConfigError, match=r"mine\.py, line 2: still running"):
        load(tmp_path, "\nwhile True: pass", timeout=0.5)


@pytest.mark.parametrize(
    "source",
    [
        "def reward(e):\n    e.facts['held'].pop(); e.turns[0].messages[0].clear(); return 0",
        "def reward(completions, prompts, episodes):\n"
        "    episodes[0].facts['held'].pop(); prompts[0].clear(); return [0]",
    ],
)
def test_a_reward_that_alters_its_episode_affects_no_other(tmp_path, source):
    played = replace(episode(), facts={"held": ["OIL"]})
    assert load(tmp_path, source)([played]) == [0]
    assert played == replace(episode(), facts={"held": ["OIL"]})


MEETING = """
import asyncio
everyone, door = asyncio.Barrier(3), asyncio.Semaphore(1)
async def meet():
    await everyone.wait()
    async with door:
        await asyncio.sleep(0)
async def reward(episode):
    await meet()
    return len(episode.text)
async def batch(completions):
    await meet()
    return [7, 8]
"""


@pytest.mark.parametrize("is_in_a_loop", [False, True])
def test_async_rewards_run_side_by_side_on_one_loop(tmp_path, is_in_a_loop):
    """No call passes the barrier until all have reached it, and it binds to its first loop."""
    (tmp_path / "mine.py").write_text(MEETING)
    rewards = load_rewards([f"{tmp_path}/mine.py", f"{tmp_path}/mine.py::batch"], timeout=20)

    def two_steps():
        return [compute_rewards(rewards, EPISODES) for _ in range(2)]

    async def cell():
        found = two_steps()
        await asyncio.sleep(0.001)  # the notebook's loop still works
        return found

    found = asyncio.run(cell()) if is_in_a_loop else two_steps()
    assert found == [[[[2], [4]], [[7], [8]]]] * 2


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1 / 0", "line 5: ZeroDivisionError"),
        ("raise SystemExit", "line 5: SystemExit"),
        ("__import__('time').sleep(60)", "line 5: still running"),
        ("await asyncio.sleep(60)", "still running"),
    ],
)
def test_a_failed_async_call_is_named_and_leaves_nothing_running(tmp_path, body, message):
    source = (
        "import asyncio\n"
        "async def reward(e):\n"
        "    await asyncio.sleep(0.05 * (e.text == 'ab') + 60 * (e.text == 'later'))\n"
        "    if e.text == 'wxyz':\n"
        f"        {body}\n"
        "    return len(asyncio.all_tasks())\n"
    )
    reward = load(tmp_path, source, timeout=2)
    with pytest.raises(TrainingStopped, match=rf"(?s){message}.*'wxyz'"):
        reward([*EPISODES, episode(text="later")])
    assert reward(EPISODES[:1]) == [1]


@pytest.mark.parametrize("wait", ["await asyncio.sleep(0.05)", "time.sleep(0.05)"])
def test_a_queue_of_async_calls_may_take_longer_than_one_call_is_allowed(tmp_path, wait):
    source = (
        "import asyncio, time\n"
        "door = asyncio.Semaphore(1)\n"
        "async def reward(e):\n"
        f"    async with door: {wait}\n"
        "    return 1\n"
    )
    assert load(tmp_path, source, timeout=2)(EPISODES * 25) == [1] * 50
