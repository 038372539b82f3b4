"""Tasks of one prompt or a few, where what is held out is the draw."""

import random

import pytest

import playtune
from playtune import GRPO, ConfigError, DatasetGame, Recipe
from playtune.games.loading import load_guarded_game
from playtune.games.loop import ScriptedPlayer, play

ROWS = [{"prompt": [{"role": "user", "content": "Write digits."}], "answer": 0}] * 100
SETTINGS = {"grpo.steps": 25, "grpo.learning_rate": 3e-3, "grpo.mask_truncated": False}
SETTINGS |= {"max_answer_tokens": 8, "export": False}


def digits(completions, **_):
    return [sum(map(str.isdigit, each[0]["content"][:8])) / 8 for each in completions]


def luck(completions, **_):
    return [random.random() for _ in completions]


def trained(out, reward, resume=False, **settings):
    stages = [GRPO(name="solve", rewards=[reward])]
    recipe = Recipe(game=DatasetGame(ROWS, score=reward), stages=stages)
    return playtune.train(
        recipe, profile="smoke", out=out, resume=resume, settings=SETTINGS | settings
    )


def test_a_rising_score_is_an_improvement_on_fresh_samples(tmp_path, capsys):
    run = trained(tmp_path, digits)
    final = run.summary["final"]
    assert run.verdict == "improved" and "fresh samples" in final["reason"]
    assert set(final["required"]) == {"start", "base", "start_greedy", "no_attempt"}
    assert "accuracy" not in final
    starts = run.episodes("final_start")
    assert starts.text.nunique() > 16
    assert set(run.episodes("final_best_of_start").score) == {starts.score.max()}
    capsys.readouterr()
    trained(tmp_path, digits, resume=True)
    assert "have changed" not in capsys.readouterr().out


def test_a_reward_of_pure_luck_proves_nothing(tmp_path):
    run = trained(tmp_path, luck, **{"grpo.steps": 5})
    assert run.verdict == "no_evidence"
    trained_on = {*run.episodes("train_solve").score, *run.episodes("validation").score}
    assert trained_on.isdisjoint(run.episodes().score)


def test_a_reward_that_draws_once_a_call_gives_each_final_game_its_own_draw():
    def one_puzzle(completions, **_):
        return [random.random()] * len(completions)

    game = load_guarded_game(DatasetGame(ROWS, score=one_puzzle), {}, 0)
    ours, theirs, trained_on = (
        [each.score for each in play(game, split, range(20), [ScriptedPlayer(lambda _: "a")], 0)]
        for split in ("final", "final", "train")
    )
    assert ours == theirs and len(set(ours)) == 20 and len(set(trained_on)) == 1


class Nothing:
    def reset(self, **_):
        return None


class Inventing:
    def reset(self, **_):
        return f" Start with {random.randrange(999)}."


def few(count, **columns):
    return [{"prompt": f"Task {n}", **columns} for n in range(count)]


@pytest.mark.parametrize(
    ("rows", "options", "holds_out_draws"),
    [
        (few(1), {}, True),
        (few(3, answer=0) * 9, {}, True),
        (few(1), {"environment_factory": Nothing}, True),
        (few(1), {"environment_factory": Inventing}, False),
        (few(20), {}, False),
        (few(20), {"hold_out": "draws"}, True),
    ],
)
def test_draws_are_held_out_only_where_prompts_cannot_be(rows, options, holds_out_draws):
    game = load_guarded_game(DatasetGame(rows, score=luck, **options), {}, 0)
    assert game.holds_out_draws == game.closed == holds_out_draws
    prompts = {repr(each) for each in game.single.openings("final", 40)}
    assert not holds_out_draws or len(prompts) == len({row["prompt"] for row in rows})


@pytest.mark.parametrize("prompt", ["Add {} and 1.", "Solve the sum in another column."])
def test_a_tiny_quiz_is_refused_because_memorising_it_would_pass(prompt):
    with pytest.raises(ConfigError, match=r"too few .*hold_out=draws"):
        DatasetGame([{"prompt": prompt.format(n), "answer": n + 1} for n in range(3)])


def test_rows_that_differ_only_in_a_seed_keep_their_seeds_apart():
    game = DatasetGame([{"prompt": "Play.", "seed": n} for n in range(200)], score=luck)
    train, final = ({game.match(s, n).row["seed"] for n in range(200)} for s in ("train", "final"))
    assert (len(train), len(final)) == (160, 20) and train.isdisjoint(final)
