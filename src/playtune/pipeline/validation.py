"""Plays the validation games, keeps the best weights, and judges each stage when it ends."""

from dataclasses import replace
from math import inf
from statistics import fmean
from typing import Any

from playtune.checks.findings import Findings
from playtune.config.settings import Stage
from playtune.distillation.holdout import measure_distance
from playtune.distillation.teachers import Teachers
from playtune.evaluation.holdout import play_validation
from playtune.evaluation.intervals import below_zero
from playtune.evaluation.played import Played, mean_by_unit
from playtune.evaluation.results import clear_faults, summarise
from playtune.evaluation.stages import (
    StageComparison,
    StageResult,
    compare_stage,
    describe_comparison,
    describe_place,
    is_by_faults,
    what_to_check,
)
from playtune.evaluation.stored import BASE, validation_games
from playtune.models.backends.base import Backend
from playtune.pipeline.console import ConsoleLogger
from playtune.pipeline.final_eval import by_seat
from playtune.plan import Plan
from playtune.storage.checkpoints import State, save_adapter, with_seats
from playtune.storage.directory import RunDirectory, StageStep
from playtune.training.trainer import Scalars

Changes = dict[str, Any]
"""New values for fields of the run's `State`."""


class Validation:
    def __init__(
        self,
        backend: Backend,
        plan: Plan,
        teachers: Teachers,
        directory: RunDirectory,
        console: ConsoleLogger,
        findings: Findings,
    ) -> None:
        self._backend, self._game, self._teachers = backend, plan.game, teachers
        self._rolls_back, self._has_adapter = plan.settings.roll_back, bool(plan.settings.adapter)
        self._directory, self._console, self._findings = directory, console, findings

    def play(self, state: State, stage: Stage, scalars: Scalars, is_last: bool) -> Changes:
        """Play the validation games, add their metrics to `scalars`, and return state changes."""
        seats = state.seats()
        episodes, probs, _ = play_validation(self._backend, self._game, by_seat(seats))
        result = summarise(self._game, episodes, probs)
        if teacher := self._teachers.get(stage.name):
            distance = measure_distance(self._backend, None, teacher, self._game, "validation")
            result["metrics"] |= distance.metrics()
        place: StageStep = {"stage": stage.name, "step": state.steps}
        self._directory.add_episodes("validation", episodes, None, **place)
        earlier = state.results.get("validation", [])
        example = episodes[len(earlier) % len(episodes)] if is_last else None
        self._console.validation(result, example, state.stage_step)
        score = result["score"]["mean"]
        scalars |= {"validation/score": score, "validation/valid": result["valid_rate"]}
        scalars |= {f"validation/{name}": value for name, value in result["metrics"].items()}
        results = state.results | {"validation": [*earlier, {**place, **result}]}
        if not self._is_best(state, score):
            return {"results": results}
        save_adapter(self._backend, self._directory, "best", state.weights, seats)
        snapshots = with_seats(state.snapshots | {"best": state.weights}, seats, "best/")
        return {"results": results | {"best": place}, "snapshots": snapshots}

    def _is_best(self, state: State, score: float) -> bool:
        if not (best := state.results.get("best")):
            return True
        # Also compare with the stage's start. Otherwise invalid or cut-off answers could rise
        # slowly without being noticed.
        comparisons = (
            self._compared(state.steps, place) for place in (best, *self._baselines(state))
        )
        is_faultier = any(
            clear_faults(comparison["faults"]) for comparison in comparisons if comparison
        )
        return score > self._score_at(state, best) and not is_faultier

    def _score_at(self, state: State, place: StageStep) -> float:
        scores = {
            validation["step"]: validation["score"]["mean"]
            for validation in state.results["validation"]
        }
        if place != BASE:
            return float(scores[place["step"]])
        games = self._games(BASE["step"])
        return fmean(mean_by_unit((game.unit, game.score) for game in games).values() or [-inf])

    def end_stage(self, state: State, stage: Stage, ended_early: str | None) -> Changes:
        comparison = self._compare(state) if state.stage_step else None
        result: StageResult = {
            "name": stage.name,
            "planned": stage.steps,
            "steps": state.stage_step,
            "ended_early": ended_early,
            "comparison": comparison,
            "rolled_back_to": None,
        }
        changes = {
            "results": state.results | {"stages": [*state.results.get("stages", ()), result]}
        }
        if not comparison:
            return changes
        self._directory.say(f"  {describe_comparison(comparison)}")
        if not comparison["lost"]:
            return changes
        lost = f"{stage.name} made the model worse. {describe_comparison(comparison)}."
        if not self._rolls_back:
            self._findings.report(
                "lost_stage",
                f"{lost} The run continues with these weights, because roll_back is off.",
            )
            return changes
        best = state.results["best"]
        to_base = comparison["before"] == BASE
        if to_base and self._score_at(state, BASE) > self._score_at(state, best):
            state, best = self._with_base_as_best(state), BASE
            changes["results"]["best"] = BASE
        result["rolled_back_to"] = best
        self._findings.report(
            "lost_stage",
            f"{lost} The run continues from the best weights, those of "
            f"{describe_place(best)}.\nThe worse weights stay in adapters/{stage.name}. "
            f"{what_to_check(stage)}",
        )
        return changes | self._rolled_back(state)

    def _with_base_as_best(self, state: State) -> State:
        save_adapter(self._backend, self._directory, "best", base := self._backend.base_weights, {})
        return replace(state, snapshots=with_seats(state.snapshots | {"best": base}, {}, "best/"))

    def _rolled_back(self, state: State) -> Changes:
        self._backend.restore(best := state.snapshots["best"])
        snapshots = with_seats(state.snapshots, state.seats("best/"))
        return {"weights": best, "snapshots": snapshots, "last_trainer": None}

    def _compare(self, state: State) -> StageComparison | None:
        """Return the comparison that the stage lost by the most.

        If it lost none, return the comparison with its first baseline.
        """
        comparisons = [self._compared(state.steps, place) for place in self._baselines(state)]
        lost = [comparison for comparison in comparisons if comparison and comparison["lost"]]
        for place in self._untrained(state):
            comparison = self._compared(state.steps, place)
            if comparison and below_zero(comparison["gain"]) and not is_by_faults(comparison):
                lost.append(comparison)
        first = next(filter(None, comparisons), None)
        return min(lost, key=lambda comparison: comparison["gain"]["mean"], default=first)

    def _untrained(self, state: State) -> list[StageStep]:
        """Return the validations of the run's initial weights and of the base model."""
        validations = state.results.get("validation", ())
        initial: list[StageStep] = [
            {"stage": validation["stage"], "step": 0}
            for validation in validations
            if not validation["step"]
        ]
        if not validations or (initial and not self._has_adapter):
            return initial
        if not self._games(BASE["step"]):
            episodes, *_ = play_validation(self._backend, self._game, [self._backend.base_weights])
            self._directory.add_episodes("validation_base", episodes, None, **BASE)
        return [*initial, BASE]

    def _baselines(self, state: State) -> list[StageStep]:
        """Return the validations that a stage is compared with.

        They are its earlier end, if it was given more steps, and its start.
        """
        began = state.steps - state.stage_step
        trained = [stage for stage in state.results.get("stages", ()) if stage["steps"]]
        starts: list[StageStep | None] = [trained[-1]["rolled_back_to"] if trained else None]
        for validation in state.results.get("validation", ()):
            if validation["step"] == began:
                starts.append({"stage": validation["stage"], "step": began})
        places = (state.extended_from, next(filter(None, starts), None))
        return [place for place in places if place and place["step"] != state.steps]

    def _compared(self, step: int, earlier: StageStep) -> StageComparison | None:
        """Compare the validation at `step` with an earlier one. If games are lost, return None."""
        games, earlier_games = self._games(step), self._games(earlier["step"])
        if not games or len(games) != len(earlier_games):
            return None
        return compare_stage(games, earlier_games, earlier, self._game.closed)

    def _games(self, step: int) -> list[Played]:
        return validation_games(self._directory.path, step)
