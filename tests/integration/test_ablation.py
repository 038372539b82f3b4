"""Arms, shared stages, statistics against SciPy and by simulation, and whole ablations."""

import csv
import json
import sys
import xml.etree.ElementTree as ElementTree
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from helpers import read_json, run_cli, sets
from playtune import load_recipe
from playtune.ablation.arms import make_arms, plan_runs
from playtune.ablation.statistics import Scores, compare_arms, fewest_seeds, table, write_results
from playtune.config.resolve import resolve
from playtune.jobs import queue
from playtune.jobs.queue import JOBS, run_all
from playtune.jobs.worker import work
from robustness import outcome


def arms_of(*texts, leave_one_out=False, recipe="v2_phase_all"):
    resolved = partial(resolve, load_recipe(recipe), recipe, "smoke")
    return make_arms(texts, leave_one_out, [], resolved)


def test_leaving_one_out_removes_each_reward_from_the_stages_that_have_it():
    full, *others = arms_of(leave_one_out=True)
    names = ["format", "regret", "sharpe", "drawdown", "carbon"]
    assert [each.name for each in others] == [f"no_{name}" for name in names]
    for name, arm in zip(names, others, strict=True):
        for ours, theirs in zip(arm.settings.stages[1:], full.settings.stages[1:], strict=True):
            assert ours.rewards == [each for each in theirs.rewards if each.name != name]
    assert arms_of(leave_one_out=True, recipe="quickstart")[1].settings.stages[0].steps == 0


def test_an_arm_takes_rewards_and_settings():
    _, arm = arms_of(
        "a", 'b=format, regret:0.5,phase1.game.kinds=["pandemic","rate_cut"],context=99'
    )
    assert list(map(str, arm.settings.stages[3].rewards)) == ["format", "regret:0.5"]
    assert arm.settings.context == 99
    assert arm.settings.stages[1].game["kinds"] == ["pandemic", "rate_cut"]


def test_a_list_belongs_to_the_setting_before_it():
    first, arm = arms_of("a", "b=phase3.rewards=format,regret")
    assert arm.settings.stages[:3] == first.settings.stages[:3]
    assert list(map(str, arm.settings.stages[3].rewards)) == ["format", "regret"]


def test_every_common_start_is_trained_once():
    arms = arms_of("a", "b=-carbon", "c=-regret", "d=sft.steps=7", "e")
    plan = {
        str(each.out.parent): (each.parent_run and str(each.parent_run.parent), each.stop_after)
        for each in plan_runs(arms, [0], Path())
    }
    assert plan == {
        "_shared/a_to_sft": (None, 1),
        "_shared/a_to_phase2": ("_shared/a_to_sft", 3),
        "_shared/a_to_phase3": ("_shared/a_to_phase2", 4),
        "a": ("_shared/a_to_phase3", None),
        "e": ("_shared/a_to_phase3", None),
        "b": ("_shared/a_to_phase2", None),
        "c": ("_shared/a_to_sft", None),
        "d": (None, None),
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--arm", "a"], "needs 2 to"),
        (["--arm", "a", "--arm", "A"], "Two arms"),
        (["--arm", "a", "--arm", "../b"], "is not an arm"),
        (["--arm", "a", "--arm", "ablation.json"], "is not an arm"),
        (["--arm", "a", "--arm", "b=-carbn"], "Arm b: Unknown reward to remove"),
        (["--arm", "a", "--arm", "b=gone.py"], "no reward file"),
        (["--arm", "a", "--arm", "b=game.quarters=4"], "same games"),
        (["--arm", "a", "--arm", "b=seed=4"], "paired by seed"),
        (["--leave-one-out", "--seeds", 0], "--seeds must be"),
        (["--leave-one-out", "--sbatch", "time=1"], "needs --slurm"),
    ],
)
def test_bad_arms_are_refused_before_anything_is_written(options, message, tmp_path, capsys):
    out = ["--profile", "smoke", "--out", tmp_path / "out"]
    assert run_cli("ablate", "v2_phase_all", *out, *options) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def runs(means, games=(0,)):
    return {
        seed: Scores({unit: mean + luck for unit, luck in enumerate(games)}, {"=kg": 2 * mean})
        for seed, mean in enumerate(means)
    }


def test_differences_are_paired_by_seed_and_widened_for_the_arms(tmp_path):
    first, second = [0.1, 0.5, 0.3, 0.9], [0.4, 0.8, 0.6, 1.2]
    found = compare_arms({"a": runs(first), "b": runs(second), "same": runs(first), "lost": {}})
    # Four leads of 0.3, and a made-up one of -0.1 whose weight follows a beta distribution.
    expected = 0.3 - 0.4 * stats.beta(1, 4).isf(0.025 / 3)
    assert found["b"]["vs_first"]["lo"] == pytest.approx(expected, abs=0.001)
    assert [each["verdict"] for each in found.values()] == [
        *("no_evidence", "improved", "no_evidence", "no_evidence")
    ]
    write_results(tmp_path, found, {})
    with (tmp_path / "ablation.csv").open() as file:
        rows = {(row["arm"], row["measure"]): row for row in csv.DictReader(file)}
    assert float(rows["b", "'=kg"]["vs_first_lo"]) == pytest.approx(2 * expected, abs=0.002)
    assert "+0.300" in "".join(ElementTree.parse(tmp_path / "ablation.svg").getroot().itertext())


@pytest.mark.parametrize("arms", [2, 3, 7, 8])
def test_a_verdict_takes_the_seeds_that_the_table_names(arms):
    def found(seeds):
        return compare_arms({str(arm): runs([min(arm, 1)] * seeds) for arm in range(arms)})

    fewest = fewest_seeds(arms)
    assert (found(fewest)["1"]["verdict"], found(fewest - 1)["1"]["verdict"]) == (
        "improved",
        "no_evidence",
    )
    assert f"--seeds {fewest} " in table(found(fewest - 1))


def test_the_detectable_effect_is_found_about_four_times_in_five():
    rng, leads = (
        np.random.default_rng(0),
        stats.zscore(stats.norm.ppf(np.linspace(0.1, 0.9, 6)), ddof=1),
    )
    effect = compare_arms({"a": runs([0] * 6), "b": runs(leads)})["b"]["detectable"]
    trials = ({"a": runs([0] * 6), "b": runs(rng.normal(effect, 1, 6))} for _ in range(100))
    assert (
        0.7 < np.mean([compare_arms(arms)["b"]["verdict"] == "improved" for arms in trials]) < 0.95
    )


def test_intervals_hold_when_both_seeds_and_games_vary():
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(100):
        ours = runs(rng.normal(size=12), rng.normal(size=12))
        found = compare_arms({"a": runs([0] * 12, [0] * 12), "b": ours})
        alarms += found["b"]["verdict"] == "improved"
    assert alarms <= 5


def test_one_seed_or_one_lucky_game_concludes_nothing():
    alone = compare_arms({"a": runs([0]), "b": runs([9])})
    assert alone["b"]["vs_first"] == {"mean": 9, "lo": None, "hi": None}
    assert alone["b"]["verdict"] == "no_evidence" and "nothing can be concluded" in table(alone)
    lucky = compare_arms({"a": runs([0] * 3, [0] * 20), "b": runs([0] * 3, [1] + [0] * 19)})
    assert lucky["b"]["verdict"] == "no_evidence"


@pytest.fixture
def in_this_process(monkeypatch):
    """Spares each run its imports. Returns the names of the runs that were started."""
    started = []

    def start(self, job):
        started.append(job.name)
        work(str(job.file(".json")))

    monkeypatch.setattr(queue.LocalScheduler, "start", start)
    monkeypatch.setattr(queue.LocalScheduler, "has_ended", lambda *_: True)
    monkeypatch.setattr(queue.LocalScheduler, "seconds_between_looks", 0)
    return started


@pytest.mark.slow
def test_an_ablation_finds_the_better_reward_and_does_only_what_is_missing(
    toy, tmp_path, in_this_process, capsys
):
    (tmp_path / "flaky.py").write_text("def reward(episode):\n    return -episode.scor\n")
    arms = ["--arm", "bad=flaky.py", "--arm", "good", "--arm", "same", "--seeds", 2]
    command = ["ablate", "colours.py", "--profile", "smoke", *arms]
    assert run_cli(*command) == 3
    [out] = tmp_path.glob("runs/*")
    result = read_json(out / "ablation.json")
    assert list(result["failures"]) == ["bad/seed0", "bad/seed1"]
    assert result["arms"]["bad"]["score"] is None and result["arms"]["good"]["score"]["mean"] == 1

    (tmp_path / "flaky.py").write_text("def reward(episode):\n    return -episode.score\n")
    in_this_process.clear()
    assert run_cli(*command) == 0 and in_this_process == ["bad/seed0", "bad/seed1"]
    arms = read_json(out / "ablation.json")["arms"]
    assert [each["vs_first"]["mean"] for each in arms.values()] == [0, 1, 1]
    assert "A verdict on 3 arms takes 4 seeds" in capsys.readouterr().out
    assert arms["same"] == arms["good"] and (out / "bad/seed0.outdated1/report.html").exists()

    assert toy("--seed", 1, *sets("export=false"), "--out", "alone") == 0
    assert outcome(out / "same/seed1") == outcome(tmp_path / "alone")
    assert run_cli(*command, "--out", out, *sets("rl.steps=9")) == 2
    assert "rl.steps was 30 and is now 9" in capsys.readouterr().err


FAKE_WORKER = """#!/usr/bin/env python3
import json, os, pathlib, sys, time
out = pathlib.Path(json.loads(open(sys.argv[-1]).read())["out"])
card = out.parents[1] / ("card" + os.environ["CUDA_VISIBLE_DEVICES"])
card.mkdir()
time.sleep(0.3)
card.rmdir()
if out.parent.name == "b":
    os.kill(os.getpid(), 9)
out.mkdir(parents=True)
(out / "summary.json").write_text(json.dumps(dict(format=1, status="finished", card=card.name)))
"""


def test_each_process_has_a_card_to_itself_and_a_killed_one_leaves_the_others(
    tmp_path, monkeypatch
):
    (tmp_path / "python").write_text(FAKE_WORKER)
    (tmp_path / "python").chmod(0o755)
    (tmp_path / JOBS).mkdir()
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    arms = arms_of(*(f"{name}=sft.steps={ord(name)}" for name in "abc"))
    orders = plan_runs(arms, [0, 1], tmp_path)
    failures = run_all(orders, tmp_path, queue.LocalScheduler(True, None), lambda _: None)
    assert sorted(failures) == ["b/seed0", "b/seed1"] and "signal 9" in failures["b/seed0"]
    cards = [json.loads(each.read_text())["card"] for each in tmp_path.glob("*/*/summary.json")]
    assert len(cards) == 4 and set(cards) == {"card3", "card5"}
