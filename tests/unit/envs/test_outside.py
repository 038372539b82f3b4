"""TextArena and reasoning-gym, against the libraries themselves."""

import random

import pytest
import reasoning_gym
import textarena

from outside import evaluated, module
from playtune import ConfigError
from playtune.games.conformance import check_conformance
from playtune.games.loading import load_game, load_guarded_game
from playtune.games.loop import ScriptedPlayer, play


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(("textarena", {"id": e}) for e in ("TicTacToe-v0", "2048-v0-3x3", "Snake-v0-train")),
        *(("reasoning_gym", {"task": e}) for e in ("chain_sum", "pool_matrix", "spiral_matrix")),
    ],
)
def test_they_conform_and_leave_the_global_generator_alone(name, options):
    game, before = load_guarded_game(name, options, 60), random.getstate()
    assert len(list(check_conformance(game))) >= 2
    assert random.getstate() == before


def test_a_match_is_textarenas_own_with_the_last_move_named():
    match = load_game("textarena", {}).match("train", 0)
    theirs, step = textarena.make("TicTacToe-v0-train"), match.begin()
    theirs.reset(num_players=2)
    for cell in (0, 3, 1, 4, 2):
        seat, shown = theirs.get_observation()
        assert step.observations == {seat: [{"role": "user", "content": shown.strip()}]}
        theirs.step(f"[{cell}]")
        step = match.step({seat: f"Not [8]. I play [{cell}]"})
    assert {seat: each.score for seat, each in step.outcomes.items()} == theirs.close()[0]


def test_an_opponent_never_hears_the_reasoning():
    players = [ScriptedPlayer(lambda _: "My secret is a king. [check]")] * 2
    played = play(load_game("textarena", {"id": "KuhnPoker-v0"}), "train", [0], players, 0)
    assert all(each.valid for each in played)
    assert "secret" not in repr([turn.messages for each in played for turn in each.turns])


def test_the_random_opponent_takes_each_free_cell_about_equally():
    game = load_game("textarena", {})
    match = game.match("train", 0)
    match.begin(), match.step({0: "[4]"})
    moves = [game.opponents()["random"](match, 1, random.Random(seed)) for seed in range(400)]
    assert all(30 < moves.count(f"[{cell}]") < 75 for cell in (0, 1, 2, 3, 5, 6, 7, 8))


@pytest.mark.parametrize(
    ("name", "moves", "choices"),
    [
        ("TicTacToe-v0", ["[4]", "[0]"], [f"[{cell}]" for cell in (1, 2, 3, 5, 6, 7, 8)]),
        ("KuhnPoker-v0", [], ["[check]", "[bet]"]),
        ("KuhnPoker-v0", ["[bet]"], ["[fold]", "[call]"]),
        ("Nim-v0", [], []),
    ],
)
def test_a_game_has_the_choices_that_its_latest_list_names(name, moves, choices):
    match = load_game("textarena", {"id": name}).match("train", 0)
    step = match.begin()
    for move in moves:
        step = match.step(dict.fromkeys(step.observations, move))
    assert [move for own in step.choices.values() for move in own] == choices


def test_no_question_is_in_two_splits_and_only_a_full_score_counts():
    game = load_game("reasoning_gym", {"options": {"max_terms": 2, "max_digits": 1}})
    splits = [
        {game.match(split, seed).entry["question"] for seed in range(300)}
        for split in ("train", "validation", "final")
    ]
    assert sum(map(len, splits)) == len(set().union(*splits)) > 150
    task = game.match("final", 0)
    right = task.entry["answer"]
    outcomes = [
        task.step({0: f"<answer>{e}</answer>"}).outcomes[0] for e in (right, f"{right}0", "")
    ]
    assert [(each.score, each.valid) for each in outcomes] == [(1, True), (0, True), (0, False)]


def test_no_answer_is_run_as_python(monkeypatch):
    exact = module("reasoning_gym", "working").BY_EXACT_MATCH
    assert not any(evaluated(load_game("reasoning_gym", {"task": each})) for each in exact)
    with pytest.raises(ConfigError, match="as Python"):
        load_game("reasoning_gym", {"task": "countdown"})
    monkeypatch.setattr(module("reasoning_gym", "game"), "BY_EXACT_MATCH", ())
    assert evaluated(load_game("reasoning_gym", {"task": "spiral_matrix"}))  # so the check can fail


def test_the_listed_choices_exist_and_others_are_refused():
    assert set(module("reasoning_gym", "working").CHOICES) < set(reasoning_gym.factory.DATASETS)
    for name, options, message in (
        ("textarena", {"id": "Wordle-v0"}, "needs the network"),
        ("textarena", {"id": "TicTacToe"}, "Did you mean TicTacToe-v0"),
        ("reasoning_gym", {"options": {"terms": 2}}, "It has .*max_terms"),
    ):
        with pytest.raises(ConfigError, match=message):
            load_game(name, options)
