"""A scheduler for a Slurm cluster, built on submitit. A pre-empted or timed-out job resumes.

Jobs are polled with squeue, because submitit's own watcher needs Slurm's accounting database.
"""

import os
import pickle
import re
import shlex
import shutil
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from playtune.jobs.queue import Job
from playtune.jobs.worker import work_on_a_node
from playtune.utils.errors import ConfigError
from playtune.utils.processes import import_variables

_MINUTES = 240
# Each entry has a default, and a pattern for the user's sbatch options that replace it.
_FOR_A_GPU = {
    "gres": ("gpu:1", "^gpus"),
    "mem": ("48G", "^mem-per-"),
    "cpus-per-task": (4, "^cpus-per-"),
}
_MOST_SUBMISSIONS = 50
_TRANSIENT, _RETRY_SECONDS = re.compile("MaxSubmit|timed out|temporarily|Unable to contact"), 60
_CACHE_SECONDS = 90  # A network file system's cache may hide a new file for this long.
_CUT_SHORT = {"PREEMPTED", "TIMEOUT", "NODE_FAIL", "BOOT_FAIL"}
_ENDED = {*_CUT_SHORT, "COMPLETED", "FAILED", "CANCELLED", "OUT_OF_MEMORY", "DEADLINE", ""}


class SlurmScheduler:
    seconds_between_looks = 5.0

    def __init__(
        self,
        partition: str,
        on_gpus: bool,
        at_once: int | None,
        options: Mapping[str, Any],
        say: Callable[[str], None],
    ) -> None:
        try:
            import submitit
        except ImportError:
            raise ConfigError('--slurm needs an extra: pip install ".[slurm]"') from None
        if not all(map(shutil.which, ("sbatch", "squeue", "scancel"))):
            raise ConfigError("--slurm needs sbatch, squeue and scancel. Run this on a login node.")
        self._submitit, self._at_once, self._say = submitit, at_once, say
        options = {key.replace("_", "-"): value for key, value in options.items()}
        gpu_defaults = {
            key: value
            for key, (value, replacing) in _FOR_A_GPU.items()
            if not any(re.match(replacing, option) for option in options)
        }
        self._options = {
            "partition": partition,
            "time": _MINUTES,
            **(gpu_defaults if on_gpus else {}),
            **options,
        }
        self._said: set[str] = set()
        self._retry_at = 0.0
        self._ended_at: dict[str, float] = {}
        self._jobs: dict[str, Any] = {}
        self._running: set[str] = set()
        self._submissions: Counter[str] = Counter()

    def has_room(self) -> bool:
        return not self._at_once or len(self._running) < self._at_once

    def start(self, job: Job) -> None:
        """Submit the job, or reattach to it if an earlier command left it in the queue."""
        id_file = job.file(".slurm")
        if id_file.exists() and self._state(job_id := id_file.read_text()) not in _ENDED:
            self._jobs[job.name] = self._submitit.SlurmJob(job.folder, job_id)
        else:
            self._submit(job)
        self._running.add(job.name)

    def _submit(self, job: Job) -> None:
        self._jobs.pop(job.name, None)
        if time.monotonic() < self._retry_at:
            return
        executor = self._submitit.SlurmExecutor(job.folder)
        exports = [f"export {key}={shlex.quote(v)}" for key, v in import_variables().items()]
        executor.update_parameters(
            job_name="playtune",
            setup=[*exports, "export PYTHONSAFEPATH=1"],
            stderr_to_stdout=True,
            time=self._options["time"],
            additional_parameters={k: v for k, v in self._options.items() if k != "time"},
        )
        try:
            self._jobs[job.name] = executor.submit(work_on_a_node, str(job.file(".json")))
        except self._submitit.core.utils.FailedJobError as error:
            cause = f"Slurm refused the job: {str(error).strip()}"
            if not _TRANSIENT.search(cause) and not self._jobs.keys() & self._running:
                raise ConfigError(f"{cause}\nCheck --slurm and --sbatch.") from None
            self._say_once(f"  {cause}\n  playtune will retry the submission.")
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            return
        self._submissions[job.name] += 1
        job.file(".slurm").write_text(self._jobs[job.name].job_id)

    def has_ended(self, job: Job) -> bool:
        """Return whether the job is over. A job that is requeued or resubmitted is not over."""
        if not (submitted := self._jobs.get(job.name)):
            self._submit(job)
            return False
        if (state := self._state(submitted.job_id)) not in _ENDED:
            return False
        ended_at = self._ended_at.setdefault(submitted.job_id, time.monotonic())
        for folder in (job.folder, job.request.out):
            with suppress(OSError):
                os.listdir(folder)  # Listing a folder refreshes a network file system's cache.
        is_due = state in ("COMPLETED", "") and not submitted.paths.result_pickle.exists()
        if is_due and time.monotonic() < ended_at + _CACHE_SECONDS:
            return False
        if self._submissions[job.name] < _MOST_SUBMISSIONS and _was_cut_short(submitted, state):
            self._say(f"  {job.name} was interrupted, and is being resubmitted")
            self._submit(job)
            return False
        self._running.remove(job.name)
        return True

    def log(self, job: Job) -> Path:
        return Path(self._jobs[job.name].paths.stdout)

    def end_all(self) -> None:
        if job_ids := [self._jobs[name].job_id for name in self._running & self._jobs.keys()]:
            subprocess.run(["scancel", *job_ids], check=False)

    def _state(self, job_id: str) -> str:
        """Return the job's state, or an empty string if Slurm has forgotten the job."""
        command = ["squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job_id}"]
        reply = subprocess.run(command, capture_output=True, text=True, check=False)
        if reply.returncode and "Invalid job id" not in reply.stderr:
            self._say_once(f"  Waiting, because squeue failed: {reply.stderr.strip()}")
            return "UNKNOWN"
        return reply.stdout.strip()

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._say(text)


def _was_cut_short(submitted: Any, state: str) -> bool:
    if state == "CANCELLED" or not submitted.paths.result_pickle.exists():
        return state in _CUT_SHORT
    _, status = pickle.loads(submitted.paths.result_pickle.read_bytes())
    return bool(status == 128 + signal.SIGTERM)
