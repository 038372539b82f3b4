"""The game `openenv`, against a small server on loopback."""

import random
import sys
from pathlib import Path

import pytest

from helpers import run_cli, sets
from playtune import TrainingStopped, load_run
from playtune.games import plugins
from playtune.games.conformance import check_conformance
from playtune.games.loading import load_guarded_game
from playtune.games.loop import ScriptedPlayer, play
from servers import Coins


@pytest.fixture(autouse=True)
def impatient(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    module = sys.modules[f"{plugins.load('game', 'openenv').__name__}.server"]
    monkeypatch.setattr(module, "FIRST_WAIT", 0.005)
    monkeypatch.setattr(module, "SECONDS_FOR_A_PLACE", 1)


def played(server, script, seeds=range(12), split="train", **options):
    game = load_guarded_game("openenv", {"url": server.url, **options}, 60)
    return play(game, split, seeds, [ScriptedPlayer(script)], 0)


@pytest.mark.parametrize("capacity", [1, 3, 64])
def test_matches_share_the_servers_capacity_and_do_not_mix(capacity):
    def expected(seed):
        rng = random.Random(3 * seed)
        rng.randrange(10**6)
        return sum(rng.choice([1, -0.5]) for _ in range(3))

    with Coins(capacity, turns=3).running() as server:
        played(server, lambda _: "", [0])
        server.delay = 0.01
        games = played(server, lambda _: " Heads.", [*range(12), 0, 0])
    assert [game.score for game in games] == [expected(game.seed) for game in games]
    assert min(capacity, 2) <= server.busiest <= capacity


def test_the_model_sees_the_fields_that_were_asked_for_and_splits_differ():
    with Coins().running() as server:
        games = played(server, lambda seen: seen[-1]["content"], observation="coin", rules="Call.")
        assert {game.score for game in games} == {2}
        assert games[0].turns[0].messages[0]["content"] == (
            "Call.\nAnswer with one of these alone: heads, tails."
        )
        openings = [
            game.turns[0].messages[1]["content"]
            for split in ("train", "validation", "final")
            for game in played(server, lambda _: "", split=split)
        ]
    assert len(set(openings)) == 36 and "metadata" not in openings[0]


def test_an_invalid_move_is_never_better_than_playing_on():
    with Coins(turns=6).running() as server:
        [quitter] = played(server, lambda _: "sideways", [0])
        assert not quitter.valid and quitter.score <= 6 * -0.5
    with Coins(turns=6, lists=False).running() as server:
        [quitter] = played(server, lambda _: "sideways", [0])
        assert (quitter.valid, quitter.action) == (False, "VALIDATION_ERROR: no such side")
        with pytest.raises(TrainingStopped, match=r"learn to give up\. Set game\.invalid_score"):
            played(server, lambda seen: "heads" if "tails" in seen[-1]["content"] else "tails")


def test_an_exception_in_the_environment_stops_the_run_unless_it_means_a_bad_move():
    with Coins(lists=False).running() as server:
        with pytest.raises(
            TrainingStopped, match=r"(?s)EXECUTION_ERROR.*errors_are_invalid.*'edge'"
        ):
            played(server, lambda _: "edge")
        assert not played(server, lambda _: "edge", errors_are_invalid=True)[0].valid


@pytest.mark.parametrize(
    ("when", "lists"), [("at once", True), ("at once", False), ("later", True)]
)
def test_the_preflight_finds_a_dropped_seed(when, lists, capsys):
    with Coins(drops_seed=when, lists=lists).running() as server:
        assert run_cli("openenv", "--profile", "smoke", *sets(f"game.url={server.url}")) == 3
    assert "drops the seed" in capsys.readouterr().err


def test_a_sound_server_passes_the_conformance_checks():
    with Coins(capacity=1).running() as server:
        game = load_guarded_game("openenv", {"url": server.url.replace("http", "ws") + "/ws"}, 60)
        assert "the moves that it lists are valid" in list(check_conformance(game))


def test_a_server_without_room_is_reported():
    with Coins(capacity=0).running() as server, pytest.raises(TrainingStopped, match="are taken"):
        played(server, lambda _: "heads")


@pytest.mark.slow
def test_a_run_whose_server_dies_resumes_elsewhere_and_ends_the_same(capsys):
    def train(server, out, *more):
        options = sets(f"game.url={server.url}", "export=false", "game.conversation=false")
        return run_cli("openenv", "--profile", "smoke", "--steps", 6, *options, "--out", out, *more)

    with Coins(capacity=32, turns=1).running() as server:
        assert train(server, "whole") == 0
        log = Path("cut/metrics.jsonl")
        server.is_dead = lambda: log.exists() and log.read_bytes().count(b"\n") >= 3
        assert train(server, "cut") == 3
    assert "does not answer" in (shown := capsys.readouterr().err) and "--resume" in shown
    whole, cut = load_run("whole"), load_run("cut")
    assert 0 < len(cut.metrics()) < len(whole.metrics())
    with Coins(capacity=2, turns=1).running() as server:
        assert train(server, "cut", "--resume") == 0
    adapters = [run.path / "adapters/play/adapter_model.safetensors" for run in (whole, cut)]
    assert adapters[0].read_bytes() == adapters[1].read_bytes()
    assert cut.summary["final"] == whole.summary["final"]


@pytest.mark.slow
def test_the_recipe_learns_to_call_the_coin():
    with Coins(capacity=32, turns=1).running() as server:
        options = sets(f"game.url={server.url}", "export=false", "validation_games=0")
        assert run_cli("openenv", "--profile", "smoke", *options, "--out", "run") == 0
    assert load_run("run").verdict == "improved"
