"""Places on a Slurm cluster, through submitit. A job that is cut short resumes.

Jobs are followed with squeue, since submitit's own watch needs the accounting database.
"""

import pickle
import shlex
import shutil
import signal
import subprocess
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from playtune.errors import BadInput
from playtune.jobs.local import worker_environment
from playtune.jobs.queue import Job
from playtune.jobs.worker import work

_MINUTES = 240
_MOST_SUBMISSIONS = 50
_CUT_SHORT = {"PREEMPTED", "TIMEOUT", "NODE_FAIL", "BOOT_FAIL"}
_ENDED = {*_CUT_SHORT, "COMPLETED", "FAILED", "CANCELLED", "OUT_OF_MEMORY", "DEADLINE", ""}


class SlurmPlaces:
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
            raise BadInput('--slurm needs an extra: pip install ".[slurm]"') from None
        if not shutil.which("sbatch"):
            raise BadInput("--slurm needs sbatch. Run this on a login node of the cluster.")
        self._submitit, self._at_once, self._say = submitit, at_once, say
        resources = {"gres": "gpu:1", "mem": "48G", "cpus-per-task": 4} if on_gpus else {}
        self._options = {"partition": partition, "time": _MINUTES, **resources, **options}
        self._jobs: dict[str, Any] = {}
        self._running: set[str] = set()
        self._submissions: Counter[str] = Counter()

    def has_room(self) -> bool:
        return not self._at_once or len(self._running) < self._at_once

    def start(self, job: Job) -> None:
        """Or takes up the job that an earlier command left in the queue."""
        noted = job.file(".slurm")
        if noted.exists() and _state(known := noted.read_text()) not in _ENDED:
            self._jobs[job.name] = self._submitit.SlurmJob(job.folder, known)
        else:
            self._submit(job)
        self._running.add(job.name)

    def _submit(self, job: Job) -> None:
        executor = self._submitit.SlurmExecutor(job.folder)
        exports = [f"export {key}={shlex.quote(v)}" for key, v in worker_environment().items()]
        executor.update_parameters(
            job_name="playtune",
            setup=[*exports, "export PYTHONSAFEPATH=1"],
            stderr_to_stdout=True,
            time=self._options["time"],
            additional_parameters={k: v for k, v in self._options.items() if k != "time"},
        )
        try:
            self._jobs[job.name] = executor.submit(work, str(job.file(".json")))
        except self._submitit.core.utils.FailedJobError as error:
            cause = str(error).strip()
            raise BadInput(f"Slurm refused the job: {cause}\nCheck --slurm and --sbatch.") from None
        self._submissions[job.name] += 1
        job.file(".slurm").write_text(self._jobs[job.name].job_id)

    def has_ended(self, job: Job) -> bool:
        """A job that Slurm itself puts back in the queue has not."""
        submitted = self._jobs[job.name]
        if (state := _state(submitted.job_id)) not in _ENDED:
            return False
        if self._submissions[job.name] < _MOST_SUBMISSIONS and _was_cut_short(submitted, state):
            self._say(f"  {job.name} was cut short, and goes back in the queue")
            self._submit(job)
            return False
        self._running.remove(job.name)
        return True

    def log(self, job: Job) -> Path:
        return Path(self._jobs[job.name].paths.stdout)

    def end_all(self) -> None:
        if numbers := [self._jobs[name].job_id for name in self._running]:
            subprocess.run(["scancel", *numbers], check=False)


def _state(number: str) -> str:
    """Empty once Slurm has forgotten the job."""
    command = ["squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={number}"]
    reply = subprocess.run(command, capture_output=True, text=True, check=False)
    is_unreachable = reply.returncode and "Invalid job id" not in reply.stderr
    return "UNKNOWN" if is_unreachable else reply.stdout.strip()


def _was_cut_short(submitted: Any, state: str) -> bool:
    if state == "CANCELLED" or not submitted.paths.result_pickle.exists():
        return state in _CUT_SHORT
    _, status = pickle.loads(submitted.paths.result_pickle.read_bytes())
    return bool(status == 128 + signal.SIGTERM)
