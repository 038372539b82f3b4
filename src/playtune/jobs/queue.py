"""Starts each run when its parent is done and a place is free. A failure ends only its branch."""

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
    """For the files of all jobs."""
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
    """Skips those that have finished. Returns why each of the others that failed did so."""
    waiting = _missing(requests, out)
    if len(waiting) < len(requests):
        say(f"{len(requests) - len(waiting)} of {len(requests)} runs have finished already.")
    failures: dict[str, str] = {}
    running: list[tuple[Job, float]] = []
    interrupts = Interrupts()
    with interrupts.installed():
        try:
            while waiting or running:
                interrupts.hold()  # a process that was started must also be noted
                for job, began in [each for each in running if scheduler.has_ended(each[0])]:
                    running.remove((job, began))
                    if cause := _failure(job, scheduler):
                        failures[job.name] = cause
                    took = duration(time.monotonic() - began)
                    say(f"  {job.name} {f'failed: {cause}' if cause else f'finished in {took}'}")
                for job in list(waiting):
                    parent_run = job.request.parent_run
                    if parent_run and (shared := str(parent_run.relative_to(out))) in failures:
                        waiting.remove(job)
                        failures[job.name] = f"it goes on from {shared}, which failed."
                    elif scheduler.has_room() and (not parent_run or is_finished(parent_run)):
                        waiting.remove(job)
                        write_whole(job.file(".json"), REQUESTS.dump_json(job.request).decode())
                        scheduler.start(job)
                        running.append((job, time.monotonic()))
                        say(f"  {job.name} has begun; {len(waiting)} to come")
                interrupts.release()
                time.sleep(scheduler.seconds_between_looks if running else 0)
        except BaseException as error:
            interrupts.hold()
            scheduler.end_all()
            error.add_note("The same command goes on from here.")
            raise
    return failures


def _missing(requests: Sequence[RunRequest], out: Path) -> list[Job]:
    """A parent is needed only for a run that has not been copied from it yet."""
    jobs: list[Job] = []
    for request in reversed(requests):
        assert request.out
        is_needed = not request.stop_after or any(
            each.request.parent_run == request.out for each in jobs
        )
        if is_needed and not is_finished(request.out):
            own = replace(request, parent_run=None) if request.out.exists() else request
            jobs.insert(0, Job(own, out / JOBS, str(request.out.relative_to(out))))
    return jobs


def _failure(job: Job, scheduler: Scheduler) -> str | None:
    assert job.request.out
    if is_finished(job.request.out):
        return None
    log = scheduler.log(job)
    lines = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
    messages = [line for line in lines if line.startswith(("Error: ", "Stopped: "))]
    return f"{(messages or lines or ['It left no message.'])[-1]:.500} See {log}"


class LocalScheduler:
    """Scheduler on this machine: one for each GPU, or a number that share the cores."""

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
        place = self._free.pop(0)
        arguments = "-m", "playtune.jobs", job.file(".json")
        process = start_logged(self.log(job), *arguments, variables=place)
        self._running[job.name] = process, place

    def has_ended(self, job: Job) -> bool:
        if self._running[job.name][0].poll() is None:
            return False
        process, place = self._running.pop(job.name)
        self._free.append(place)
        if process.returncode < 0:
            with self.log(job).open("a") as log:
                log.write(f"\nStopped: Killed by signal {-process.returncode}.\n")
        return True

    def log(self, job: Job) -> Path:
        return job.file(".log")

    def end_all(self) -> None:
        """Each saves a checkpoint first."""
        for process, _ in self._running.values():
            process.terminate()
        for process, _ in self._running.values():
            process.wait()
