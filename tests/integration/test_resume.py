"""Runs that are cut short, and go on. tests/manual/robustness.py kills whole processes."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path

import psutil
import pytest
import torch

from helpers import ROOT, on_call, read_json, run_cli, sets, terminate, write_toy_recipe
from playtune.models.backends.cpu import CpuBackend
from playtune.pipeline import final_eval, validation
from playtune.storage import checkpoints
from playtune.storage.directory import RunDirectory
from playtune.training import grpo
from playtune.training.grpo import GameGRPOTrainer
from robustness import outcome

NOISY = "import random\ndef reward(episode):\n    return episode.score + random.random() / 9\n"
# All the kinds of state that one step hands to the next.
OPTIONS = [
    *("--steps", 9, "--rewards", "+noisy.py,-score"),
    *sets("sft.steps=24", "checkpoint_every=5", "rl.eval_every=2", "final_adapter=best"),
    *sets("rl.updates_per_rollout=3", "rl.kl_weight=0.1", "rl.schedule=cosine"),
]


def write_files(folder):
    write_toy_recipe(folder)
    (folder / "noisy.py").write_text(NOISY)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("unbroken")):
        write_files(folder)
        assert run_cli("colours.py", "--profile", "smoke", "--out", "run", *OPTIONS) == 0
    return outcome(folder / "run")


@pytest.fixture
def begin(toy, tmp_path):
    write_files(tmp_path)
    return lambda *more: toy("--out", "run", *OPTIONS, *more)


def resume(*options):
    return run_cli("colours.py", "--resume", "--out", "run", *options)


def cut_short(begin, owner, name, number, act, *options):
    with pytest.MonkeyPatch.context() as patch:
        on_call(patch, owner, name, number, act)
        return begin(*options)


def test_a_run_keeps_the_precision_that_its_trial_chose(toy, monkeypatch):
    options = ["--steps", 4, *sets("sft.steps=20", "cpu_precision=auto")]
    monkeypatch.setattr("playtune.models.backends.precision.bf16_gain", lambda: 2)
    assert toy("--out", "whole", *options) == 0
    assert cut_short(toy, grpo, "play_matches", 3, terminate, "--out", "run", *options) != 0
    monkeypatch.setattr("playtune.models.backends.precision.bf16_gain", lambda: 0.5)
    assert resume() == 0
    assert read_json(Path("run/config.json"))["settings"]["cpu_precision"] == "bf16"
    assert outcome(Path("run")) == outcome(Path("whole"))
    assert resume("--steps", 5, *sets("cpu_precision=fp32")) == 0


def checkpoint_steps():
    return [
        int(each.name.partition("step")[2]) for each in sorted(Path("run/checkpoints").iterdir())
    ]


def files(folder):
    return {
        each: (each.stat().st_mtime_ns, each.is_file() and each.read_bytes())
        for each in folder.rglob("*")
    }


@pytest.mark.parametrize(
    ("owner", "name", "number"),
    [
        (CpuBackend, "__init__", 1),
        (torch, "save", 3),
        (RunDirectory, "add_metrics", 24),
        (RunDirectory, "add_metrics", 32),
        (shutil, "rmtree", 16),
        (final_eval, "compare", 1),
        (CpuBackend, "export", 1),
    ],
)
def test_a_kill_at_any_moment_resumes_to_the_same_run(begin, unbroken, owner, name, number):
    """A copy of the directory at that moment is what a SIGKILL would leave."""

    def kill():
        shutil.copytree("run", "killed")
        terminate()

    assert cut_short(begin, owner, name, number, kill) == 143
    shutil.rmtree("run")
    Path("killed").rename("run")
    assert resume() == 0
    assert outcome(Path("run")) == unbroken


@pytest.mark.parametrize(
    ("owner", "name", "number", "step"),
    [
        # The preflight takes a trial step of each kind. An update that has begun is finished.
        (torch.optim.AdamW, "step", 2 + 7, 7),
        (validation, "play_validation", 1, 24),
        (GameGRPOTrainer, "_batches_of", 3, 27),
        (grpo, "policy_scalars", 1 + 3, 26),
    ],
)
def test_a_signal_saves_the_last_step_and_leaves(
    begin, unbroken, capsys, owner, name, number, step
):
    assert cut_short(begin, owner, name, number, terminate) == 143
    assert "--resume --out run" in capsys.readouterr().err
    assert read_json(Path("run/summary.json"))["reason"] == "Interrupted by SIGTERM."
    assert checkpoint_steps()[1:] == [step]
    assert begin("--resume") == 0
    assert outcome(Path("run")) == unbroken


def test_a_full_disk_keeps_the_last_checkpoint(begin, unbroken, capsys):
    save = torch.save

    def filling(state, file):
        with open("/dev/full", "wb", buffering=0) as full:
            save(state, file if state["steps"] < 12 else full)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "save", filling)
        assert begin() == 3
    assert "The disk is full. Free some space" in capsys.readouterr().err
    assert checkpoint_steps() == [5, 10] and not Path("run/scratch").exists()
    assert resume() == 0
    assert outcome(Path("run")) == unbroken


def test_a_full_disk_within_a_log_line(begin, unbroken):
    def fill():
        with open("run/metrics.jsonl", "a") as file:
            file.write('{"step": 2')
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    assert cut_short(begin, RunDirectory, "add_metrics", 28, fill) == 3
    assert resume() == 0
    assert outcome(Path("run")) == unbroken


def test_a_damaged_checkpoint_gives_way_to_the_one_before(begin, unbroken, capsys):
    cut_short(begin, RunDirectory, "add_metrics", 28, terminate)
    older, newer = sorted(Path("run/checkpoints").glob("*/state.pt"))
    sound = older.read_bytes()
    for file in (older, newer):
        file.write_bytes(file.read_bytes()[:-100] + bytes(100))
    assert resume() == 2
    assert "has no intact checkpoint" in capsys.readouterr().err
    older.write_bytes(sound)
    assert resume() == 0
    assert "is damaged, and is set aside.\nResuming after step 25" in capsys.readouterr().out
    assert outcome(Path("run")) == unbroken


def test_checkpoints_are_taken_by_time_too(begin, monkeypatch):
    steps = []
    monkeypatch.setattr(checkpoints, "save_checkpoint", lambda state, *_: steps.append(state.steps))
    options = sets("checkpoint_every=0", "checkpoint_minutes=1e-9")
    cut_short(begin, RunDirectory, "add_metrics", 4, terminate, *options)
    assert steps == [0, 1, 2, 3, 4]


def test_what_has_changed_is_refused_by_name_and_nothing_is_touched(begin, warm_start, capsys):
    shutil.copytree(warm_start / "base_model", "model")
    Path("mine.jsonl").write_text('{"prompt": "sky", "completion": "blue"}')
    cut_short(
        begin,
        RunDirectory,
        "add_metrics",
        2,
        terminate,
        "--traces",
        "mine.jsonl",
        "--model",
        "model",
    )
    before = files(Path("run"))
    for options, message in [
        (["--seed", 1], "seed was 0 and is now 1"),
        (sets("rl.learning_rate=0.1"), "rl.learning_rate was 0.0005 and is now 0.1"),
        (sets("game.right_every=5"), "game.right_every was unset and is now 5"),
        (["--rewards", "+score.py"], "rl.rewards was ['noisy.py'] and is now"),
    ]:
        assert resume(*options) == 2
        assert message in capsys.readouterr().err
    for name in ("noisy.py", "game.py", "mine.jsonl", "model/config.json"):
        text = Path(name).read_text()
        Path(name).write_text(text + "\n")
        assert resume() == 2
        assert f"/{Path(name).parts[0]} has changed" in capsys.readouterr().err
        Path(name).write_text(text)
    assert begin() == run_cli("colours.py", "--resume") == 2
    assert "or --resume to continue that run" in capsys.readouterr().err
    assert files(Path("run")) == before


def test_resuming_a_finished_run_changes_nothing(smoke_run, capsys):
    before = files(smoke_run)
    assert run_cli("v2_phase_all", "--resume", "--out", smoke_run) == 0
    assert "has finished already" in capsys.readouterr().out
    assert run_cli("v2_phase_all", "--resume", "--out", smoke_run, "--steps", 3) == 2
    assert files(smoke_run) == before


def test_resume_starts_afresh_in_a_new_directory_but_not_in_a_strange_one(begin, unbroken):
    assert begin("--resume", "--out", ".") == 2
    assert begin("--resume") == 0
    assert outcome(Path("run")) == unbroken


@pytest.mark.slow
def test_a_second_process_is_refused_and_ctrl_c_leaves_nothing_running(toy, capsys):
    Path("score.py").write_text(
        "import pathlib, subprocess, threading, time\n"
        "def reward(episode):\n"
        "    threading.Thread(target=time.sleep, args=(600,)).start()\n"
        "    pathlib.Path('child').write_text(str(subprocess.Popen(['sleep', '600']).pid))\n"
        "    time.sleep(600)\n"
    )
    command = [sys.executable, "-m", "playtune", "colours.py", "--profile", "smoke", "--out", "run"]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    process = subprocess.Popen(
        [*command, *sets("checks.probes=off")], env=environment, stderr=subprocess.PIPE, text=True
    )
    try:
        while not (Path("child").exists() and Path("child").read_text()):
            assert process.poll() is None
            time.sleep(0.1)
        assert resume() == 2
        assert "Another process is using run" in capsys.readouterr().err
        process.send_signal(signal.SIGINT)
        shown = process.communicate(timeout=120)[1]
    finally:
        process.kill()
    assert process.returncode == 130 and "Traceback" not in shown
    assert checkpoint_steps()[-1] == 40
    assert not psutil.pid_exists(int(Path("child").read_text()))
