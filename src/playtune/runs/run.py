"""The stages and evaluations of a run, on a loaded model. It can begin at any stored state."""

import math
from functools import partial
from typing import Any

from playtune.backends.base import Backend, Weights, adapter_distance
from playtune.checks.findings import Findings
from playtune.checks.groups import AlreadySolved
from playtune.checks.preflight import Preflight
from playtune.checks.updates import UpdateWatch
from playtune.config.settings import GRPO, SECOND, Distill, Stage
from playtune.distilling.holdout import measure_distance
from playtune.distilling.teachers import Teachers
from playtune.errors import Stopped
from playtune.evaluation.holdout import play_validation
from playtune.evaluation.results import summarise
from playtune.runs.checkpoints import State
from playtune.runs.directory import RunDirectory
from playtune.runs.export import export
from playtune.runs.keeper import Keeper
from playtune.runs.narrator import Narrator
from playtune.runs.plan import Plan, PlannedStage
from playtune.runs.progress import Forecast, Goodput, answers_per_step, validates_at
from playtune.runs.proof import by_seat, prove
from playtune.runs.stages import Stages
from playtune.training.cast import Cast
from playtune.training.trainer import OwnSteps, Scalars


class Run:
    def __init__(
        self,
        plan: Plan,
        backend: Backend,
        teachers: Teachers,
        directory: RunDirectory,
        keeper: Keeper,
        preflight: Preflight,
        findings: Findings,
    ) -> None:
        self.plan, self.backend, self.directory = plan, backend, directory
        self.settings = backend.settings
        self._keeper, self._findings, self._teachers = keeper, findings, teachers
        self._forecast = Forecast(self.settings, preflight.paces)
        self._forecast.skip_to(self.state.stage, self.state.stage_step)
        self._narrator = Narrator(directory.say, self._forecast)
        self._goodput = Goodput()
        self._watching = partial(findings.stopwatch.part, "watchdog")
        self._stages = Stages(backend, teachers, directory, keeper, findings, preflight.probed)
        self._updates = UpdateWatch(findings, backend.model, self.state.watchdog.get("updates", {}))
        self._trainer: OwnSteps
        self._is_accepted = True

    @property
    def state(self) -> State:
        return self._keeper.state

    def run(self, stop_after: int | None = None) -> None:
        stages = self.plan.stages
        first_rl = next((i for i, each in enumerate(stages) if each.stage.kind != "sft"), None)
        if first_rl is None and not stop_after:  # then the start is the model as it was loaded
            self._commit(snapshots={"start": self.backend.snapshot()} | self.state.snapshots)
        self.backend.restore(self.state.weights)
        if best := self.state.snapshots.get("best"):
            self._save_adapter("best", best, self.state.snapshots.get(f"best/{SECOND}"))
        self._keeper.save()
        while self.state.stage < (stop_after or len(stages)):
            if self.state.stage == first_rl and "start" not in self.state.snapshots:
                self._commit(snapshots=self.state.snapshots | {"start": self.state.weights})
            self._train(stages[self.state.stage])
            self._commit(stage=self.state.stage + 1, stage_step=0, trainer=None)
            self._keeper.save()
        self._findings.stage = None
        if not stop_after:
            self._conclude()

    def _conclude(self) -> None:
        which, weights, second = self.state.chosen(self.settings)
        if which == "best":
            self.directory.say("\nGoing on with adapters/best.")
            self.backend.restore(weights)
        if self.settings.final_evaluation and "final" not in self.state.results:
            teacher = next(reversed(self._teachers.values()), None)
            proof = prove(
                self.backend, self.plan, self.state.start, second, teacher, self.directory
            )
            self._commit(results=self.state.results | proof)
            self._keeper.save()
        if self.settings.export:
            self.directory.say("\nOnly seat 0's adapter is merged." if second else "")
            result = export(self.backend, self.plan, self.state, self.directory, self._findings)
            self._commit(results=self.state.results | {"export": result})

    def sample_first_groups(self) -> None:
        """For `check`, which can do so only where no stage has to be trained first."""
        planned = next((each for each in self.plan.stages if each.stage.steps), None)
        if planned and isinstance(planned.stage, GRPO):
            self._stages.enter(planned)
            try:
                self._stages.rollout(planned, planned.stage, Cast(self.backend, planned.stage), 0)
            except AlreadySolved as seen:
                self._findings.warn("flat_reward", f"The task is already solved: {seen}.")
        elif any(isinstance(each.stage, GRPO) and each.stage.steps for each in self.plan.stages):
            self.directory.say("  Real groups are tried after the warm start, or with --skip-sft.")

    def _commit(self, **changes: Any) -> None:
        watchdog = self._stages.watchdog_state() | {"updates": self._updates.state()}
        self._keeper.commit(watchdog=watchdog, warnings=list(self._findings.warnings), **changes)

    def _train(self, planned: PlannedStage) -> None:
        stage = planned.stage
        self._stages.enter(planned)
        self._narrator.stage(planned)
        if self.state.unrecorded:
            self._record(stage, self.state.unrecorded)
        if self.state.stage_step == stage.steps:
            return
        if SECOND not in getattr(stage, "opponents", ()):  # the first adapter learns both seats
            kept = {name: own for name, own in self.state.snapshots.items() if name != SECOND}
            self._commit(snapshots=kept)
        is_first = not self.state.results.get("validation")
        if isinstance(stage, Distill) and self.settings.validation_games and is_first:
            self._commit(**self._validate(stage, {}))
        self._trainer = self._stages.trainer(planned, partial(self._after_update, stage))
        try:
            self._trainer.track(self.directory.path, self.state.steps - self.state.stage_step)
            self._trainer.take_steps(self.state.trainer, self._before_update)
        except AlreadySolved as seen:
            message = f"The task is already solved: {seen}, so {stage.name} is skipped."
            self._findings.warn("flat_reward", message)
            self._forecast.skip_to(self.state.stage + 1, 0)
            self._save_adapter(stage.name, self.state.weights)
        del self._trainer  # and its optimizer, before the next stage makes one

    def _before_update(self) -> None:
        # In fp16 an overflow is normal, and the scaler skips the step.
        has_scaler = self._trainer.accelerator.scaler is not None
        with self._watching():
            self._is_accepted = has_scaler or self._updates.accepts_gradient(
                self.state.steps + 1, self._trainer.optimizer
            )
        if not self._is_accepted:
            self._trainer.optimizer.zero_grad()
        self._keeper.begin_update()

    def _after_update(self, stage: Stage, step: int, scalars: Scalars) -> None:
        scalars["train/accepted"] *= self._is_accepted
        with self._watching():
            weights = self.backend.snapshot()
            scalars["train/adapter_norm"] = adapter_distance(weights)
            scalars["train/update_norm"] = adapter_distance(weights, self.state.weights)
        if not math.isfinite(scalars["train/adapter_norm"]):
            raise Stopped(
                f"The adapter's weights are not finite after step {self.state.steps + 1}. "
                "Lower the learning rate."
            )
        carried, snapshots = self._trainer.carried(), self.state.snapshots
        if second := carried.get("cast", {}).get("trained", {}).get(SECOND):
            snapshots = snapshots | {
                SECOND: {key: each.to("cpu", copy=True) for key, each in second.items()}
            }
        self._commit(
            snapshots=snapshots,
            weights=weights,
            steps=self.state.steps + 1,
            stage_step=step,
            trainer=carried,
            unrecorded=dict(scalars),
        )
        self._forecast.record(stage.kind, answers_per_step(stage), scalars["step_time_ms"] / 1000)
        self._narrator.step(stage, step, scalars)
        self._record(stage, scalars)

    def _record(self, stage: Stage, scalars: Scalars) -> None:
        """What follows an update. If it is cut short, a resumed run does all of it again."""
        state, changes = self.state, {}
        is_last = state.stage_step == stage.steps
        with self._goodput.after_step():
            if is_last:
                self._save_adapter(stage.name, state.weights, state.snapshots.get(SECOND))
            if self.settings.validation_games and validates_at(stage, state.stage_step):
                changes = self._validate(stage, scalars)
        scalars |= self._goodput.scalars()
        self.directory.add_metrics(state.steps, stage.name, scalars)
        steps_left = sum(each.steps for each in self.settings.stages) - state.steps
        with self._watching():
            if state.stage_step == 1:
                self._stages.students.watch_first_step(scalars)
            self._updates.watch(state.steps, scalars, steps_left)
        self._commit(unrecorded=None, **changes)
        if not is_last:
            with self._goodput.after_step():
                self._keeper.save_if_due()

    def _validate(self, stage: Stage, scalars: Scalars) -> dict[str, Any]:
        """Adds to `scalars`, and returns the changes to the state."""
        state, second = self.state, self.state.snapshots.get(SECOND)
        with self._forecast.evaluating(self.settings.validation_games):
            episodes, odds = play_validation(self.backend, self.plan.game, by_seat(second))
        result = summarise(self.plan.game, episodes, odds)
        if teacher := self._teachers.get(stage.name):
            distance = measure_distance(self.backend, None, teacher, self.plan.game, "validation")
            result["metrics"] |= distance.metrics()
        place = {"stage": stage.name, "step": state.steps}
        self.directory.add_episodes("validation", episodes, None, **place)
        earlier = state.results.get("validation", [])
        example = episodes[len(earlier) % len(episodes)]
        self._narrator.validation(result, example if state.stage_step == stage.steps else None)
        score = result["score"]["mean"]
        scalars |= {"validation/score": score, "validation/valid": result["valid_rate"]}
        scalars |= {f"validation/{name}": value for name, value in result["metrics"].items()}
        results = state.results | {"validation": [*earlier, place | result]}
        if any(each["score"]["mean"] >= score for each in earlier):
            return {"results": results}
        self._save_adapter("best", state.weights, second)
        snapshots = state.snapshots | {"best": state.weights}
        snapshots[f"best/{SECOND}"] = second or {}
        return {"results": results | {"best": place}, "snapshots": snapshots}

    def _save_adapter(self, name: str, weights: Weights, second: Weights | None = None) -> None:
        with self.directory.replacing(f"adapters/{name}") as draft:
            self.backend.save_adapter(draft, weights)
            if second:
                self.backend.save_adapter(draft / SECOND, second)
