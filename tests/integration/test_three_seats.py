"""A game of three players, through training, resuming, evaluation and the export."""

from pathlib import Path

import pytest

import playtune
from helpers import ROOT, on_call, read_lines, run_cli, sets, terminate
from playtune.storage.directory import RunDirectory
from robustness import outcome
from three_seats import WORDS

GAME = str(ROOT / "tests/support/three_seats.py")
RECIPE = f"""
from playtune import GRPO, SFT, Recipe

recipe = Recipe(game={GAME!r}, stages=[SFT(), GRPO(name="play", rewards=["payoffs"])])
"""
SMALL = sets("max_answer_tokens=4", "validation_games=6", "final_games=12", "export=false")
SMALL += sets("sft.steps=40", "sft.learning_rate=3e-3")
SMALL += sets("play.steps=12", "play.group_size=16", "play.learning_rate=2e-3")


@pytest.fixture(autouse=True)
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("three.py").write_text(RECIPE)


def train(out, *options):
    return run_cli("three.py", "--profile", "smoke", "--out", out, *SMALL, *options)


def final_answers(run):
    games = read_lines(Path(run, "episodes/final_model.jsonl"))
    return {(each["seat"], each["action"]) for each in games}


def test_each_seat_learns_its_own_word_and_keeps_its_adapter(monkeypatch):
    """One adapter could not, since the seats see the same."""
    own = sets("play.opponents=second")
    assert train("whole", *own) == 0
    assert final_answers("whole") == set(enumerate(WORDS))

    with monkeypatch.context() as patch:
        on_call(patch, RunDirectory, "add_metrics", 43, terminate)
        assert train("cut", *own) == 143
    assert train("cut", "--resume") == 0
    assert outcome(Path("cut")) == outcome(Path("whole"))

    assert run_cli("eval", "whole", "--out", "again") == 0
    assert final_answers("again") == set(enumerate(WORDS))

    assert run_cli("export", "whole", "--seat", 2) == 0
    assert run_cli("eval", "whole/final_merged.seat2", "--out", "third") == 0
    assert {word for _, word in final_answers("third")} == {"blue"}
    assert run_cli("export", "whole", "--seat", 3) == 2


@pytest.mark.parametrize(
    ("flags", "learners"),
    [(["play.opponents=pool,random", "play.estimator=seat"], 1), (["play.critic=true"], 3)],
)
def test_one_adapter_learns_in_each_seat_that_it_plays(flags, learners):
    assert train("run", "--steps", 3, *sets("play.groups=6", *flags)) == 0
    last = playtune.load_run("run").metrics().iloc[-1]
    assert last["data/attempted/episodes"] == 6 * 16 * learners and last["train/update_norm"] > 0


def test_alignment_is_for_two(capsys):
    assert train("run", *sets("play.estimator=aligned")) == 2
    assert "needs a game of two seats" in capsys.readouterr().err


def test_a_person_plays_one_seat_and_scripts_the_others(monkeypatch, capsys):
    monkeypatch.setattr("builtins.input", lambda _: "blue")
    assert run_cli("play", GAME, "--seat", 2) == 0
    shown = capsys.readouterr().out
    assert "You scored 1" in shown and "Seat 0 scored" in shown and "Seat 1 scored" in shown
    monkeypatch.setattr("builtins.input", lambda _: "pink")
    assert run_cli("play", GAME) == 0
    assert "You scored 0, with an invalid move" in capsys.readouterr().out


def test_a_recipes_game_cannot_be_replaced_by_a_setting(capsys):
    assert run_cli("three.py", "--set", "game=ipd", "--profile", "smoke") == 2
    assert "A recipe names its game" in capsys.readouterr().err


def test_the_game_trains_without_a_recipe():
    assert run_cli(GAME, "--profile", "smoke", "--steps", 2, "--set", "export=false") == 0
