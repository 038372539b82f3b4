"""Models behind an OpenAI-compatible server, as players and teachers, and `play --against`."""

import io
import json
import re
from pathlib import Path

import pytest

from helpers import run_cli, sets
from playtune import DatasetGame, load_run
from playtune.games.loading import load_guarded_game
from playtune.games.loop import Decision, play
from playtune.games.served_player import ServedPlayer
from playtune.utils import served
from playtune.utils.files import read_lines
from servers import chat_server

KEY = "a-key-for-the-test"
SMOKE = ("--profile", "smoke")
SUMS = ("--recipe", "dataset", "--data", "sums.jsonl", *SMOKE)


def adding(request):
    """The model `good` adds, `odd` adds only if the sum is odd, and `bad` always says 0."""
    total = sum(map(int, re.findall(r"\d+", request["messages"][-1]["content"])))
    knows = {"good": True, "odd": total % 2, "bad": False}[request["model"]]
    return {"content": str(total * knows), "reasoning_content": "It is not 1."}


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(served.KEY_VARIABLE, KEY)
    monkeypatch.setattr(served, "FIRST_WAIT", 0.001)
    rows = (
        {"prompt": f"Add {n} to {n * n % 97 + 1}.", "answer": n + n * n % 97 + 1}
        for n in range(400)
    )
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with chat_server(adding) as server:
        yield server


def test_eval_plays_each_final_game_once_and_stores_no_key(server, tmp_path):
    assert run_cli("eval", f"{server.url}#odd", *SUMS, "--out", "run") == 0
    games, final = load_run("run").episodes(), load_run("run").summary["final"]
    sums = [
        sum(map(int, re.findall(r"\d+", turns[0]["messages"][0]["content"])))
        for turns in games.turns
    ]
    assert list(games.score) == [total % 2 for total in sums] and len(server.requests) == 32
    assert final["vs"]["best_constant"]["lo"] > 0
    assert {(key, each["temperature"], each["max_tokens"]) for _, key, each in server.requests} == {
        (f"Bearer {KEY}", 0, 40)
    }
    files = [file for file in (tmp_path / "run").rglob("*") if file.is_file()]
    assert "report.html" in [file.name for file in files]
    assert not any(KEY.encode() in file.read_bytes() for file in files)


@pytest.mark.slow
def test_compare_takes_served_models(server, capsys):
    assert run_cli("compare", f"{server.url}#bad", f"{server.url}#good", *SUMS) == 0
    assert re.search(r"#good +\+1\.000 .* improved\n", capsys.readouterr().out)


def test_a_server_that_fails_gives_no_score(server, capsys):
    server.faults = [(401, {}, f"{KEY} is wrong")] * 99
    assert run_cli("eval", f"{server.url}#good", *SUMS, "--out", "run") == 3
    shown = capsys.readouterr().err
    assert "401 [hidden] is wrong" in shown and load_run("run").summary["final"] is None


@pytest.mark.parametrize(("refusals", "status"), [(1, 0), (4, 3)])
def test_refusals_are_reported_and_many_give_no_score(server, capsys, refusals, status):
    server.faults = [(400, {}, "filtered")] * refusals
    assert run_cli("eval", f"{server.url}#good", *SUMS, "--out", "run") == status
    assert re.search(rf"refused {refusals} .*400 filtered", "".join(capsys.readouterr()))
    assert (load_run("run").summary["final"] is None) == bool(status)


def test_a_teachers_games_are_kept_when_its_server_fails(server):
    server.faults = [None] * 40 + [401] * 99
    assert run_cli("traces", *SUMS[1:], "--teacher", f"{server.url}#good", "--out", "t.jsonl") == 3
    assert len(list(read_lines(Path("t.jsonl")))) == 32


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["eval", "{url}"], "after a #"),
        (["eval", "{url}?key=1#m"], "PLAYTUNE_API_KEY"),
        (["eval", "http://me:word@127.0.0.1/v1#m"], "no password"),
        (["eval", "http://#m"], "not a URL"),
        (["quickstart", "--model", "{url}#m"], "cannot be trained"),
        (["calculator", "--set", "sft.teacher={url}#m"], "traces RECIPE"),
    ],
)
def test_misuse_is_refused_before_any_request(server, capsys, arguments, cause):
    assert run_cli(*(each.format(url=server.url) for each in arguments)) == 2
    assert cause in capsys.readouterr().err and not server.requests


def test_a_teachers_best_training_games_become_a_warm_start(server):
    teach = ("traces", "dataset", "--data", "sums.jsonl", *SMOKE, "--tries", 1, "--matches", 400)
    assert run_cli(*teach, "--teacher", f"{server.url}#bad", "--out", "t.jsonl") == 3
    assert run_cli(*teach, "--teacher", f"{server.url}#odd", "--out", "t.jsonl") == 0
    assert run_cli(*teach, "--teacher", f"{server.url}#odd", "--out", "t.jsonl") == 2
    game = load_guarded_game(DatasetGame("sums.jsonl", score="correct"), {}, 0).single
    training = [game.game.match("train", seed).row for seed in range(320)]
    assert {
        each["prompt"][0]["content"]: int(each["completion"][0]["content"])
        for each in read_lines(Path("t.jsonl"))
    } == {row["prompt"]: row["answer"] for row in training if row["answer"] % 2}
    train = ("dataset", "--data", "sums.jsonl", *SMOKE, "--traces", "t.jsonl", "--steps", 0)
    quick = sets("sft.steps=2", "export=false", "final_evaluation=false", "validation_games=0")
    assert run_cli(*train, *quick, "--out", "run") == 0
    assert not load_run("run").summary["warnings"] and len(load_run("run").metrics()) == 2


def test_tool_calls_travel_in_openais_form(server):
    def double(n: int) -> int:
        """Doubles.

        Args:
            n: A number.
        """
        return 2 * n

    def calling(request):
        if (last := request["messages"][-1])["role"] == "tool":
            assert last["tool_call_id"] == request["messages"][-2]["tool_calls"][0]["id"]
            return last["content"]
        name, number = request["tools"][0]["function"]["name"], int(last["content"])
        call = {"name": name, "arguments": json.dumps({"n": number})}
        return {"content": None, "tool_calls": [{"id": "x", "type": "function", "function": call}]}

    server.answer, rows = calling, [{"prompt": str(n), "answer": 2 * n} for n in range(20)]
    game = load_guarded_game(DatasetGame(rows, score="correct", tools=[double]), {}, 0)
    player = ServedPlayer(served.served_model(f"{server.url}#m"))
    assert [each.score for each in play(game, "train", range(4), [player], 0)] == [1] * 4


@pytest.mark.parametrize(
    ("text", "move"),
    [("<think>1</think>2", "2"), ("1</think>\n2", "2"), ("<think>1", ""), (" 2", " 2")],
)
def test_an_answer_is_kept_as_it_was_sent_and_the_game_gets_no_reasoning(server, text, move):
    server.faults = [text]
    player = ServedPlayer(served.served_model(f"{server.url}#m"))
    [turn] = player.answer([Decision([{"role": "user", "content": "?"}], 0)])
    assert (turn.text, turn.move) == (text, move)


def test_the_newer_name_of_the_cap_is_used_if_the_server_asks_for_it(server):
    server.faults = [(400, {}, "Use 'max_completion_tokens' instead.")]
    assert run_cli("ask", f"{server.url}#good", "2 and 3", *SUMS) == 0
    assert server.requests[-1][2]["max_completion_tokens"] == 40


def first_free_cell(request):
    taken = request["messages"][-1]["content"].upper().split()
    return next(cell for cell in "ABCDEFGHI" if cell not in taken)


def test_a_run_trains_against_a_served_model_and_then_plays_a_person(server, monkeypatch, capsys):
    server.answer, name = first_free_cell, f"{server.url}#m"
    options = sets(f"grpo.opponents={name}", "export=false", "final_games=16", "validation_games=0")
    assert run_cli("tictactoe_selfplay", *SMOKE, "--steps", 12, *options, "--out", "run") == 0
    assert f"rollout/score/vs_{name}" in load_run("run").metrics() and server.requests

    def played(against, moves, *more):
        capsys.readouterr()
        monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(moves)))
        assert run_cli("play", "openspiel", "--against", against, *more) == 0
        return re.findall(r"They answer: (.*)", shown := capsys.readouterr().out), shown

    answers, shown = played(name, "GHI")
    assert answers == ["A", "B"] and "You scored 1" in shown
    openings = [turns[0] for turns in load_run("run").episodes().turns]
    judged = next(
        turn["text"] for turn in openings if turn["messages"][-1]["content"] == "Mine theirs"
    )
    assert played("run", "?", "--seat", 1)[0] == [judged]
    assert run_cli("play", "frozen_lake", "--against", "run") == 2
    assert "was trained on openspiel" in capsys.readouterr().err
