"""`bench --race`, and the stock trainer's way of playing a game."""

import pickle
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest

from helpers import read_json, run_cli
from playtune.diagnostics.bench import processes
from playtune.diagnostics.bench.stock_games import StockGames
from playtune.diagnostics.race import runner, tasks
from playtune.diagnostics.race.results import Cost, Finish, race_table, summarise
from playtune.games.loading import load_guarded_game


def finish(seconds, reached, score=0.5, rate=1e-4):
    return Finish(Cost(3, seconds, 100, 10), reached, {3: score}, rate)


def test_the_speedup_is_against_the_soonest_learning_rate():
    stock = [finish(50, False), finish(42, True, rate=3e-4), finish(45, True, 0.9)]
    result = summarise(0.5, 0.1, finish(10, True), finish(20, True), stock)
    assert (result["speedup"], result["stock"]["learning_rate"]) == (4.2, 3e-4)
    assert "Speedup 4.20." in race_table(result)


def test_a_stopped_stock_trainer_gives_a_lower_bound():
    stock = [finish(58, False, 0.4), finish(51, False, 0.2)]
    result = summarise(0.5, 0.1, finish(10, True), finish(20, True), stock)
    assert (result["speedup"], result["stock"]["reached"]) == (5.1, False)
    assert result["stock"]["scores"] == {3: 0.4} and "over 5.10" in race_table(result)


def test_there_is_no_speedup_if_playtune_misses_the_mark():
    result = summarise(0.5, 0.1, finish(10, False), finish(10, False), [finish(11, False)])
    assert result["speedup"] is None and "did not reach" in race_table(result)


def test_a_match_is_one_row_in_which_only_the_answers_are_trained_on(chat):
    game, guess = load_guarded_game("lock", {"dials": 9, "tries": 3}, 0, {}), "1 " * 8 + "1"
    ids, asked = list(chat.answer_ids(guess)), []

    def generate(prompts, *_, **__):
        asked.append(prompts)
        return [ids] * len(prompts), None

    games = StockGames(game)
    trainer = SimpleNamespace(processing_class=chat.tokenizer, _generate_single_turn=generate)
    rows = games([games.prompt(5), games.prompt(5)], trainer)
    [episode, _], row, mask = rows["episodes"], rows["completion_ids"][0], rows["env_mask"][0]
    assert [token for token, kept in zip(row, mask, strict=True) if kept] == 3 * ids
    assert rows["prompt_ids"][0] + row == asked[-1][0] + ids
    assert chat.tokenizer.decode(asked[-1][0]) == chat.render(episode.turns[-1].messages, True)
    assert (games.sampled_tokens, games.decode_steps) == (6 * len(ids), 3 * len(ids))


@pytest.mark.parametrize("name", tasks.TASKS)
def test_each_task_gives_every_trainer_the_same_start_game_and_rewards(name):
    ours, plain = tasks.TASKS[name].prepared({"seed": 3})
    assert ours.stages[0] == plain.stages[0] and ours.stages[0].steps
    assert (ours.game, ours.stages[1].rewards) == (plain.game, plain.stages[1].rewards)
    assert plain.drafts is False and not (plain.stages[1].playouts or plain.stages[1].replay_share)


def test_every_trainer_learns_to_the_mark_and_its_cost_is_counted(tmp_path, monkeypatch):
    def call(settings, scratch, name, *more):
        return resolve_name(name)(*pickle.loads(pickle.dumps(more)))

    sizes = {"grpo.steps": 40, "grpo.eval_every": 2, "grpo.groups": 4, "validation_games": 8}
    own = {"sft.steps": 0, "grpo.learning_rate": 1e-2, "max_answer_tokens": 8, **sizes}
    monkeypatch.setitem(tasks.TASKS, "lock", tasks.Task("symbols", 0.3, own))
    monkeypatch.setattr(processes, "apart", call)
    monkeypatch.setattr(runner, "PEER_LEARNING_RATES", (1e-2, 1e-9))
    monkeypatch.setattr(runner, "CAP", 10**6)  # so that no outcome depends on a time
    monkeypatch.setattr("trl.trainer.utils._ChunkedLogProbFunction", None, raising=False)
    options = "--task", "lock", "--model", "tiny-qwen3", "--json", tmp_path / "race.json"
    assert run_cli("bench", "--race", *options) == 0
    result = read_json(tmp_path / "race.json")["races"]["lock"]
    for row in (result[name] for name in ("ours", "plain", "stock")):
        *earlier, last = row["scores"].values()
        assert row["reached"] and max([result["start"], *earlier]) < result["mark"] <= last
        assert 4 * 32 * row["steps"] < row["sampled_tokens"] <= 8 * 32 * row["steps"]
        assert row["decode_steps"] <= 8 * row["steps"]
    assert [row["reached"] for row in result["stock_by_learning_rate"]] == [True, False]
    assert result["speedup"] == result["stock"]["seconds"] / result["ours"]["seconds"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--race", "--quick"], "--quick does not apply to --race"),
        (["--task", "lock"], "--task needs --race"),
        (["--race", "--mark", "nan"], "--mark takes a score"),
        (["--race", "--seed", "-1"], "seed"),
    ],
)
def test_bad_options_are_refused_by_name(options, message, capsys):
    assert run_cli("bench", *options) == 2
    assert message in capsys.readouterr().err
