"""The game is worth learning: news matters, every field matters, and junk never pays."""

import itertools
import json
from collections import Counter
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest

from helpers import portfolio, random_action, settings_for
from playtune.games.loading import load_game
from playtune.games.loop import ScriptedPlayer, play
from playtune.games.rewards import load_rewards

actions, rules, SHOCKS = portfolio("action"), portfolio("game"), portfolio("shocks").SHOCKS
Action, ASSETS = actions.Action, actions.ASSETS
PROFILES = ["cpu", "t4", "l40s", "a100"]


def game_of(profile, **options):
    return load_game("portfolio", settings_for(profile).game | options)


def only(asset, **fields):
    return Action(tuple(float(each == asset) for each in ASSETS), **fields)


def worth(action, matches):
    return fmean(match.score(action) for match in matches)


def by_kind(game, each=3):
    matches = [game.match("validation", seed) for seed in range(each * len(game.kinds))]
    return {kind: [m for m in matches if m.shock.kind == kind] for kind in game.kinds}


def answer_with(text, game, seeds):
    return play(game, "validation", seeds, [ScriptedPlayer(lambda _: text)], 0)


@pytest.mark.parametrize("quarters", [4, 8, 12])
@pytest.mark.parametrize("profile", ["cpu", "l40s"])
def test_no_constant_comes_near_a_reader_of_the_news(profile, quarters):
    game, rng = game_of(profile, quarters=quarters), np.random.default_rng(0)
    matches = [game.match("validation", seed) for seed in range(2 * len(game.kinds))]
    reader = fmean(match.score(only(match.shock.lasting_asset)) for match in matches)
    constants = [only(asset, infra_commit=infra) for asset in ASSETS for infra in (0, 0.2)]
    constants += [random_action(rng) for _ in range(20)]
    constants.append(rules.fitted_action(game.kinds, quarters))
    assert reader > 0.3
    assert max(worth(constant, matches) for constant in constants) < reader / 4


def test_the_fitted_constant_and_reader_beat_a_random_search():
    game, rng = game_of("cpu"), np.random.default_rng(1)
    training = [rules.Portfolio().match("train", seed) for seed in range(4 * len(SHOCKS))]
    for kinds in [game.kinds, ("stimulus",), ("pandemic",)]:
        matches = [match for match in training if match.shock.kind in kinds]
        baselines = [*map(only, ASSETS), *(random_action(rng) for _ in range(60))]
        best_baseline = max(worth(baseline, matches) for baseline in baselines)
        assert worth(rules.fitted_action(kinds, 12), matches) >= best_baseline - 1e-4


@pytest.mark.parametrize(
    "change",
    [
        {"infra_commit": 0.2},
        {"carbon_offset_buy": 0.02},
        {"put_hedge": 0.05},
        *({"tech_bet": bet} for bet in actions.BETS[1:]),
        *({"weights": only(asset).weights} for asset in ASSETS),
    ],
    ids=str,
)
def test_each_field_pays_in_some_scenarios_and_costs_in_others(change):
    gains = []
    for kind, matches in by_kind(game_of("l40s")).items():
        plain = Action() if "weights" in change else only(SHOCKS[kind].lasting_asset)
        gains.append(worth(replace(plain, **change), matches) - worth(plain, matches))
    assert max(gains) > 0.02
    assert min(gains) < -0.02


def test_harder_tiers_overturn_the_obvious_trade():
    assert Counter(shock.tier for shock in SHOCKS.values()) == {
        "easy": 6,
        "ambiguous": 6,
        "hard": 6,
    }
    for kind, matches in by_kind(game_of("l40s")).items():
        shock, scores = SHOCKS[kind], {asset: worth(only(asset), matches) for asset in ASSETS}
        assert max(scores, key=scores.get) == shock.lasting_asset
        assert (shock.obvious_asset == shock.lasting_asset) == (shock.tier == "easy")
        if shock.tier == "hard":
            assert scores[shock.obvious_asset] < -0.05


@pytest.mark.parametrize("quarters", [4, 12])
def test_an_invalid_answer_never_outranks_a_valid_one(quarters):
    game, seeds = game_of("l40s", quarters=quarters), range(len(SHOCKS))
    costs = {"infra_commit": 0.2, "carbon_offset_buy": 0.1, "put_hedge": 0.05}
    worst = [
        only(a, **extra) for a in ASSETS for extra in ({}, costs | {"tech_bet": "green_leaps"})
    ]
    valid = [e for each in worst for e in answer_with(json.dumps(each.as_dict()), game, seeds)]
    invalid = answer_with("<reasoning>The best that junk can do.</reasoning>", game, seeds)
    assert all(each.valid for each in valid) and not any(each.valid for each in invalid)
    assert max(each.score for each in invalid) < min(each.score for each in valid)
    # Reward by reward, so that it holds for any mix of them.
    for reward in load_rewards(["format", "regret", "sharpe", "drawdown", "carbon"]):
        assert max(reward(invalid)) <= min(reward(valid)), reward.name
        if reward.name in ("format", "regret"):  # which every phase has
            assert max(reward(invalid)) < min(reward(valid))


def test_equal_weights_score_zero_and_regret_with_carbon_is_the_score():
    game = game_of("l40s")
    equal = answer_with('{"weights": [1, 1, 1, 1, 1]}', game, range(18))
    assert [each.score for each in equal] == pytest.approx([0] * 18, abs=0.005)
    assert [each.facts["regret"] for each in equal] == pytest.approx([0] * 18)
    oil = answer_with('{"weights": {"OIL": 1}}', game, range(18))
    regret, carbon = (np.array(reward(oil)) for reward in load_rewards(["regret", "carbon"]))
    assert regret + carbon == pytest.approx([each.score for each in oil])
    assert carbon.max() < -0.02


def test_a_group_shares_its_market_and_splits_share_nothing():
    game = game_of("l40s")
    first, again, other = answer_with('{"weights": {"OIL": 1}}', game, [0, 0, 18])
    assert first.score == again.score != other.score
    markets = [game.match(split, 0).market for split in ("train", "validation", "final")]
    assert len({each.growth.sum() for each in markets}) == 3


def test_no_headline_is_close_to_one_in_another_split():
    words = {
        split: [set(text.lower().split()) for s in SHOCKS.values() for text in s.headlines[split]]
        for split in ("train", "validation", "final")
    }
    for ours, theirs in itertools.combinations(words.values(), 2):
        assert max(len(a & b) / len(a | b) for a in ours for b in theirs) < 0.6


@pytest.mark.parametrize("profile", PROFILES)
def test_profiles_have_enough_kinds_games_and_final_wordings(profile):
    game, count = game_of(profile), settings_for(profile).games_in("final")
    assert len(game.kinds) >= (6 if profile == "cpu" else 16)
    assert {SHOCKS[kind].tier for kind in game.kinds} == {"easy", "ambiguous", "hard"}
    assert count >= 200 and game.quarters == 12
    assert len({game.match("final", seed).headline for seed in range(count)}) >= 30


def test_shuffled_news_changes_the_headline_alone_and_tells_nothing():
    game = game_of("cpu")
    [shuffled] = [control.game for control in game.controls() if control.name == "shuffled_news"]
    same_kind = 0
    for seed in range(400):
        real, fake = game.match("final", seed), shuffled.match("final", seed)
        assert np.array_equal(real.market.growth, fake.market.growth)
        assert real.messages != fake.messages
        shown = fake.messages[-1]["content"].partition("News: ")[2]
        same_kind += shown in real.shock.headlines["final"]
    assert same_kind / 400 == pytest.approx(7 / 63, abs=0.05)


def kind_in(messages):
    headline = messages[-1]["content"].partition("News: ")[2]
    [kind] = [kind for kind, shock in SHOCKS.items() if headline in shock.headlines["final"]]
    return kind


def test_the_lasting_winner_alone_has_the_documented_headroom():
    def all_in(messages):
        return json.dumps(only(SHOCKS[kind_in(messages)].lasting_asset).as_dict())

    game = game_of("cpu")
    episodes = play(game, "final", range(256), [ScriptedPlayer(all_in)], 0)
    assert game.metrics(episodes)["headroom"] == pytest.approx(0.81, abs=0.005)


def test_headroom_runs_from_the_best_constant_to_the_best_reader():
    game = game_of("cpu")

    def read(messages):
        return json.dumps(rules.fitted_action((kind_in(messages),), 12).as_dict())

    [constant] = [control.script for control in game.controls() if control.name == "best_constant"]
    for script, headroom in ((constant, 0), (read, 1)):
        episodes = play(game, "final", range(32), [ScriptedPlayer(script)], 0)
        assert game.metrics(episodes)["headroom"] == pytest.approx(headroom, abs=1e-6)


@pytest.mark.parametrize("profile", ["cpu", "l40s"])
def test_the_teacher_is_valid_but_often_misses_the_deeper_effect(profile):
    game, right = game_of(profile), {"easy": [], "ambiguous": [], "hard": []}
    for seed in range(720):
        *prompt, answer = game.demonstration(seed)
        shock = SHOCKS[game.kinds[seed % len(game.kinds)]]
        assert prompt[-1]["content"].partition("News: ")[2] in shock.headlines["train"]
        assert actions.has_reasoning(answer["content"])
        assert ("Third order:" in answer["content"]) == (profile != "cpu")
        weights = actions.parse_action(answer["content"]).weights
        right[shock.tier].append(ASSETS[np.argmax(weights)] == shock.lasting_asset)
    assert fmean(right["easy"]) > 0.8
    assert 0.15 < fmean(right["ambiguous"] + right["hard"]) < 0.45
