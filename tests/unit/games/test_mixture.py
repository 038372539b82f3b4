"""Several games as one: who is dealt, how advantages are scaled, and the verdict of them all."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from helpers import episode
from playtune import GRPO, ConfigError, Recipe
from playtune.config.resolve import resolve
from playtune.evaluation.verdict import judge
from playtune.games.conformance import check_conformance
from playtune.games.loading import load_guarded_game
from playtune.games.loop import ScriptedPlayer, play_fixed
from playtune.plan import make_plan
from playtune.training.rollout import Rollout

DILEMMAS = {"short": ["ipd", {"rounds": 1}], "split": ["split_no_comm", {"rounds": 1}]}


def mixture(games, **weights):
    return load_guarded_game("mixture", {"games": games, "weights": weights}, 0)


@pytest.mark.parametrize("first", [0, 2**31 - 77])
def test_games_are_dealt_by_weight_in_every_seat(first):
    game = mixture(DILEMMAS | {"idle": "symbols"}, short=3, idle=0)
    played = play_fixed(
        game, "train", range(first, first + 400), [ScriptedPlayer(lambda _: "A")], 0
    )
    counts = Counter((each.game, each.seat) for each in played)
    expected = {(name, seat): n for name, n in (("short", 150), ("split", 50)) for seat in (0, 1)}
    assert counts == pytest.approx(expected, abs=4)


def test_opponents_play_each_game_by_its_own_rules():
    assert "random" in list(check_conformance(mixture(DILEMMAS)))[1]


@pytest.mark.parametrize(
    ("games", "weights", "message"),
    [
        ({"a": "ipd", "b": "symbols"}, {}, "a has 2, b has 1"),
        ({"a": "ipd"}, {"a": 0}, "weight 0"),
        ({"alpha": "ipd"}, {"alfa": 1}, "Did you mean alpha"),
        ({"a": 3}, {}, "Give a single game"),
        ({"../a": "ipd"}, {}, "game.games"),
    ],
)
def test_what_cannot_be_mixed_is_refused(games, weights, message):
    with pytest.raises(ConfigError, match=message):
        mixture(games, **weights)


def test_the_files_of_its_games_are_fingerprinted():
    recipe = Recipe(game="mixture", stages=[], settings={"game.games": DILEMMAS})
    found = make_plan(resolve(recipe, "recipe", "smoke")).fingerprints()
    assert {"ipd", "split_no_comm.py"} < {path.rpartition("/")[2] for path in found}


def test_each_game_has_its_own_scale_of_advantages():
    rewards, names = np.array([[0.0, 2], [0, 6], [0, 1000]]), ["small"] * 4 + ["large"] * 2
    episodes = [replace(episode(answer_ids=(5,)), game=name) for name in names]
    stage = GRPO(name="rl", rewards=["payoffs"], group_size=2)
    samples = Rollout(stage, episodes, {"payoffs": rewards}, rewards).samples()
    small = np.array([-1, 1, -3, 3]) / 5**0.5
    assert [each.advantage for each in samples] == pytest.approx([*small, -1, 1])


@pytest.mark.parametrize(
    ("trained", "checked", "expected"),
    [
        (["improved", "improved"], ["no_evidence"], "improved"),
        (["improved", "no_evidence"], ["improved"], "no_evidence"),
        (["improved"], ["worse"], "no_evidence"),
        (["improved", "worse"], [], "worse"),
    ],
)
def test_one_game_cannot_carry_the_verdict(trained, checked, expected):
    games = [{"verdict": e, "trained": own is trained} for own in (trained, checked) for e in own]
    judge(final := {"games": dict(enumerate(games))})
    assert final["verdict"] == expected
