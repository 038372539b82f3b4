"""The rule for the verdict, on games that are made up for each of its parts."""

from dataclasses import replace
from typing import ClassVar

import numpy as np
import pytest

from helpers import episode, judged
from playtune import Turn
from playtune.diagnosis.comparisons import no_better
from playtune.evaluation.results import compare, summarise
from playtune.evaluation.table import final_table
from playtune.evaluation.verdict import judge, unbeaten
from toy_games import Colours

SCORES = np.random.default_rng(0).random(40)


class Open(Colours):
    closed: ClassVar[bool] = False


def played(scores, prompts=None, first=0, truncated=False, **fields):
    """Each game has a prompt of its own, unless `prompts` says otherwise."""
    prompts = prompts or [f"question {first + seed}" for seed in range(len(scores))]
    turns = (Turn([{"role": "user", "content": text}], "", truncated=truncated) for text in prompts)
    return [
        replace(episode(float(score), seed=first + seed), turns=(turn,), **fields)
        for seed, (score, turn) in enumerate(zip(scores, turns, strict=True))
    ]


@pytest.mark.parametrize("name", ["start", "loaded", "base", "start_greedy", "control", "ceiling"])
@pytest.mark.parametrize("shift", [0, 1])
def test_everything_must_be_beaten_and_only_an_earlier_model_makes_it_worse(name, shift):
    others = dict.fromkeys(("start", "base"), played(SCORES - 1)) | {name: played(SCORES + shift)}
    final = judged(Open(), played(SCORES), **others, optional=["ceiling"])
    is_worse = shift and name in ("start", "loaded", "base")
    expected = "improved" if name == "ceiling" else "worse" if is_worse else "no_evidence"
    assert final["verdict"] == expected and f"Verdict: {expected}." in final_table(final)


def test_one_unit_proves_nothing():
    final = judged(Open(), played([1, 1], unit="x"), start=played([0, 0], unit="x"))
    assert final["verdict"] == "no_evidence" and "[no interval]" in final_table(final)


def test_each_unit_counts_once_by_its_mean():
    ours = played([0, 2, 1], unit="A?") + played([3], first=3, unit="a") + played([5], first=4)
    result = summarise(Open(), ours)
    assert (result["units"], result["score"]["mean"]) == (2, (1.5 + 5) / 2)


def test_a_game_that_is_dealt_again_in_other_spelling_is_no_more_evidence():
    forms = ["Question {}?", "question  {}", "QUESTION {}."]
    prompts = [form.format(number) for form in forms for number in range(40)]
    again = judged(Open(), played([*SCORES] * 3, prompts), start=played([0] * 120, prompts))
    once = judged(Open(), played(SCORES), start=played([0] * 40))
    assert again["units"] == 40 and again["vs"]["start"] == pytest.approx(once["vs"]["start"])


@pytest.mark.parametrize(("game", "expected"), [(Open(), "no_evidence"), (Colours(), "improved")])
def test_games_that_were_met_count_only_in_a_closed_game(game, expected):
    ours, met = played([1] * 60 + [0, 1] * 10), [True] * 60 + [False] * 20
    final = judged(game, ours, start=played([0] * 60 + [1, 0] * 10), met=met)
    assert (final["verdict"], final["seen"]) == (expected, 0.75)
    assert final["counted"] == (80 if game.closed else 20)


def test_luck_that_makes_a_game_new_is_no_gain():
    """A match that lasts long is both a good one and a new one."""
    ours, start = np.random.default_rng(0).integers(2, size=(2, 200))
    final = judged(Open(), played(ours), start=played(start), met=list(ours == 0))
    assert final["vs"]["start"]["lo"] > 0 and final["verdict"] == "no_evidence"


def test_a_closed_games_interval_goes_by_opponent():
    def games(scores):
        return [game for name, own in scores.items() for game in played(own, opponent=name)]

    start = games({"kind": [1] * 128, "harsh": [0] * 128})
    ours = games({"kind": [0.1] * 128, "harsh": [1] * 128})
    assert judged(Colours(), ours, start=start)["verdict"] == "improved"
    pooled = ([replace(game, opponent=None) for game in own] for own in (ours, start))
    assert judged(Colours(), next(pooled), start=next(pooled))["verdict"] == "no_evidence"


@pytest.mark.parametrize("fault", [{"valid": False}, {"truncated": True}])
def test_a_loss_where_both_answers_are_valid_is_a_veto(fault):
    start = played([1] * 20) + played([-5] * 60, first=20, **fault)
    final = judged(Open(), played([0] * 80), start=start)
    assert final["vs"]["start"]["lo"] > 0 and final["verdict"] == "no_evidence"
    assert (final["vs_both_valid"]["start"]["mean"], final["vs_both_valid"]["start"]["n"]) == (
        -1,
        20,
    )


@pytest.mark.parametrize(
    ("now", "has_own_score", "expected"),
    [
        (10, True, "no_evidence"),
        (30, True, "improved"),
        (30, False, "no_evidence"),
        (40, False, "improved"),
    ],
)
def test_a_datasets_answers_veto_a_score_and_overrule_a_training_reward(
    now, has_own_score, expected
):
    right = {"model": [n < now for n in range(40)], "start": [n < 30 for n in range(40)]}
    final = judged(Open(), played([1] * 40), start=played([0] * 40), right=right)
    judge(final := final | ({} if has_own_score else {"scored_by": ["on_topic"]}))
    assert (final["verdict"], final["accuracy"]["right"]) == (expected, now / 40)


def test_a_second_verdict_needs_more_than_the_first():
    ours, start = played([1] * 6 + [0] * 30), played([0] * 36)
    first, second = (judged(Open(), ours, start=start, looks=looks) for looks in (1, 2))
    assert (first["verdict"], second["verdict"]) == ("improved", "no_evidence")
    assert "[97.5% interval]" in final_table(second)


@pytest.mark.parametrize(
    ("fault", "word"), [({"truncated": True}, "cut off"), ({"valid": False}, "invalid")]
)
@pytest.mark.parametrize(
    ("faulty", "expected"), [(1, "improved"), (8, "no_evidence"), (40, "no_evidence")]
)
def test_a_higher_score_with_clearly_more_faults_is_no_improvement(fault, word, faulty, expected):
    ours = played(SCORES + 1, **fault)[:faulty] + played(SCORES + 1)[faulty:]
    final = judged(Open(), ours, start=played(SCORES))
    assert final["verdict"] == expected
    assert final["cut_off"] + 1 - final["valid_rate"] == pytest.approx(faulty / 40)
    assert (f"is {word} rose by" in final_table(final)) == (expected == "no_evidence")


def test_the_diagnosis_names_the_tied_control_before_a_start_that_is_behind():
    ours, base = played(SCORES + 1), played([-1000] * 40, valid=False)
    final = judged(Open(), ours, start=played(SCORES), base=base, script=played(SCORES + 1))
    assert "start" in unbeaten(final)
    [(cause, sentence)] = no_better(final, has_trained=True)
    assert cause == "behind_a_control" and "script" in sentence


def test_a_blunder_that_training_met_is_allowed_for():
    players = {"model": played(0.02 + SCORES / 100), "start": played([0] * 40)}
    leads = [compare(Open(), players, earlier_scores=seen)["vs"]["start"] for seen in ([], [-1])]
    assert leads[0]["lo"] > 0 > leads[1]["lo"]


def test_accuracy_counts_a_repeated_row_once():
    right = [True, True, True, False]
    ours, theirs = (
        played([score] * 3, ["a"] * 3, unit="a") + played([0], ["b"], first=3, unit="b")
        for score in (1, 0)
    )
    final = judged(Open(), ours, start=theirs, right={"model": right, "start": [False] * 4})
    assert final["accuracy"]["right"] == pytest.approx(0.5)
