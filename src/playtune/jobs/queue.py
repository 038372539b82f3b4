"""Starts each run when its trunk is done and a place is free. A failure ends only its branch."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from playtune.jobs.worker import ORDERS
from playtune.runs.directory import write_whole
from playtune.runs.interrupts import Interrupts
from playtune.runs.order import Order
from playtune.runs.progress import duration
from playtune.runs.resume import is_finished

JOBS = "_jobs"


@dataclass(frozen=True)
class Job:
    order: Order
    folder: Path
    """For the files of all jobs."""
    name: str

    def file(self, suffix: str) -> Path:
        return self.folder / f"{self.name.replace('/', '-')}{suffix}"


class Places(Protocol):
    seconds_between_looks: float

    def has_room(self) -> bool: ...

    def start(self, job: Job) -> None: ...

    def has_ended(self, job: Job) -> bool: ...

    def log(self, job: Job) -> Path: ...

    def end_all(self) -> None: ...


def run_all(
    orders: Sequence[Order], out: Path, places: Places, say: Callable[[str], None]
) -> dict[str, str]:
    """Skips those that have finished. Returns why each of the others that failed did so."""
    waiting = _missing(orders, out)
    if len(waiting) < len(orders):
        say(f"{len(orders) - len(waiting)} of {len(orders)} runs have finished already.")
    failures: dict[str, str] = {}
    running: list[tuple[Job, float]] = []
    interrupts = Interrupts()
    with interrupts.installed():
        try:
            while waiting or running:
                interrupts.hold()  # a process that was started must also be noted
                for job, began in [each for each in running if places.has_ended(each[0])]:
                    running.remove((job, began))
                    if cause := _failure(job, places):
                        failures[job.name] = cause
                    took = duration(time.monotonic() - began)
                    say(f"  {job.name} {f'failed: {cause}' if cause else f'finished in {took}'}")
                for job in list(waiting):
                    trunk = job.order.trunk
                    if trunk and (shared := str(trunk.relative_to(out))) in failures:
                        waiting.remove(job)
                        failures[job.name] = f"it goes on from {shared}, which failed."
                    elif places.has_room() and (not trunk or is_finished(trunk)):
                        waiting.remove(job)
                        write_whole(job.file(".json"), ORDERS.dump_json(job.order).decode())
                        places.start(job)
                        running.append((job, time.monotonic()))
                        say(f"  {job.name} has begun; {len(waiting)} to come")
                interrupts.release()
                time.sleep(places.seconds_between_looks if running else 0)
        except BaseException as error:
            interrupts.hold()
            places.end_all()
            error.add_note("The same command goes on from here.")
            raise
    return failures


def _missing(orders: Sequence[Order], out: Path) -> list[Job]:
    """A trunk is needed only for a run that has not been copied from it yet."""
    jobs: list[Job] = []
    for order in reversed(orders):
        assert order.out
        is_needed = not order.stop_after or any(each.order.trunk == order.out for each in jobs)
        if is_needed and not is_finished(order.out):
            own = replace(order, trunk=None) if order.out.exists() else order
            jobs.insert(0, Job(own, out / JOBS, str(order.out.relative_to(out))))
    return jobs


def _failure(job: Job, places: Places) -> str | None:
    assert job.order.out
    if is_finished(job.order.out):
        return None
    log = places.log(job)
    lines = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
    messages = [line for line in lines if line.startswith(("Error: ", "Stopped: "))]
    return f"{(messages or lines or ['It left no message.'])[-1]:.500} See {log}"
