"""Runs the stages and evaluations on a loaded model, starting from any stored state."""

import math
from functools import partial
from typing import Any

from playtune.checks.findings import Findings
from playtune.checks.groups import AlreadySolved
from playtune.checks.preflight import Preflight
from playtune.checks.watchdog import Watchdog
from playtune.config.settings import LOADED, Stage
from playtune.distillation.teachers import Teachers
from playtune.evaluation.seen import Seen
from playtune.models.backends.base import Backend
from playtune.models.weights import adapter_distance
from playtune.pipeline.console import ConsoleLogger, Goodput
from playtune.pipeline.export import export
from playtune.pipeline.final_eval import Earlier, FinalEvaluation
from playtune.pipeline.stages import RUNNERS, RunContext, StageRunner
from playtune.pipeline.validation import Validation
from playtune.plan import Plan
from playtune.storage.checkpoints import CheckpointManager, State, save_adapter, with_seats
from playtune.storage.directory import RunDirectory, Selection
from playtune.training.trainer import Hooks, Scalars, StepMixin
from playtune.utils.errors import TrainingStopped


class Run:
    def __init__(
        self,
        plan: Plan,
        backend: Backend,
        teachers: Teachers,
        directory: RunDirectory,
        checkpoints: CheckpointManager,
        preflight: Preflight,
        findings: Findings,
        starting_model: Backend | None = None,
    ) -> None:
        self.plan, self.backend, self.directory = plan, backend, directory
        self.settings = plan.settings
        self._checkpoints, self._findings, self._teachers = checkpoints, findings, teachers
        self._console = ConsoleLogger(directory.say, [planned.stage for planned in plan.stages])
        self._goodput = Goodput()
        self._watching = partial(findings.stopwatch.part, "watchdog")
        self._watchdog = Watchdog(findings, backend.model, self.state.watchdog)
        probed, seen = preflight.probed, Seen(directory)
        shared = RunContext(
            backend, teachers, directory, checkpoints, findings, self._watchdog, probed, seen
        )
        self._runners = [RUNNERS[planned.stage.kind](planned, shared) for planned in plan.stages]
        self._validation = Validation(backend, plan, teachers, directory, self._console, findings)
        self._save_adapter = partial(save_adapter, backend, directory)
        self._starting_model = starting_model
        self._trainer: StepMixin
        self._is_accepted = True

    @property
    def state(self) -> State:
        return self._checkpoints.state

    def run(self, stop_after: int | None = None) -> None:
        runners = self._runners
        first_rl = next((i for i, runner in enumerate(runners) if not runner.is_warm_start), None)
        # With only SFT stages, the starting point is the model as it was loaded.
        if first_rl is None and not stop_after:
            self._commit(snapshots={"start": self.backend.snapshot()} | self.state.snapshots)
        self.backend.restore(self.state.weights)
        if best := self.state.snapshots.get("best"):
            self._save_adapter("best", best, self.state.seats("best/"))
        self._checkpoints.save()
        while self.state.stage < (stop_after or len(runners)):
            if self.state.stage == first_rl and "start" not in self.state.snapshots:
                self._commit(snapshots=self.state.snapshots | {"start": self.state.weights})
            runner = runners[self.state.stage]
            self._end_stage(runner, self._train(runner))
            self._checkpoints.save()
        self._findings.stage = None
        if not stop_after:
            self._conclude()

    def _conclude(self) -> None:
        which, weights, seats = self.state.chosen(self.settings)
        if which == "best":
            self.directory.say("\nContinuing with adapters/best.")
            self.backend.restore(weights)
        if self.settings.final_evaluation and "final" not in self.state.results:
            teacher = next(reversed(self._teachers.values()), None)
            start = self._starting_model or self.state.start
            loaded = [
                snapshot
                for name, snapshot in self.state.snapshots.items()
                if name.startswith(LOADED)
            ]
            verdicts = self.state.results.get("earlier_verdicts", 0)
            ended = self.state.results.get("stages", ())
            rolled_back = [stage["name"] for stage in ended if stage["rolled_back_to"]]
            ranges = self.state.results.get("earlier_ranges", {})
            earlier = Earlier(start, loaded, teacher, verdicts, rolled_back, ranges)
            final = FinalEvaluation(
                self.backend, self.plan, seats, earlier, self.directory, self._findings
            ).run()
            self._commit(results=self.state.results | final)
            self._checkpoints.save()
        if self.settings.export:
            self.directory.say(
                "\nMerging seat 0's adapter. For another seat, use `export --seat N`."
                if seats
                else ""
            )
            result = export(
                self.backend, self.plan, self.state, self.directory, self._findings, Selection()
            )
            self._commit(results=self.state.results | {"export": result})

    def sample_first_groups(self) -> None:
        """Sample the first groups for `check`. This is possible only if the first stage is GRPO."""
        if not (runners := [runner for runner in self._runners if runner.stage.steps]):
            return
        self._findings.stage = runners[0].stage.name
        if not runners[0].sample_first_groups() and any(
            runner.planned.rewards for runner in runners
        ):
            self.directory.say(
                "  Real groups are sampled only after the warm start, or with --skip-sft."
            )

    def _commit(self, **changes: Any) -> None:
        watchdog = self._watchdog.state_dict()
        self._checkpoints.commit(
            watchdog=watchdog, warnings=list(self._findings.warnings), **changes
        )

    def _train(self, runner: StageRunner) -> str | None:
        """Train a stage. If it ends early, return the reason."""
        stage = runner.stage
        self._findings.stage = stage.name
        unused = f". Its traces go unused. To use them, set {stage.name}.steps"
        skipped = "skipped because it has 0 steps" + unused * bool(getattr(stage, "traces", None))
        self.directory.say(f"\n{stage.name}: {runner.describe() if stage.steps else skipped}")
        if self.state.unrecorded:
            self._record(stage, self.state.unrecorded)
        elif self._has_ended(stage) and self.state.stage_step:
            self._close(stage)
        if self._has_ended(stage):
            return self._watchdog.groups.nothing_left
        if not runner.has_seat_adapters:
            self._commit(snapshots=with_seats(self.state.snapshots, {}))
        is_first = not self.state.steps and not self.state.results.get("validation")
        # A model that has not learned the answer format is slow to play, and is no useful baseline.
        may_know_format = bool(self.settings.adapter) or not runner.is_warm_start
        if self.settings.validation_games and is_first and may_know_format:
            self._commit(**self._validation.play(self.state, stage, {}, is_last=False))
        after_update = partial(self._after_update, runner)
        self._trainer = runner.trainer(
            Hooks(before_update=self._before_update, after_update=after_update)
        )
        try:
            earlier_steps = self.state.steps - self.state.stage_step
            self._trainer.track(self.directory.path, earlier_steps, self.settings.report_to)
            self._trainer.take_steps(self.state.trainer)
        except AlreadySolved as solved:
            message = f"The task is already solved: {solved}, so {stage.name} is skipped."
            self._findings.warn("flat_reward", message)
            self._save_adapter(stage.name, self.state.weights, self.state.seats())
            return str(solved)
        finally:
            # Free the trainer and its optimizer before the next stage creates another.
            del self._trainer
        return self._watchdog.groups.nothing_left

    def _close(self, stage: Stage) -> None:
        """Save and validate a stage whose `steps` was lowered to the steps that it has taken."""
        self._save_adapter(stage.name, self.state.weights, self.state.seats())
        validated = [validation["step"] for validation in self.state.results.get("validation", ())]
        if self.settings.validation_games and self.state.steps not in validated:
            self._commit(**self._validation.play(self.state, stage, {}, is_last=True))

    def _end_stage(self, runner: StageRunner, ended_early: str | None) -> None:
        state, stage, changes = self.state, runner.stage, dict[str, Any]()
        if stage.steps:
            ended_early = ended_early if state.stage_step < stage.steps else None
            if ended_early and state.stage_step:
                self.directory.say(
                    f"  {stage.name} ends after {state.stage_step} of {stage.steps} steps, with "
                    f"nothing left to learn: {ended_early}."
                )
            has_later_steps = any(later.steps for later in self.settings.stages[state.stage + 1 :])
            changes["last_trainer"] = (
                None if has_later_steps or runner.is_warm_start else state.trainer
            )
            changes |= self._validation.end_stage(state, stage, ended_early)
        self._watchdog.groups.nothing_left = None
        self._commit(
            stage=state.stage + 1, stage_step=0, trainer=None, extended_from=None, **changes
        )

    def _before_update(self) -> None:
        # In fp16 an overflow is normal, and the scaler skips the step.
        has_scaler = self._trainer.accelerator.scaler is not None
        with self._watching():
            self._is_accepted = has_scaler or self._watchdog.updates.accepts_gradient(
                self.state.steps + 1, self._trainer.optimizer
            )
        if not self._is_accepted:
            self._trainer.optimizer.zero_grad()
        self._checkpoints.begin_update()

    def _after_update(self, runner: StageRunner, step: int, scalars: Scalars) -> None:
        scalars["train/accepted"] *= self._is_accepted
        with self._watching():
            weights = self.backend.snapshot()
            scalars["train/adapter_norm"] = adapter_distance(weights)
            scalars["train/update_norm"] = adapter_distance(weights, self.state.weights)
        if not math.isfinite(scalars["train/adapter_norm"]):
            raise TrainingStopped(
                f"The adapter's weights are not finite after step {self.state.steps + 1}. "
                "Lower the learning rate."
            )
        trainer, snapshots = self._trainer.state_dict(), self.state.snapshots
        if seats := self._trainer.seat_adapters():
            snapshots = with_seats(snapshots, seats)
        self._commit(
            snapshots=snapshots,
            weights=weights,
            steps=self.state.steps + 1,
            stage_step=step,
            trainer=trainer,
            unrecorded=dict(scalars),
        )
        self._console.step(runner.stage, step, scalars, runner.shown)
        self._record(runner.stage, scalars)
        if self._watchdog.groups.nothing_left:
            self._trainer.end_after_this_step()

    def _record(self, stage: Stage, scalars: Scalars) -> None:
        """Validate, log and checkpoint after an update, as far as each is due.

        If this is interrupted, a resumed run repeats all of it.
        """
        state, changes = self.state, {}
        is_last = self._has_ended(stage)
        with self._goodput.after_step():
            if is_last:
                self._save_adapter(stage.name, state.weights, state.seats())
            if self.settings.validation_games and (is_last or stage.validates_at(state.stage_step)):
                changes = self._validation.play(self.state, stage, scalars, is_last)
                self._watchdog.groups.validation_score = scalars["validation/score"]
        scalars |= self._goodput.scalars()
        self.directory.add_metrics(state.steps, stage.name, scalars)
        with self._watching():
            if state.stage_step == 1:
                self._watchdog.students.watch_first_step(scalars)
                self._watchdog.updates.begin_stage()
            self._watchdog.updates.watch(state.steps, scalars, state.steps_left(self.settings))
        self._commit(unrecorded=None, **changes)
        if not is_last:
            with self._goodput.after_step():
                self._checkpoints.save_if_due()

    def _has_ended(self, stage: Stage) -> bool:
        return self.state.stage_step >= stage.steps or bool(self._watchdog.groups.nothing_left)
