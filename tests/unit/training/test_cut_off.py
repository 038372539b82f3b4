"""Answers that run to the cap: their rank, DAPO's penalty, and what the warning advises."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import rankdata

from helpers import episode
from playtune import GRPO
from playtune.checks.findings import Findings
from playtune.checks.groups import GroupWatch
from playtune.config.settings import Checks
from playtune.diagnosis.answers import faulty_answers
from playtune.games.rewards import overlong_by_round
from playtune.training.advantages import group_advantages
from playtune.training.rollout import Rollout


def rollout(rewards, cut, answers=None, **stage):
    rewards = np.array(rewards, dtype=float)
    episodes = [
        episode(
            answer_ids=answers or (index, 1),
            truncated=bool(is_cut),
            sampler_logprobs=(-1.0 - 3 * is_cut,) * len(answers or (index, 1)),
        )
        for index, is_cut in enumerate(np.ravel(cut))
    ]
    return Rollout(GRPO(name="rl", rewards=["r"], **stage), episodes, {"r": rewards}, rewards)


def advantages(*arguments, **stage):
    return np.array([row.advantage for row in rollout(*arguments, **stage).samples()])


@pytest.mark.parametrize("scale", ["batch", "group", "rank", "none"])
@pytest.mark.parametrize("seed", range(5))
def test_a_cut_off_answer_ranks_below_every_finished_one_whatever_it_earns(scale, seed):
    rng = np.random.default_rng(seed)
    cut = rng.random((6, 5)) < 0.4
    rewards = rng.normal(size=cut.shape) + 10 * cut
    stage = {"advantage_scale": scale, "entropy_weight": seed % 2}
    ours = advantages(rewards, cut, **stage).reshape(cut.shape)
    plain = advantages(rewards, cut, mask_truncated=False, **stage).reshape(cut.shape)
    for own, unranked, is_cut in zip(ours, plain, cut, strict=True):
        assert own[is_cut].max(initial=-np.inf) < own[~is_cut].min(initial=np.inf)
        assert own.sum() == pytest.approx(unranked.sum())
        assert np.diff(own[~is_cut]) == pytest.approx(np.diff(unranked[~is_cut]))


def test_a_loop_that_earns_what_the_finished_answers_do_is_pushed_down():
    assert advantages([[1, 1, 1, 1]], [0, 0, 0, 1]).tolist() == [0.25, 0.25, 0.25, -0.75]
    assert advantages([[1, 1, 1, 1]], [0, 0, 0, 1], mask_truncated=True).tolist() == [0, 0, 0]
    assert rollout([[1, 1], [1, 1]], [0, 1, 1, 1]).groups_with_advantages().tolist() == [1, 0]


def test_ranks_equal_scipys():
    rewards = np.random.default_rng(0).integers(4, size=(5, 6)) ** 3.0
    centred = rankdata(rewards, axis=1) - 3.5
    assert group_advantages(rewards, "rank") == pytest.approx(centred / centred.std())


@pytest.mark.parametrize(
    ("length", "cut", "expected"),
    [(15, 0, 0), (16, 0, 0), (17, 0, -0.25), (20, 0, -1), (20, 1, -1)],
)
def test_the_soft_penalty_is_dapos(length, cut, expected):
    own = episode(answer_ids=(1,) * length, truncated=bool(cut))
    assert overlong_by_round(own, cap=20, tokens=4) == [expected]


@pytest.mark.parametrize("masked", [None, True])
@pytest.mark.parametrize(
    ("answer", "advice", "wrong"),
    [
        ((*range(32), *tuple(range(40, 51)) * 3)[:64], "a higher cap will not help", "Raise max"),
        (tuple(range(62)), "Raise max_answer_tokens", "will not help"),
    ],
)
def test_the_warning_tells_a_loop_from_a_low_cap(masked, answer, advice, wrong):
    findings = Findings(Checks(), say=print)
    rewards = np.arange(64).reshape(8, 8)
    GroupWatch(findings, {}).watch(rollout(rewards, rewards % 2, answer, mask_truncated=masked))
    [warning] = (each["message"] for each in findings.warnings if each["check"] == "truncation")
    assert warning.startswith("50% of answers hit the cap")
    assert advice in warning and wrong not in warning


@pytest.mark.parametrize(
    ("text", "loops"),
    [
        ("A " * 12, True),
        ("7" * 16, True),
        ("好的" * 9, True),
        ("Let me think about what the clue says first. " + "The answer is 5. " * 3 + "The", True),
        ("Add the tens of both numbers first, then add their units, and then carry the", False),
        ("\n".join(f"Step {n}: the running total is now {n * n}." for n in range(1, 9)), False),
    ],
)
def test_the_diagnosis_tells_a_loop_from_a_low_cap(text, loops):
    games = [{"turns": [{"text": text, "truncated": True}], "valid": False}]
    evidence = SimpleNamespace(games=games, rl_stages=[], cap=12, legal_mass=None)
    [(_, sentence)] = faulty_answers(evidence)
    assert ("A higher cap will not help" in sentence) == loops
    assert ("Raise max_answer_tokens" in sentence) != loops
