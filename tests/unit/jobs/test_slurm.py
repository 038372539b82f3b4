"""The real submitit, on commands that play a cluster. tests/manual/preemption.py uses Slurm."""

import os
from types import SimpleNamespace

import pytest

from playtune.jobs.slurm import SlurmScheduler
from playtune.utils.errors import ConfigError

COMMANDS = {
    "sbatch": """if [ -s refusal ]; then cat refusal >&2; exit 1; fi
                 cp "$1" script; echo >>submitted
                 echo "Submitted batch job $(wc -l <submitted)" """,
    "squeue": "cat state",
    "scancel": 'echo "$@" >cancelled',
    "srun": "",
}


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for name, code in COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{code}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "state").write_text("RUNNING")
    return tmp_path


def started(cluster, **options):
    job = SimpleNamespace(name="arm/seed0", folder=cluster, request=SimpleNamespace(out=cluster))
    job.file = lambda suffix: cluster / f"job{suffix}"
    places = SlurmScheduler("gpu", True, None, options, print)
    places.start(job)
    return places, job


def submissions(cluster):
    return len((cluster / "submitted").read_text())


def test_options_replace_the_usual_ones_that_they_conflict_with(cluster):
    started(cluster, gpus="a100:1", account="lab")
    lines = (cluster / "script").read_text().splitlines()
    asked = {line.removeprefix("#SBATCH --") for line in lines if line.startswith("#SBATCH")}
    assert {"partition=gpu", "gpus=a100:1", "account=lab", "mem=48G", "time=240"} <= asked
    assert not any(each.startswith("gres") for each in asked)


@pytest.mark.parametrize(
    ("state", "has_ended", "count"),
    [("PENDING", False, 1), ("PREEMPTED", False, 2), ("TIMEOUT", False, 2), ("FAILED", True, 1)],
)
def test_only_a_job_that_was_cut_short_goes_back_in_the_queue(cluster, state, has_ended, count):
    places, job = started(cluster)
    (cluster / "state").write_text(state)
    assert (places.has_ended(job), submissions(cluster)) == (has_ended, count)


def test_the_same_command_takes_up_a_queued_job_and_can_cancel_it(cluster):
    started(cluster)
    started(cluster)[0].end_all()
    assert (submissions(cluster), (cluster / "cancelled").read_text()) == (1, "1\n")


def test_a_quota_is_waited_for_and_a_wrong_partition_is_an_error(cluster, capsys):
    (cluster / "refusal").write_text("QOSMaxSubmitJobPerUserLimit")
    places, job = started(cluster)
    assert not places.has_ended(job) and "will retry" in capsys.readouterr().out
    (cluster / "refusal").write_text("invalid partition specified")
    with pytest.raises(ConfigError, match="invalid partition"):
        started(cluster)
