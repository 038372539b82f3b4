"""Places on this machine: one for each GPU, or a number that share the cores."""

import os
import subprocess
import sys
from pathlib import Path

import playtune
from playtune.config.profiles import visible_devices
from playtune.jobs.queue import Job


def worker_environment() -> dict[str, str]:
    """A checkout's package is not installed, so a new process must be told where it is."""
    paths = [str(Path(playtune.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    is_installed = Path(paths[0]).name.endswith("-packages")
    return {} if is_installed else {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


class LocalPlaces:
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
        with self.log(job).open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "playtune.jobs.worker", job.file(".json")],
                env=os.environ | worker_environment() | place,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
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
