"""A user's game with a fault in it, and odd answers against ours."""

import json

import pytest

from faulty_games import write_game
from helpers import read_json, run_cli
from playtune.games import plugins
from playtune.games.conformance import fuzz
from playtune.games.loading import load_guarded_game
from playtune.games.loop import ScriptedPlayer, play
from playtune.games.rewards import load_rewards
from playtune.utils.errors import PlaytuneError, TrainingStopped


def use_everything(path, timeout=0):
    game = load_guarded_game(path, {}, timeout)
    game.demonstration(0)
    for control in game.single.controls():
        play(game, "final", [0], [ScriptedPlayer(control.script)], 0)
    episodes = play(game, "train", [0], [ScriptedPlayer(lambda _: "my move")], 0)
    return episodes[0], game.metrics(episodes)


def test_numpy_values_are_ordinary_results(tmp_path):
    played, metrics = use_everything(write_game(tmp_path))
    assert json.dumps([played.score, played.valid, metrics]) == '[2.0, true, {"count": 1.0}]'


@pytest.mark.parametrize(
    ("part", "code", "message"),
    [
        ("step", "end(score=1 / (moves[0] == 'a'))", r"(?s)line 7: ZeroDivisionError.*'my move'"),
        ("step", "sys.exit(0)", "line 7: SystemExit"),
        ("step", "end(score=float('nan'))", r"(?s)gave the score nan.*answer was: 'a'"),
        ("step", "end(score='1')", "gave the score '1'"),
        ("step", "end(score=1, facts={'lazy': (x for x in '')})", "generator"),
        ("step", "Step(outcomes={0: 1.0})", "ended with 1.0, not an Outcome"),
        ("step", "Step(outcomes={1: Outcome(score=1)})", r"each of the seats \[0\]"),
        ("step", "None", "returned None, not a Step"),
        ("step", "Step({0: ASK})", "has not ended a match after 10,000 steps"),
        ("begin", "Step({0: 'Your move?'})", "gave 'Your move.', not a list"),
        ("begin", "Step(ASK)", "not a Step with observations by seat"),
        ("begin", "Step({0: [{'role': 'User', 'content': '?'}]})", 'with a "role"'),
        ("begin", "end(score=1)", "before its first move"),
        ("controls", "[Control('class', str, game=Mine)]", "with a script or a game"),
        ("setup", "{}['rules']", "line 9: KeyError"),
        ("match", "Round", "not a Match"),
        ("demonstration", "'12'", "gave '12', not a list"),
        ("controls", "[Control('fixed', lambda _: 3)]", "answered 3, not text"),
        ("controls", "[Control('base', str)]", "a plain, unique name"),
        ("controls", "[Control('../up', str)]", "a plain, unique name"),
        ("controls", "[Control('idle')]", "with a script or a game"),
        ("metrics", "{'count': episodes[1]}", "line 13: IndexError"),
    ],
)
def test_a_fault_names_the_file_the_line_and_the_answer(tmp_path, part, code, message):
    with pytest.raises(PlaytuneError, match=message) as failure:
        use_everything(write_game(tmp_path, **{part: code}))
    assert str(tmp_path / "mine.py") in str(failure.value)


def test_a_game_that_hangs_stops_the_run_and_says_where(tmp_path, capsys):
    game = write_game(tmp_path, step="time.sleep(600)")
    (tmp_path / "recipe.py").write_text(
        "from playtune import GRPO, Recipe\n"
        f"recipe = Recipe(game={game!r}, stages=[GRPO(name='rl', rewards=['format'])])"
    )
    options = ["--profile", "smoke", "--set", "code_timeout=1", "--out", tmp_path / "run"]
    assert run_cli(tmp_path / "recipe.py", *options) == 3
    assert "mine.py, line 7: still running after 1 s" in capsys.readouterr().err
    assert "The answer was" in read_json(tmp_path / "run/summary.json")["reason"]


def test_no_odd_answer_breaks_the_bundled_game_or_rewards():
    game = load_guarded_game("portfolio", {}, timeout=0)
    rewards = sorted(plugins.bundled("reward").keys() - {"correct", "judge", "passes_tests"})
    episodes = fuzz(game, load_rewards(rewards), seed=0, count=1500)
    assert 300 < sum(each.valid for each in episodes) < 1200
    assert len({each.action[:20] for each in episodes if not each.valid}) >= 8


def test_fuzzing_finds_a_parser_that_trusts_isdigit(tmp_path):
    step = "end(score=int(moves[0]) % 2 if moves[0].isdigit() else 0)"
    with pytest.raises(TrainingStopped, match="line 7: ValueError"):
        fuzz(load_guarded_game(write_game(tmp_path, step=step), {}, 0), [], seed=0, count=1500)
