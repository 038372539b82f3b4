"""The quickstart recipe on this machine's backend: killed, resumed, and judged as any run is."""

import json
from pathlib import Path
from typing import Any

from playtune.config.settings import Settings
from playtune.evaluation.table import show_interval
from playtune.runs.resume import is_finished, read_stored
from playtune.self_test.processes import Clock, Process
from playtune.self_test.results import Check

_STEPS, _CHECKPOINT, _KILLED_AFTER = 80, 20, 23
# A card's kernels are not deterministic. A lost optimizer would double the step's size at least.
_LARGEST_DIFFERENCE = {"cpu": 0, "gpu": 0.25}


class WholeRun:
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
