"""Builds the trainer of each kind of stage, with what feeds it: traces, rollouts or a teacher."""

from functools import partial
from typing import Any

from playtune.backends.base import Backend
from playtune.checks.findings import Findings
from playtune.checks.groups import GroupWatch
from playtune.checks.probes import Probed
from playtune.checks.students import StudentWatch
from playtune.config.settings import GRPO, SECOND, SFT, Distill
from playtune.distilling.answers import sample_episodes
from playtune.distilling.gold import stage_gold
from playtune.distilling.teachers import Teachers
from playtune.distilling.trainer import DistillTrainer
from playtune.games.types import Episode, Game
from playtune.runs.directory import RunDirectory
from playtune.runs.keeper import Keeper
from playtune.runs.plan import PlannedStage
from playtune.seeds import derive_seed
from playtune.traces.batches import batches
from playtune.training.cast import Cast
from playtune.training.collecting import collect, group_seeds
from playtune.training.grpo import GameTrainer
from playtune.training.rollout import Rollout
from playtune.training.sft import WarmStartTrainer
from playtune.training.trainer import OnStep, OwnSteps

_KEPT_EPISODES = 8


class Stages:
    """The answers that a step samples are stored and watched here."""

    def __init__(
        self,
        backend: Backend,
        teachers: Teachers,
        directory: RunDirectory,
        keeper: Keeper,
        findings: Findings,
        probed: dict[str, Probed],
    ) -> None:
        self._backend, self._teachers, self._directory = backend, teachers, directory
        self._keeper, self._findings, self._probed = keeper, findings, probed
        self._groups = GroupWatch(findings, keeper.state.watchdog.get("groups", {}))
        self.students = StudentWatch(findings, keeper.state.watchdog.get("students", {}))

    def watchdog_state(self) -> dict[str, Any]:
        return {"groups": self._groups.state(), "students": self.students.state()}

    def enter(self, planned: PlannedStage) -> None:
        self._findings.stage = planned.stage.name
        self._groups.best_score = planned.game.best_score()
        self._groups.responsive = self._probed.get(planned.stage.name, Probed()).responsive

    def trainer(self, planned: PlannedStage, on_step: OnStep) -> OwnSteps:
        backend, stage, scratch = self._backend, planned.stage, self._directory.scratch
        if isinstance(stage, SFT):
            rows = batches(stage, planned.traces, backend.chat, backend.settings.context)
            return WarmStartTrainer(backend, stage, rows, scratch, on_step)
        if isinstance(stage, Distill):
            teacher, sample = self._teachers[stage.name], partial(self._sample, planned.game, stage)
            gold = stage_gold(backend, teacher, planned.game, stage, self._directory)
            return DistillTrainer(backend, stage, teacher, sample, gold, scratch, on_step)
        cast = Cast(backend, stage, self._keeper.state.snapshots.get(SECOND))
        rollouts = partial(self.rollout, planned, stage, cast)
        return GameTrainer(backend, stage, rollouts, scratch, on_step, cast)

    def rollout(self, planned: PlannedStage, stage: GRPO, cast: Cast, number: int) -> Rollout:
        sample = partial(collect, self._backend, planned.game, planned.rewards, stage, cast)
        rollout = sample(number)
        group = number % len(rollout.total)  # one group a step is kept, a different one each time
        rewards = {name: table[group].tolist() for name, table in rollout.rewards.items()}
        self._store(stage.name, rollout.groups[group], rewards)
        with self._findings.stopwatch.part("watchdog"):
            if number == 0:
                self._groups.begin_stage(rollout, sample)
            self._groups.watch(rollout)
        return rollout

    def _sample(self, game: Game, stage: Distill, step: int) -> list[Episode]:
        run_seed = self._backend.settings.seed
        seeds, seed = group_seeds(run_seed, stage, step), derive_seed(run_seed, stage.name, step)
        episodes = sample_episodes(self._backend, None, game, "train", seeds, seed)
        self._store(stage.name, episodes, {})
        with self._findings.stopwatch.part("watchdog"):
            self.students.watch_answers(stage, step, episodes)
        return episodes

    def _store(self, stage: str, episodes: list[Episode], rewards: dict[str, list[float]]) -> None:
        kept, step = episodes[:_KEPT_EPISODES], self._keeper.state.steps + 1
        self._directory.add_episodes(f"train_{stage}", kept, rewards, step=step)
