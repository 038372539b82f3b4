"""Runs the checks in turn. This process imports nothing heavy, and leaves the card alone."""

import json
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from playtune.backends import machine
from playtune.config.profiles import RANDOM_MODELS
from playtune.config.settings import Settings
from playtune.self_test.processes import OUT_OF_TIME, Clock, Process
from playtune.self_test.results import Check
from playtune.self_test.whole_run import WholeRun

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
        worker = "playtune.self_test.worker", folder, *names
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
