"""Runs the checks in turn. This process imports nothing heavy, and leaves the card alone."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import psutil

from playtune.config.profiles import RANDOM_MODELS
from playtune.config.settings import Settings
from playtune.diagnostics.doctor.results import Check
from playtune.evaluation.table import show_interval
from playtune.jobs.queue import worker_environment
from playtune.models.backends import machine
from playtune.storage.resume import is_finished, read_stored

LESSONS = {
    "Heads or tails?": "Tails, every time.",
    "Which of the two long roads leads to the sea?": "The left one.",
    "Rock?": "Paper, and then scissors after that.",
}
BUILD = "build"
_EVERY_MODEL = ("gradients", "prefix_trees", "sampler_gap", "sleep_and_wake", "export")
_RUN = ("resume", "learning")
QUICK = ("machine", "load", "sft", *_EVERY_MODEL)
# The stock trainer changes the model's settings, so `speed` is the last on that model.
FULL = ("machine", "load", "memory", *_EVERY_MODEL, "speed", *_RUN)

Results = Iterator[tuple[str, Check]]
OUT_OF_TIME = Check(None, "the time ran out; pass more --minutes, or name it with --only")
_LOG_LINES = 12
# All of quickstart: it rests at half its score for a while, sometimes past step 80.
_STEPS, _CHECKPOINT, _KILLED_AFTER = 150, 20, 23
# A card's kernels are not deterministic. A lost optimizer would double the step's size at least.
_LARGEST_DIFFERENCE = {"cpu": 0, "gpu": 0.25}


class SelfTest:
    def __init__(self, settings: Settings, folder: Path, seconds: float) -> None:
        self._settings, self._folder, self._clock = settings, folder, Clock(seconds)

    def run(self, names: Sequence[str]) -> Results:
        began = time.monotonic()
        for name, check in self._run(names):
            yield name, replace(check, seconds=time.monotonic() - began)
            began = time.monotonic()

    def _run(self, names: Sequence[str]) -> Results:
        if "machine" in names:
            yield "machine", self._machine()
        if on_model := [each for each in names if each not in ("machine", *_RUN)]:
            yield from self._on_model([each for each in on_model if each != "load"])
        if set(names) & set(_RUN):
            run = WholeRun(self._settings, self._folder, self._clock)
            yield "resume", run.resume()
            yield "learning", run.learning()

    def _machine(self) -> Check:
        if self._settings.backend == "cpu":
            return Check(None, "the CPU backend needs no driver and no compiler")
        faults = machine.faults(machine.installed_cuda())
        return Check(
            not faults, "\n".join(faults) or "the driver, a C compiler and Python's headers"
        )

    def _on_model(self, waiting: list[str]) -> Results:
        if self._settings.model in RANDOM_MODELS:
            [(_, built)] = self._in_a_process([BUILD])
            if not built.passed:
                yield "load", built
                yield from _skipped(waiting, "no model was built")
                return
            self._change(model=str(self._folder / "model"))
        load = "load"
        while load or waiting:
            results = self._in_a_process(["load", *waiting])
            _, loaded = next(results)
            if load or not loaded.passed:
                yield load or "load_again", loaded
            if loaded.passed:
                load = ""
                for name, check in results:
                    waiting.remove(name)
                    yield name, check
                continue
            results.close()
            has_vllm = self._settings.backend == "gpu" and self._settings.sampler != "model"
            if loaded.passed is None or not has_vllm:
                why = OUT_OF_TIME.seen if loaded.passed is None else "the model did not load"
                yield from _skipped(waiting, why)
                return
            self._change(sampler="model")
            load = "load_without_vllm"

    def _in_a_process(self, names: list[str]) -> Generator[tuple[str, Check], None, None]:
        """Up to the first that ends the process."""
        folder = self._folder
        (folder / "settings.json").write_text(self._settings.model_dump_json())
        (folder / "load.json").unlink(missing_ok=True)
        worker = "playtune.diagnostics.doctor.worker", folder, *names
        with Process(folder / "log", self._clock, *worker) as process:
            for name in names:
                file = folder / f"{name}.json"
                if failure := process.wait_for(file.exists):
                    yield name, failure
                    return
                yield name, Check(**json.loads(file.read_text()))

    def _change(self, **settings: str) -> None:
        self._settings = self._settings.model_copy(update=settings)


def _skipped(names: Sequence[str], why: str) -> Results:
    return ((name, Check(None, why)) for name in names)


class Clock:
    """No check may take over half of the time."""

    def __init__(self, seconds: float) -> None:
        self.longest, self._end = seconds / 2, time.monotonic() + seconds

    @property
    def is_out(self) -> bool:
        return time.monotonic() > self._end


class Process:
    """Checks run in other processes, so that one that crashes or hangs cannot hide the rest.

    `python -m` with these arguments. It is killed at the end of its `with` block.
    """

    def __init__(self, log: Path, clock: Clock, *arguments: object) -> None:
        self._log, self._clock = log, clock
        with log.open("wb") as file:
            self._process = psutil.Popen(
                [sys.executable, "-P", "-m", *map(str, arguments)],
                env=os.environ | worker_environment() | {"PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process.poll() is None:
            for each in (*self._process.children(recursive=True), self._process):
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            self._process.wait()

    def wait_for(self, is_done: Callable[[], bool]) -> Check | None:
        """Returns why it did not get there, if it did not."""
        began = time.monotonic()
        while True:
            status = self._process.poll()  # first, since it may finish between the two looks
            if is_done():
                return None
            if status is not None:
                return self._failure(f"its process ended with status {status}")
            if self._clock.is_out:
                return OUT_OF_TIME
            if time.monotonic() - began > self._clock.longest:
                return self._failure(f"it had not ended after {self._clock.longest:.0f} s")
            time.sleep(0.02)

    def _failure(self, what: str) -> Check:
        lines = self._log.read_text(errors="replace").strip().splitlines()
        starts = [at for at, line in enumerate(lines) if line.startswith(("Error: ", "Stopped: "))]
        if starts:  # playtune has said why
            return Check(False, "\n".join(lines[starts[-1] :]).partition(": ")[2])
        return Check(False, what, log="\n".join(f"{line:.300}" for line in lines[-_LOG_LINES:]))


class WholeRun:
    """The quickstart recipe on this machine's backend: killed, resumed, and judged as any run."""

    def __init__(self, settings: Settings, folder: Path, clock: Clock) -> None:
        self._settings, self._clock = settings, clock
        self._out, self._log = folder / "run", folder / "run.log"

    def resume(self) -> Check:
        """A step after the checkpoint is taken twice, by the killed process and by the next."""
        with self._start() as process:
            if failure := process.wait_for(lambda: len(self._steps()) >= _KILLED_AFTER):
                return failure
        before = self._steps()
        with self._start() as process:
            if failure := process.wait_for(lambda: is_finished(self._out)):
                return failure
        after, again = self._steps(), (len(before) - 1) // _CHECKPOINT * _CHECKPOINT
        is_whole = [each["step"] for each in after] == list(range(1, _STEPS + 1))
        was_resumed = after[:again] == before[:again]  # their times too
        first, second = (each[again]["scalars"]["train/update_norm"] for each in (before, after))
        if not first:
            return Check(False, f"step {again + 1} did not move the adapter")
        difference = abs(second - first) / first
        return Check(
            is_whole and was_resumed and difference <= _LARGEST_DIFFERENCE[self._settings.backend],
            f"killed after step {len(before)}, it {'went on' if was_resumed else 'did not go on'} "
            f"from its checkpoint, and took step {again + 1} again with an update whose size "
            f"differs by {difference:.2%}",
            {"update_difference": difference},
        )

    def learning(self) -> Check:
        summary = read_stored(self._out, "summary.json") or {}
        if not summary.get("final"):
            return Check(None, "the run of `resume` did not finish")
        final = summary["final"]
        return Check(
            summary["verdict"] == "improved",
            f"after {_STEPS} steps a tiny model scores {final['score']['mean']:.2f} of 1, which is "
            f"{show_interval(final['vs']['start'])} against its start: {summary['verdict']}",
            {"score": final["score"], "vs": final["vs"]},
        )

    def _start(self) -> Process:
        settings = self._settings.model_dump(include={"backend", "sampler"}) | {
            "steps": _STEPS,
            "learn.end_when_flat": False,
            "checkpoint_every": _CHECKPOINT,
            "checkpoint_minutes": 0,
            "export": False,
        }
        flags = [f"--set={key}={value}" for key, value in settings.items()]
        command = "playtune", "quickstart", "--profile", "smoke", "--resume", "--out", self._out
        return Process(self._log, self._clock, *command, *flags)

    def _steps(self) -> list[dict[str, Any]]:
        file = self._out / "metrics.jsonl"
        whole_lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return list(map(json.loads, whole_lines))
