from dataclasses import replace

import pytest

from helpers import episode
from playtune.errors import BadInput, Stopped
from playtune.games.rewards import RewardSpec, load_rewards

EPISODES = [episode(text="ab"), episode(text="wxyz")]


def load(tmp_path, source, suffix=""):
    (tmp_path / "mine.py").write_text(source)
    return load_rewards([f"{tmp_path}/mine.py{suffix}"])[0]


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
    ],
)
def test_a_broken_reward_stops_the_run_and_is_named(tmp_path, source, message):
    with pytest.raises(Stopped, match=message):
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
    with pytest.raises(BadInput, match=message):
        load(tmp_path, source)


def test_none_from_a_trl_function_counts_as_zero(tmp_path):
    assert load(tmp_path, "def reward(completions): return [None, 3]")(EPISODES) == [0, 3]
