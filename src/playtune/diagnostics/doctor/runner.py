"""Runs doctor's checks in turn. This process imports no heavy library and never uses the GPU."""

import json
import time
from collections.abc import Generator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from playtune.config.profiles import RANDOM_MODELS
from playtune.config.settings import Settings
from playtune.diagnostics.bench.workloads import WORKLOADS
from playtune.diagnostics.doctor.main_job import main_job
from playtune.diagnostics.doctor.process import OUT_OF_TIME, Clock, Process
from playtune.diagnostics.doctor.results import Check
from playtune.evaluation.table import show_interval
from playtune.models.backends import machine
from playtune.storage.documents import is_finished, read_summary

LESSONS = {
    "Heads or tails?": "Tails, every time.",
    "Which of the two long roads leads to the sea?": "The left one.",
    "Rock?": "Paper, and then scissors after that.",
}
BUILD, MAIN_JOB = "build", "main_job"
_EVERY_MODEL = ("gradients", "prefix_trees", "sampler_gap", "sleep_and_wake", "export")
_RUN = ("resume", "learning")
# This maps each speed check to its workload. `doctor` runs the first, and `survey` runs all.
SPEEDS = {"speed": "portfolio"} | {f"speed_{n}": n for n in WORKLOADS if n != "portfolio"}
QUICK = ("machine", "load", "sft", *_EVERY_MODEL)
# The stock trainer changes the model's settings, so `speed` is the last check on that model.
FULL = ("machine", "load", "memory", *_EVERY_MODEL, "speed", *_RUN)

Results = Generator[tuple[str, Check], None, None]
# Quickstart runs in full, because its score plateaus at half, sometimes until after step 80.
_STEPS, _CHECKPOINT, _KILLED_AFTER = 150, 20, 23
# GPU kernels are not deterministic. Losing the optimizer's state would at least double the update.
_LARGEST_DIFFERENCE = {"cpu": 0, "gpu": 0.25}


class SelfTest:
    """Runs the named checks. Once it has built a random model, `settings` point to that model."""

    def __init__(self, settings: Settings, folder: Path, clock: Clock) -> None:
        self.settings, self._folder, self._clock = settings, folder, clock

    def run(self, names: Sequence[str]) -> Results:
        began = time.monotonic()
        for name, check in self._run(names):
            yield name, replace(check, seconds=time.monotonic() - began)
            began = time.monotonic()

    def _run(self, names: Sequence[str]) -> Results:
        if "machine" in names:
            yield "machine", self._machine()
        if on_model := [name for name in names if name not in ("machine", *_RUN, MAIN_JOB)]:
            yield from self._on_model([name for name in on_model if name != "load"])
        if set(names) & set(_RUN):
            run = WholeRun(self.settings, self._folder, self._clock)
            yield "resume", run.resume()
            yield "learning", run.learning()
        if MAIN_JOB in names:
            yield MAIN_JOB, main_job(self.settings, self._folder, self._clock)

    def _machine(self) -> Check:
        if self.settings.backend == "cpu":
            return Check(None, "the CPU backend needs no driver and no compiler")
        faults = machine.faults(machine.installed_cuda())
        return Check(
            not faults, "\n".join(faults) or "the driver, a C compiler and Python's headers"
        )

    def _on_model(self, waiting: list[str]) -> Results:
        if self.settings.model in RANDOM_MODELS:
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
            has_vllm = self.settings.backend == "gpu" and self.settings.sampler != "model"
            if loaded.passed is None or not has_vllm:
                why = OUT_OF_TIME.seen if loaded.passed is None else "the model did not load"
                yield from _skipped(waiting, why)
                return
            self._change(sampler="model")
            load = "load_without_vllm"

    def _in_a_process(self, names: list[str]) -> Results:
        """Run the checks in one subprocess, and stop at the first one that ends that process."""
        folder = self._folder
        (folder / "settings.json").write_text(self.settings.model_dump_json())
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
        self.settings = self.settings.model_copy(update=settings)


def _skipped(names: Sequence[str], why: str) -> Results:
    return ((name, Check(None, why)) for name in names)


class WholeRun:
    """Runs the quickstart recipe on this machine's backend, kills it, resumes it and judges it."""

    def __init__(self, settings: Settings, folder: Path, clock: Clock) -> None:
        self._settings, self._clock = settings, clock
        self._out, self._log = folder / "run", folder / "run.log"

    def resume(self) -> Check:
        """Kill and resume the run, and compare the two updates of the step after the checkpoint."""
        with self._start() as process:
            if failure := process.wait_for(lambda: len(self._steps()) >= _KILLED_AFTER):
                return failure
        before = self._steps()
        with self._start() as process:
            if failure := process.wait_for(lambda: is_finished(self._out)):
                return failure
        after, again = self._steps(), (len(before) - 1) // _CHECKPOINT * _CHECKPOINT
        is_whole = [step["step"] for step in after] == list(range(1, _STEPS + 1))
        # Equal times show that these steps were not repeated.
        was_resumed = after[:again] == before[:again]
        first, second = (steps[again]["scalars"]["train/update_norm"] for steps in (before, after))
        if not first:
            return Check(False, f"step {again + 1} did not move the adapter")
        difference = abs(second - first) / first
        return Check(
            is_whole and was_resumed and difference <= _LARGEST_DIFFERENCE[self._settings.backend],
            f"the run was killed after step {len(before)}, "
            f"{'resumed' if was_resumed else 'did not resume'} from its checkpoint, and repeated "
            f"step {again + 1} with an update whose size differs by {difference:.2%}",
            {"update_difference": difference},
        )

    def learning(self) -> Check:
        summary = read_summary(self._out)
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
