"""Starts each run once its parent run has finished and the scheduler has room.

A failed run stops only the runs that would continue from it.
"""

import os
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from playtune.config.profiles import visible_devices
from playtune.jobs.worker import REQUESTS
from playtune.pipeline.request import RunRequest
from playtune.storage.documents import is_finished
from playtune.utils.exits import Interrupts
from playtune.utils.files import write_whole
from playtune.utils.processes import start_logged
from playtune.utils.terminal import duration

JOBS = "_jobs"


@dataclass(frozen=True)
class Job:
    request: RunRequest
    folder: Path
    """The folder that holds the request files and logs of all jobs."""
    name: str

    def file(self, suffix: str) -> Path:
        return self.folder / f"{self.name.replace('/', '-')}{suffix}"


class Scheduler(Protocol):
    seconds_between_looks: float

    def has_room(self) -> bool: ...

    def start(self, job: Job) -> None: ...

    def has_ended(self, job: Job) -> bool: ...

    def log(self, job: Job) -> Path: ...

    def end_all(self) -> None: ...


def run_all(
    requests: Sequence[RunRequest], out: Path, scheduler: Scheduler, say: Callable[[str], None]
) -> dict[str, str]:
    """Run the requests that have not finished. Return the cause of each failure, by job name."""
    waiting = _missing(requests, out)
    if len(waiting) < len(requests):
        say(f"{len(requests) - len(waiting)} of {len(requests)} runs have finished already.")
    failures: dict[str, str] = {}
    running: list[tuple[Job, float]] = []
    interrupts = Interrupts()
    with interrupts.installed():
        try:
            while waiting or running:
                # Signals are deferred, so that every process that starts is also recorded.
                interrupts.hold()
                for job, began in [entry for entry in running if scheduler.has_ended(entry[0])]:
                    running.remove((job, began))
                    if cause := _failure(job, scheduler):
                        failures[job.name] = cause
                    took = duration(time.monotonic() - began)
                    say(f"  {job.name} {f'failed: {cause}' if cause else f'finished in {took}'}")
                for job in list(waiting):
                    parent_run = job.request.parent_run
                    if parent_run and (shared := str(parent_run.relative_to(out))) in failures:
                        waiting.remove(job)
                        failures[job.name] = f"it continues from {shared}, which failed."
                    elif scheduler.has_room() and (not parent_run or is_finished(parent_run)):
                        waiting.remove(job)
                        write_whole(job.file(".json"), REQUESTS.dump_json(job.request).decode())
                        scheduler.start(job)
                        running.append((job, time.monotonic()))
                        say(f"  {job.name} has started; {len(waiting)} waiting")
                interrupts.release()
                time.sleep(scheduler.seconds_between_looks if running else 0)
        except BaseException as error:
            interrupts.hold()
            scheduler.end_all()
            error.add_note("Run the same command again to continue.")
            raise
    return failures


def _missing(requests: Sequence[RunRequest], out: Path) -> list[Job]:
    """Return a job for each unfinished run.

    A parent run is included only if some run has not yet been copied from it.
    """
    jobs: list[Job] = []
    for request in reversed(requests):
        assert request.out
        is_needed = not request.stop_after or any(
            job.request.parent_run == request.out for job in jobs
        )
        if is_needed and not is_finished(request.out):
            to_run = replace(request, parent_run=None) if request.out.exists() else request
            jobs.insert(0, Job(to_run, out / JOBS, str(request.out.relative_to(out))))
    return jobs


def _failure(job: Job, scheduler: Scheduler) -> str | None:
    assert job.request.out
    if is_finished(job.request.out):
        return None
    log = scheduler.log(job)
    lines = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
    messages = [line for line in lines if line.startswith(("Error: ", "Stopped: "))]
    return f"{(messages or lines or ['The job printed nothing.'])[-1]:.500} See {log}"


class LocalScheduler:
    """A scheduler for this machine. Each job gets one GPU, or a share of the CPU cores."""

    seconds_between_looks = 0.2

    def __init__(self, on_gpus: bool, at_once: int | None) -> None:
        if on_gpus:
            self._free = [{"CUDA_VISIBLE_DEVICES": card} for card in visible_devices()[:at_once]]
        else:
            share = max(len(os.sched_getaffinity(0)) // (at_once or 1), 1)
            threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(share))}
            self._free = [threads if at_once else {}] * (at_once or 1)
        self._running: dict[str, tuple[subprocess.Popen[bytes], dict[str, str]]] = {}

    def has_room(self) -> bool:
        return bool(self._free)

    def start(self, job: Job) -> None:
        environment = self._free.pop(0)
        arguments = "-m", "playtune.jobs", job.file(".json")
        process = start_logged(self.log(job), *arguments, variables=environment)
        self._running[job.name] = process, environment

    def has_ended(self, job: Job) -> bool:
        if self._running[job.name][0].poll() is None:
            return False
        process, environment = self._running.pop(job.name)
        self._free.append(environment)
        if process.returncode < 0:
            with self.log(job).open("a") as log:
                log.write(f"\nStopped: Killed by signal {-process.returncode}.\n")
        return True

    def log(self, job: Job) -> Path:
        return job.file(".log")

    def end_all(self) -> None:
        """Terminate the running jobs, and wait while each saves a checkpoint."""
        for process, _ in self._running.values():
            process.terminate()
        for process, _ in self._running.values():
            process.wait()
