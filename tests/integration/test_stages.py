"""What happens between stages and within them: comparing, rolling back, replaying, extending."""

import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
from scipy import stats

from helpers import on_call, read_json, read_lines, run_cli, sets, terminate
from playtune import GRPO
from playtune.pipeline.validation import Validation
from playtune.storage.directory import RunDirectory
from playtune.training.auxiliary import MOST_REPLAYS, Replay
from robustness import outcome

RECIPE = """
from playtune import GRPO, Recipe
recipe = Recipe(
    game="game.py",
    stages=[
        GRPO(name="good", rewards=["score.py"]),
        GRPO(name="bad", rewards=["wrong.py"]),
        GRPO(name="last", rewards=["score.py"]),
    ],
    settings={"export": False, "game.shades": 16},
    profiles={"smoke": {
        "grpo.group_size": 8, "grpo.learning_rate": 2e-3, "max_answer_tokens": 4,
        "good.steps": 12, "bad.steps": 24, "good.kl_weight": 2, "last.steps": 0,
    }},
)
"""
WRONG = "def reward(episode):\n    return 2 * episode.valid - episode.score\n"


@pytest.fixture
def curriculum(toy, warm_start):
    Path("three.py").write_text(RECIPE)
    Path("wrong.py").write_text(WRONG)
    start = "--profile", "smoke", "--adapter", warm_start / "adapters/sft"
    return lambda out, *more: run_cli("three.py", *start, "--out", out, *more)


def weights(folder):
    return Path(folder, "adapter_model.safetensors").read_bytes()


def scores(run, step):
    games = read_lines(Path(run, "episodes/validation.jsonl"))
    return [each["score"] for each in games if each["step"] == step]


def test_a_stage_that_loses_is_named_kept_and_rolled_back(curriculum, capsys):
    assert curriculum("run") == 0
    shown, summary = capsys.readouterr().out, read_json(Path("run/summary.json"))
    good, bad = summary["stages"]
    assert (good["comparison"]["lost"], good["rolled_back_to"]) == (False, None)
    assert bad["comparison"]["lost"] and bad["rolled_back_to"] == {"stage": "good", "step": 12}
    after, before = scores("run", 12 + bad["steps"]), scores("run", 12)
    assert bad["comparison"]["gain"]["mean"] == pytest.approx(
        stats.tmean(after) - stats.tmean(before)
    )
    assert "bad made the model worse" in shown and "those of good at step 12" in shown
    assert "rolled back to good at step 12" in Path("run/report.html").read_text()
    [checkpoint] = Path("run/checkpoints").iterdir()
    assert weights(checkpoint) == weights("run/adapters/good") != weights("run/adapters/bad")
    assert summary["final"]["score"]["mean"] == stats.tmean(before) > stats.tmean(after)
    assert run_cli("eval", "run", "--out", "again") == 0
    assert read_json(Path("again/summary.json"))["final"]["score"] == summary["final"]["score"]

    with pytest.MonkeyPatch.context() as patch:
        on_call(patch, Validation, "end_stage", 2, terminate)  # as the lost stage ends
        assert curriculum("cut") == 143
    assert curriculum("cut", "--resume") == 0
    assert outcome(Path("cut")) == outcome(Path("run"))

    assert curriculum("run", "--resume", *sets("last.steps=2")) == 0
    last = read_json(Path("run/summary.json"))["stages"][-1]
    assert (last["name"], last["comparison"]["before"]["stage"]) == ("last", "good")


def test_without_rolling_back_the_loss_is_still_named(curriculum):
    assert curriculum("run", *sets("roll_back=false")) == 0
    summary = read_json(Path("run/summary.json"))
    assert summary["stages"][1]["comparison"]["lost"] and summary["verdict"] != "improved"
    assert "lost_stage" in [each["check"] for each in summary["warnings"]]


def test_a_stage_with_nothing_left_ends_and_resumes_to_the_same_end(curriculum, capsys):
    options = sets(
        "good.steps=200",
        "good.kl_weight=0",
        "bad.steps=0",
        "good.dead_group_limit=8",
        "good.temperature=0.7",
    )
    assert curriculum("run", *options) == 0
    [stage] = read_json(Path("run/summary.json"))["stages"]
    steps = read_lines(Path("run/metrics.jsonl"))
    assert len(steps) == stage["steps"] < 100 and "best score" in stage["ended_early"]
    assert steps[-1]["scalars"]["validation/score"] == 1
    assert f"good ends after {len(steps)} of 200 steps" in capsys.readouterr().out
    with pytest.MonkeyPatch.context() as patch:
        on_call(patch, RunDirectory, "add_metrics", len(steps), terminate)
        assert curriculum("cut", *options) == 143
    assert curriculum("cut", "--resume") == 0
    assert outcome(Path("cut")) == outcome(Path("run"))


def test_a_finished_run_with_more_steps_is_the_run_that_had_them_all(curriculum, capsys):
    options = sets("bad.steps=0", "good.warmup_steps=0")
    assert curriculum("whole", *options, *sets("good.steps=9")) == 0
    assert curriculum("run", *options, *sets("good.steps=4")) == 0
    assert curriculum("run", "--resume", *sets("good.steps=9")) == 0
    assert weights("run/adapters/good") == weights("whole/adapters/good")
    ours, theirs = (read_json(Path(run, "summary.json")) for run in ("run", "whole"))
    assert ours["final"]["score"] == theirs["final"]["score"]
    assert ours["final"]["vs"]["base"]["lo"] < theirs["final"]["vs"]["base"]["lo"]  # a second look
    assert ours["stages"][0]["comparison"]["before"] == {"stage": "good", "step": 4}
    assert len(read_lines(Path("run/episodes/final_model.jsonl"))) == ours["final"]["n"]
    assert curriculum("run", "--resume", *sets("good.steps=8")) == 2
    assert "good.steps was 9 and is now 8" in capsys.readouterr().err
    next(Path("run/checkpoints").glob("*/state.pt")).unlink()
    assert curriculum("run", "--resume", *sets("good.steps=10")) == 2
    assert read_json(Path("run/summary.json")) == ours


def test_more_steps_go_to_the_last_stage_of_a_curriculum(smoke_run, tmp_path):
    shutil.copytree(smoke_run, run := tmp_path / "run")
    command = "v2_phase_all", "--resume", "--out", run
    assert run_cli(*command, *sets("phase2.steps=6")) == 2
    assert run_cli(*command, "--steps", 6, *sets("export=false")) == 0
    taken = Counter(each["stage"] for each in read_lines(run / "metrics.jsonl"))
    assert taken == {"sft": 120, "phase1": 4, "phase2": 4, "phase3": 6}
    rates = [each["scalars"]["learning_rate"] for each in read_lines(run / "metrics.jsonl")[-2:]]
    assert rates == pytest.approx([5e-4 * 2 / 4, 5e-4 * 1 / 4])  # two steps warm up, four decay


def dealt(steps, teaches, **stage):
    stage, replay, seeds = GRPO(name="rl", rewards=["r"], **stage), Replay(), []
    for number in range(steps):
        seeds.append(replay.seeds(0, number, stage.groups))
        replay = replay.after(stage, {seed: teaches(seed) for seed in seeds[-1]})
    return seeds


def test_replay_gives_flat_groups_places_to_tasks_that_teach():
    def teaches(seed):
        return seed % 5 == 0

    steps = dealt(100, teaches)
    seeds = Counter(seed for own in steps for seed in own)
    assert all(len(set(own)) == 8 for own in steps)
    assert sorted(seeds) == list(range(len(seeds)))  # no task is passed over
    assert max(seeds.values()) == 1 + MOST_REPLAYS
    assert all(teaches(seed) for seed, times in seeds.items() if times > 1)
    assert sum(times for seed, times in seeds.items() if teaches(seed)) / 800 > 0.45


@pytest.mark.parametrize(
    ("teaches", "stage"), [(True, {}), (False, {}), (None, {"replay_share": 0})]
)
def test_replay_changes_nothing_where_it_has_no_choice_to_make(teaches, stage):
    steps = dealt(9, lambda seed: seed % 2 if teaches is None else teaches, **stage)
    assert [seed for own in steps for seed in own] == list(range(72))


def test_each_validation_line_names_its_step(toy):
    assert toy("--out", "run", "--steps", 3, *sets("sft.steps=20", "rl.eval_every=2")) == 0
    log = Path("run/training.log").read_text()
    assert re.findall(r"Validation on \d+ games, after step (\d+)", log) == ["20", "2", "3"]
