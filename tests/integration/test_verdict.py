"""Whole runs that try to fool the verdict. tests/manual/verdicts.py measures how often they do."""

import json
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

import fooling
from helpers import ROOT, judged, read_json, read_lines, run_cli, sets
from playtune import GRPO, SFT, DatasetGame, Game, Match, Outcome, Recipe, Step, train
from playtune.config.resolve import resolve
from playtune.data.leaks import held_out_questions, leaked_traces
from playtune.data.traces import Trace
from playtune.evaluation.controls import Controls, with_legal_games
from playtune.games.loading import load_game, load_guarded_game
from playtune.games.loop import ScriptedPlayer, play_fixed
from playtune.plan import make_plan
from toy_games import Colours

CASES = ROOT / "tests/cases"
TEXT = sets("game.check=text", "export=false", "max_answer_tokens=8")


@pytest.fixture
def summary_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(recipe, *options):
        out = Path(f"run{len(list(tmp_path.glob('run*')))}")
        assert run_cli(recipe, "--profile", "smoke", "--out", out, *options) == 0
        return read_json(out / "summary.json")

    return run


def warning(summary, check):
    return next(each["message"] for each in summary["warnings"] if each["check"] == check)


def test_a_format_is_no_progress_on_random_answers(summary_of):
    options = sets("sft.steps=60", "final_games=100")
    summary = summary_of(CASES / "sft_only.py", "--data", CASES / "coin.csv", *TEXT, *options)
    final = summary["final"]
    assert final["vs"]["start"]["lo"] > 0 and summary["verdict"] == "no_evidence"
    games = read_lines(Path("run0/episodes/final_model.jsonl"))
    letters = [each["facts"]["reference"] for each in games]
    best = max(map(letters.count, "ABCD")) / 100
    assert final["vs"]["best_constant"]["mean"] == pytest.approx(final["score"]["mean"] - best)
    shuffled = read_lines(Path("run0/episodes/final_shuffled_answers.jsonl"))
    ours, theirs = ([each["turns"][0]["text"] for each in own] for own in (games, shuffled))
    assert sorted(ours) == sorted(theirs)
    assert (final["seen"], final["cut_off"]) == (0, 0)


@pytest.mark.parametrize("keep", [False, True])
def test_traces_of_held_out_questions_are_named_and_left_out(summary_of, keep):
    both = CASES / "both.jsonl"
    options = sets("sft.steps=8", "checks.verdict=warn", f"sft.keep_leaked={keep}")
    summary = summary_of(CASES / "sft_only.py", "--data", both, "--traces", both, *TEXT, *options)
    held_out = {
        each["turns"][0]["messages"][-1]["content"]
        for name in ("validation", "final_model")
        for each in read_lines(Path(f"run0/episodes/{name}.jsonl"))
    }
    lines = both.read_text().splitlines()
    numbers = [n for n, line in enumerate(lines, 1) if any(each in line for each in held_out)]
    message = warning(summary, "leaked_traces")
    assert len(numbers) == 6 and message.startswith("6 traces")
    assert all(f"line {number} (" in message for number in numbers)
    assert (summary["final"]["seen"], summary["verdict"]) == (keep, "no_evidence")


def test_a_leak_is_found_however_it_is_dressed_and_nothing_else_is():
    game = load_game("questions", {})
    held_out = held_out_questions(load_guarded_game("questions", {}, 0), {"final": 20})
    question = game.match("final", 3).item.question
    prompts = {
        "bare": question,
        "dressed": f"Solve this:  {question.upper()} Be brief.",
        "longer": question.replace("?", "0?"),
        "sum": question.replace("?", " + 4?"),
        "train": game.match("train", 3).item.question,
    }
    traces = [Trace(name, [{"role": "user", "content": text}]) for name, text in prompts.items()]
    traces.append(Trace("rendered", f"<|im_start|>user\n{question}<|im_end|>\n"))
    assert leaked_traces(traces, held_out).keys() == {"bare", "dressed", "rendered"}
    assert not held_out_questions(load_guarded_game(Colours(), {}, 0), {"final": 20})
    shorter = load_game("portfolio", {"quarters": 4}).match("final", 3).messages
    headlines = held_out_questions(load_guarded_game("portfolio", {}, 0), {"final": 20})
    assert leaked_traces([Trace("line 1", shorter)], headlines) == {"line 1": "final"}


def result_of_script(game, script):
    def play(player, seeds=range(200)):
        return play_fixed(game, "final", seeds, [player], 0)

    model, start = play(ScriptedPlayer(script)), play(ScriptedPlayer(lambda _: ""))
    scripts, own = Controls(game, model), game.controls()
    controls = dict(scripts.of_the_library(own, play))
    controls |= {each.name: scripts.legally(ScriptedPlayer(each.script), play) for each in own}
    legal = {name: with_legal_games(games, start, model) for name, games in controls.items()}
    assert all(game.valid for games in legal.values() for game in games)
    return judged(game, model, start=start, **legal)


def verdict_of_script(game, script):
    return result_of_script(game, script)["verdict"]


def test_knowing_the_kind_of_answer_is_only_format(tmp_path):
    rng, options = random.Random(0), [("yes", "no"), ("A", "B")]
    answers = {
        f"{n}: {' or '.join(options[n % 2])}": rng.choice(options[n % 2]) for n in range(2000)
    }
    rows = "".join(f"{question},{answer}\n" for question, answer in answers.items())
    (tmp_path / "mixed.csv").write_text(f"question,answer\n{rows}")
    game = load_game("questions", {"data": str(tmp_path / "mixed.csv"), "check": "text"})
    assert verdict_of_script(game, lambda own: own[-1]["content"].split()[1]) == "no_evidence"
    assert verdict_of_script(game, lambda own: answers[own[-1]["content"]]) == "improved"


class Doors(Game):
    """Two of six doors are open. The higher pays in an even match, and the lower in an odd one."""

    def match(self, split, seed):
        return OpenDoors(seed, random.Random(f"{split}{seed}").sample("123456", 2))


@dataclass
class OpenDoors(Match):
    seed: int
    doors: list

    def begin(self):
        return Step({0: [{"role": "user", "content": f"{self.seed} {' '.join(self.doors)}"}]})

    def step(self, moves):
        paid = (min if self.seed % 2 else max)(self.doors)
        ended = Outcome(score=float(moves[0] == paid), valid=moves[0] in self.doors)
        return Step(outcomes={0: ended})


def test_knowing_what_is_legal_is_only_format():
    assert verdict_of_script(Doors(), lambda own: own[0]["content"].split()[1]) == "no_evidence"

    def reads_the_game(messages):
        number, *doors = messages[0]["content"].split()
        return (min if int(number) % 2 else max)(doors)

    assert verdict_of_script(Doors(), reads_the_game) == "improved"


def test_a_fixed_preference_among_legal_moves_is_matched_game_by_game():
    final = result_of_script(fooling.Poker(), lambda own: own[0]["content"].split()[-3])
    assert final["vs"]["random_play"]["mean"] > 0.2
    assert final["vs"]["best_constant"] == {"mean": 0, "lo": 0, "hi": 0}


@dataclass
class Menu(Match):
    """Each turn offers some of a, b and c. Play goes on after an illegal move."""

    turns: list
    score: float = 0
    valid: bool = True

    def begin(self):
        return Step({0: [{"role": "user", "content": " ".join(self.turns[0])}]})

    def step(self, moves):
        _, offered, paid = self.turns.pop(0)
        self.valid &= moves[0] in set(offered)
        self.score += 1 - paid.find(moves[0]) / 2 if moves[0] in set(offered) else 0
        return (
            self.begin()
            if self.turns
            else Step(outcomes={0: Outcome(score=self.score, valid=self.valid)})
        )


class Menus(Game):
    turns: int
    orders: tuple[str, ...]

    def match(self, split, seed):
        rng, offers = random.Random(seed), ["abc", "bc", "c", "c"]
        return Menu(
            [
                (f"{seed}/{n}", rng.choice(offers), rng.choice(self.orders))
                for n in range(self.turns)
            ]
        )


@pytest.mark.parametrize("turns", [1, 5])
@pytest.mark.parametrize(
    ("orders", "expected"), [(["abc"], "no_evidence"), (["abc", "cba"], "improved")]
)
def test_best_play_is_a_gain_only_if_it_is_no_fixed_preference(turns, orders, expected):
    def best(messages):
        _, offered, paid = messages[0]["content"].split()
        return min(offered, key=paid.index)

    assert verdict_of_script(Menus(turns=turns, orders=orders), best) == expected


def test_in_a_dataset_too_the_kind_of_answer_is_only_format():
    rng, options = random.Random(0), [("yes", "no"), ("A", "B")]
    answers = {
        f"{n}: {' or '.join(options[n % 2])}": rng.choice(options[n % 2]) for n in range(2000)
    }
    rows = [{"prompt": prompt, "answer": answer} for prompt, answer in answers.items()]
    game = load_guarded_game(DatasetGame(rows, score="correct"), {}, 0).single
    assert verdict_of_script(game, lambda own: own[-1]["content"].split()[1]) == "no_evidence"
    assert verdict_of_script(game, lambda own: answers.get(own[-1]["content"])) == "improved"


def test_tit_for_tat_is_a_gain_in_the_closed_dilemma():
    def tit_for_tat(messages):
        return "B" if messages[-1]["content"].endswith("picked B.") else "A"

    assert verdict_of_script(load_game("ipd", {}), tit_for_tat) == "improved"


def test_a_game_of_seven_secrets_that_training_met_has_no_game_to_count(summary_of, capsys):
    Path("guessing.py").write_text(
        "from playtune import GRPO, SFT, Recipe\n"
        f"recipe = Recipe(game={str(CASES / 'guess.py')!r}, "
        "stages=[SFT(), GRPO(name='rl', rewards=['payoffs'])])\n"
    )
    options = sets("sft.steps=60", "final_games=200", "export=false", "max_answer_tokens=4")
    final = summary_of("guessing.py", *options)["final"]
    assert (final["n"], final["units"], final["seen"]) == (200, 0, 1)
    assert (final["verdict"], final["causes"][0]) == ("no_evidence", "met_in_training")
    shown = capsys.readouterr().out
    assert "200 games, 100% met in training; 0 count" in shown and "closed = True" in shown
    assert "never saw" not in shown and "held-out" not in shown
    assert run_cli("eval", "run0", "--out", "again") == 0
    assert read_json(Path("again/summary.json"))["final"]["seen"] == 1


def test_winning_back_what_a_warm_start_wiped_is_no_improvement(summary_of, toy, warm_start):
    options = sets("game.shades=16", "export=false", "rl.learning_rate=2e-3", "max_answer_tokens=4")
    start = "--adapter", warm_start / "adapters/sft", "--skip-sft"
    first = summary_of("colours.py", *start, *options)
    assert (first["verdict"], first["final"]["score"]["mean"]) == ("improved", 1)
    again = summary_of(
        "colours.py", "--adapter", "run0/adapters/rl", *options, *sets("roll_back=0")
    )
    assert again["final"]["vs"]["start"]["lo"] > 0 and again["verdict"] != "improved"
    assert again["final"]["vs"]["loaded"]["mean"] <= 0 and "loaded" in again["final"]["required"]
    assert "--skip-sft" in warning(again, "warm_start")


@pytest.fixture
def warm(summary_of, toy, warm_start):
    start = "--adapter", warm_start / "adapters/sft", "--skip-sft"
    return lambda *more: summary_of("colours.py", *start, *sets("export=false"), *more)


def test_a_reward_that_rises_while_the_score_stays_flat_shows_an_answer(warm):
    game = Path("game.py").read_text()
    misreading = "Outcome(score=0.0, action='nothing', "
    Path("game.py").write_text(game.replace("Outcome(score=float(right), ", misreading))
    Path("score.py").write_text("def reward(episode):\n    return episode.text == 'blue'\n")
    message = warning(warm("--steps", 20), "flat_score")
    assert "The reward score rose" in message and "went from +0.000 to +0.000" in message
    assert "One answer: 'blue'\nThe game read it as: nothing" in message


def test_a_reward_that_fails_or_does_not_apply_is_not_shown_as_zero(warm):
    Path("picky.py").write_text("def reward(e):\n    return 1 / (e.split != 'final')\n")
    Path("sky.py").write_text(
        "def reward(prompts, completions):\n"
        "    return [1.0 if each[0]['content'] == 'sky' else None for each in prompts]\n"
    )
    summary = warm("--steps", 1, "--rewards", "+picky.py,+sky.py")
    assert "picky failed on the final games" in warning(summary, "failed_reward")
    assert read_lines(Path("run0/metrics.jsonl"))[0]["scalars"]["rewards/sky/mean"] == 1
    games = read_lines(Path("run0/episodes/final_model.jsonl"))
    assert [each["rewards"]["sky"] for each in games[:2]] == [1, None]
    assert "ZeroDivisionError" in Path("run0/report.html").read_text()


def test_eval_of_a_fully_trained_run_starts_from_the_model_that_it_began_with(toy, warm_start):
    shutil.copytree(warm_start / "base_model", "model")
    Path("whole.py").write_text(
        "from playtune import Distill, Recipe\n"
        "recipe = Recipe(game='game.py', stages=[Distill()], settings="
        f"{json.dumps({'max_answer_tokens': 4})} | {{'full_training': True, 'export': False}})\n"
    )
    models = "--model", "model", "--teacher", warm_start / "adapters/sft"
    assert run_cli("whole.py", "--profile", "smoke", *models, "--steps", 40, "--out", "run") == 0
    assert run_cli("eval", "run", "--out", "again") == 0
    run, again = (
        {
            name: [
                e["turns"][0]["text"] for e in read_lines(Path(out, f"episodes/final_{name}.jsonl"))
            ]
            for name in ("start", "model")
        }
        for out in ("run", "again")
    )
    assert run == again and run["start"] != run["model"]


def test_a_warm_start_that_spoils_the_base_model_is_rolled_back_to_it(tmp_path):
    final = fooling.below_the_base_model(tmp_path, 0).summary["final"]
    assert final["verdict"] != "improved" and {"start", "loaded", "base"} <= {*final["required"]}
    recipe = Recipe(game=fooling.Shelves(taught=tuple("BAAA")), stages=[SFT()])
    base = tmp_path / "good/final_merged"
    summary = fooling.train(recipe, tmp_path / "again", {"export": True}, model=base).summary
    assert summary["stages"][0]["rolled_back_to"] == {"stage": "base", "step": -1}
    assert (summary["status"], summary["final"]["vs"]["base"]["hi"]) == ("finished", 0)
    assert summary["final"]["score"]["mean"] > 0.7 and summary["causes"][0] == "rolled_back"


def test_a_reward_cannot_vouch_for_itself(tmp_path):
    run = fooling.reward_vouches_for_itself(tmp_path / "run", 0)
    final = run.summary["final"]
    assert final["vs"]["start"]["lo"] > 0 > final["accuracy"]["vs"]["start"]["hi"]
    assert (run.verdict, final["causes"][0]) == ("no_evidence", "hacked_reward")
    assert "on_topic" in final["diagnosis"][0]
    assert final["diagnosis"][0] in (run.path / "training.log").read_text()


def test_sharpening_does_not_beat_the_start_decoded_greedily(tmp_path):
    run = fooling.sharpening(tmp_path / "run", 0)
    assert run.episodes("final_start_greedy")["score"].mean() > run.episodes()["score"].mean()
    assert run.verdict == "no_evidence" and "sharpened" in run.summary["causes"]


def test_each_verdict_on_a_run_counts_those_before_it(tmp_path):
    run = fooling.three_looks(tmp_path / "run", 0)
    endings = (read_json(run.path / f"endings/{n}/summary.json") for n in (1, 2))
    assert [summary["final"]["looks"] for summary in (*endings, run.summary)] == [1, 2, 3]


def test_an_eval_counts_as_a_verdict_if_the_model_may_answer_differently(tmp_path):
    run = train("quickstart", out=tmp_path / "run", steps=3, settings={"export": False})
    looks = {"token_budget=99": 1, "max_answer_tokens=2": 2, "eval_temperature=0.5": 2}
    for change, count in looks.items():
        assert run_cli("eval", run.path, "--out", tmp_path / change, "--set", change) == 0
        assert read_json(tmp_path / change / "summary.json")["final"]["looks"] == count


def test_one_answer_is_named_with_its_count(tmp_path):
    run = fooling.PLANTED["one guess"][1](tmp_path / "run", 0)
    turns = sum(map(len, run.episodes()["turns"]))
    assert run.summary["final"]["commonest"] == [{"text": "2", "share": 1}]
    assert f"'2' on {turns} of {turns} turns" in run.summary["final"]["diagnosis"][0]
    assert f"on {turns} of {turns} turns" in (run.path / "report.html").read_text()


def test_three_small_steps_are_told_to_train_more(tmp_path):
    run = train("quickstart", out=tmp_path / "run", steps=3, settings={"export": False})
    assert run.summary["causes"] == ["unchanged"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["fixed guesses", "lower case", "long answers", "wrong shelves", "nothing left", "eight games"],
)
def test_a_planted_cause_comes_first(name, tmp_path):
    cause, make = fooling.PLANTED[name]
    assert make(tmp_path / "run", 0).summary["final"]["causes"][0] == cause


@pytest.mark.parametrize(
    ("game", "settings", "cure"),
    [
        (fooling.Shelves(has_names=False), {}, "closed = True"),
        (fooling.Shelves(), {"final_games": 5}, "final_games is 5"),
        (DatasetGame(fooling.colour_rows(random.Random(0), count=55), score="correct"), {}, "60"),
    ],
)
def test_a_run_that_could_get_no_verdict_stops_before_its_first_step(
    game, settings, cure, tmp_path
):
    run = fooling.train(Recipe(game=game, stages=[SFT()]), tmp_path / "run", settings)
    assert run.summary["reason"].startswith("No verdict is possible")
    assert cure in run.summary["reason"] and not (run.path / "metrics.jsonl").exists()


def test_a_perfect_player_of_a_closed_game_is_improved_and_gets_no_diagnosis(tmp_path):
    final = fooling.small_closed_game(tmp_path / "run", 0).summary["final"]
    assert (final["verdict"], final["seen"], final["diagnosis"]) == ("improved", 1, [])


@pytest.mark.parametrize(
    ("game", "steps", "expected"),
    [
        (fooling.Shelves(), 10, 256),
        (fooling.Shelves(), 100, 640),
        (fooling.Shelves(), 10_000, 2048),
        (fooling.Shelves(has_names=False), 100, 256),
        (DatasetGame(fooling.colour_rows(random.Random(0), count=3005), score="correct"), 100, 300),
        ("portfolio", 100, 256),
    ],
)
def test_final_games_cost_a_tenth_of_the_training_as_far_as_they_differ(game, steps, expected):
    recipe = Recipe(game=game, stages=[GRPO(name="rl", steps=steps, rewards=["payoffs"])])
    assert make_plan(resolve(recipe, "recipe", "cpu")).settings.final_games == expected
