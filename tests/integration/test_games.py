"""Whole runs of games that list their moves, with the settings that suit them."""

from pathlib import Path

import pytest

from helpers import on_call, read_json, read_lines, run_cli, sets, terminate
from listing_games import write_game
from playtune.storage.directory import RunDirectory
from robustness import outcome

BRIEF = ["--steps", 2, *sets("export=false", "final_games=16", "validation_games=4")]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def smoke(game, *options, out="run"):
    return run_cli(game, "--profile", "smoke", "--out", out, *options)


def final_of(run="run"):
    return read_json(Path(run, "summary.json"))["final"]


def test_a_games_file_alone_learns_the_best_moves_and_to_write_them(tmp_path):
    assert smoke(write_game(tmp_path, "RaceToSix"), *sets("final_games=256")) == 0
    final, episodes = final_of(), read_lines(Path("run/episodes/final_model.jsonl"))
    assert final["valid_rate"] == 1 and final["vs"]["random_play"]["lo"] > 0
    moves = {turn["messages"][-1]["content"]: turn["text"] for e in episodes for turn in e["turns"]}
    assert [moves[f"The total is {total}."] for total in (1, 2, 4)] == ["2", "1", "2"]
    assert final["prompts_met"] == 6
    assert "training met 6 of its positions" in Path("run/report.html").read_text()
    assert not Path("run/adapters/sft").exists()


def test_a_game_that_lists_nothing_learns_its_format_from_random():
    Path("hidden.py").write_text(
        "from dataclasses import replace\nimport listing_games as listing\n"
        "class Unlisted(listing.Race):\n"
        "    def begin(self): return replace(super().begin(), choices={})\n"
        "class Hidden(listing.RaceToSix):\n"
        "    def match(self, split, seed): return Unlisted(seed % 3)\n"
        "    def opponents(self): return {'random': lambda _, __, rng: rng.choice('12')}\n"
    )
    assert smoke("hidden.py", *sets("export=false", "play.steps=24")) == 0
    assert final_of()["valid_rate"] == 1
    assert "only the moves that `random` makes" in Path("run/training.log").read_text()


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        ("frozen_lake", ["play.updates_per_rollout=2"]),
        ("kuhn_poker", ["play.kl_renew_every=2", "play.groups=8"]),
        ("tictactoe_selfplay", ["play.opponents=second"]),
    ],
)
def test_legal_moves_resume_exactly(recipe, flags):
    options = [*BRIEF, "--steps", 6, *sets("final_evaluation=false", *flags)]
    assert smoke(recipe, *options, out="whole") == 0
    with pytest.MonkeyPatch.context() as patch:
        on_call(patch, RunDirectory, "add_metrics", 3, terminate)
        assert smoke(recipe, *options, out="cut") == 143
    assert run_cli(recipe, "--resume", "--out", "cut") == 0
    assert outcome(Path("cut")) == outcome(Path("whole"))


@pytest.mark.parametrize(
    ("recipe", "metrics"),
    [
        ("openspiel", {"wins", "draws", "losses", "losses_vs_perfect"}),
        ("kuhn_poker", {"wins", "draws", "losses", "exploitability"}),
        ("frozen_lake", {"success", "best_success"}),
    ],
)
def test_each_game_has_its_yardsticks_and_shows_its_expert_as_the_ceiling(recipe, metrics):
    assert smoke(recipe, *BRIEF) == 0
    final = final_of()
    assert final["metrics"].keys() == metrics and "expert" not in final["required"]
    scores = [each["score"] for each in read_lines(Path("run/episodes/final_expert.jsonl"))]
    said = f"The ceiling is expert, which scores {sum(scores) / len(scores):+.3f}."
    assert all(said in Path("run", name).read_text() for name in ("training.log", "report.html"))
    assert "warm start" not in " ".join(final["diagnosis"])


def test_a_model_that_stalls_still_gets_its_verdict(monkeypatch):
    for module in ("models.player", "diagnosis.answers"):
        monkeypatch.setattr(f"playtune.{module}.MOST_TURNS", 20)
    Path("stall.py").write_text(
        "import listing_games as listing\n"
        "class Passing(listing.Pick):\n"
        "    passes = 0\n"
        "    def step(self, moves):\n"
        "        self.passes += 1\n"
        "        if moves[0] == 'fox': return self.begin()\n"
        "        return listing.Step(outcomes={0: listing.Outcome(score=self.passes)})\n"
        "class Stall(listing.Menu):\n"
        "    def match(self, split, seed): return Passing('?', {'fox': 0, 'the': 0})\n"
    )
    flags = sets("play.groups=2", "validation_games=0")
    assert smoke("stall.py", *BRIEF, "--steps", 16, *flags) == 0
    assert final_of()["outgrown"] == 16 and "the model stalls" in final_of()["diagnosis"][0]


def test_a_small_game_that_is_not_closed_is_told_so_before_and_rightly_diagnosed_after(capsys):
    Path("small.py").write_text(
        "import listing_games as listing\nclass Small(listing.RaceToSix):\n    closed = False\n"
    )
    assert run_cli("check", "small.py", "--profile", "smoke") == 0
    assert "declare `closed = True`" in "".join(capsys.readouterr())
    assert smoke("small.py", *BRIEF, "--steps", 1) == 0
    assert run_cli("eval", "run", "--out", "again") == 0
    for run in ("run", "again"):
        assert "Training chose among legal moves" in final_of(run)["diagnosis"][0]


@pytest.mark.parametrize("validation_games", [8, 0])
def test_a_solved_game_ends_early_only_once_free_decoding_solves_it(validation_games):
    Path("easy.py").write_text(
        "import listing_games as listing\n"
        "class Easy(listing.Menu):\n"
        "    def match(self, split, seed): return listing.Pick('?', {'the lazy dog': 1})\n"
        "    def best_score(self): return 1\n"
    )
    flags = ["play.steps=24", "play.groups=32", f"validation_games={validation_games}"]
    assert smoke("easy.py", *sets("export=false", *flags)) == 0
    [stage] = read_json(Path("run/summary.json"))["stages"][-1:]
    assert final_of()["score"]["mean"] == 1 and (stage["steps"] < 24) == bool(validation_games)
