"""A runner for each kind of stage, which describes it, builds its trainer and attaches checks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from playtune.checks.findings import Findings
from playtune.checks.groups import AlreadySolved
from playtune.checks.probes import Probed
from playtune.checks.watchdog import Watchdog
from playtune.config.settings import GRPO, SECOND, SFT, Distill
from playtune.data.batches import batches
from playtune.distillation.answers import sample_episodes
from playtune.distillation.gold import gold_openings, stage_gold
from playtune.distillation.teachers import Teachers
from playtune.distillation.trainer import DistillTrainer
from playtune.evaluation.seen import Seen, in_traces
from playtune.games.types import Episode
from playtune.models.backends.base import Backend
from playtune.plan import PlannedStage
from playtune.storage.checkpoints import CheckpointManager
from playtune.storage.directory import RunDirectory
from playtune.training.auxiliary import AuxiliaryAdapters, Replay
from playtune.training.grpo import GameGRPOTrainer, collect
from playtune.training.matches import group_seeds
from playtune.training.rollout import Rollout
from playtune.training.sft import WarmStartTrainer
from playtune.training.trainer import Hooks, StepMixin
from playtune.utils.seeds import derive_seed

_KEPT_EPISODES = 8


@dataclass(frozen=True)
class RunContext:
    """The objects that all stages of a run share."""

    backend: Backend
    teachers: Teachers
    directory: RunDirectory
    checkpoints: CheckpointManager
    findings: Findings
    watchdog: Watchdog
    probed: dict[str, Probed]
    seen: Seen


class StageRunner(ABC):
    shown: ClassVar[dict[str, str]]
    """The scalars that are printed for each step, with their formats."""
    is_warm_start: ClassVar[bool] = False

    def __init__(self, planned: PlannedStage, run: RunContext) -> None:
        self.planned, self.run = planned, run
        self.stage: Any = planned.stage

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def trainer(self, hooks: Hooks) -> StepMixin: ...

    @property
    def has_seat_adapters(self) -> bool:
        """Return whether each seat has a separate adapter, and not one that all seats share."""
        return False

    def sample_first_groups(self) -> bool:
        """Sample and check the stage's first groups of answers, for the command `check`.

        Return False if this kind of stage samples no groups, as SFT does not.
        """
        return False

    @property
    def _game_options(self) -> str:
        return "".join(f", {name} {value}" for name, value in self.stage.game.items())

    def _store(self, episodes: list[Episode], **tables: dict[str, list[Any]]) -> None:
        kept, step = episodes[:_KEPT_EPISODES], self.run.checkpoints.state.steps + 1
        self.run.directory.add_episodes(f"train_{self.stage.name}", kept, **tables, step=step)


class SFTRunner(StageRunner):
    stage: SFT
    shown: ClassVar = {"train/loss": "loss {:.3f}"}
    is_warm_start = True

    def describe(self) -> str:
        stage, source = self.stage, "the game's scripted teacher"
        if stage.teacher:
            source = f"the opponent {stage.teacher}"
        if stage.traces:
            source = f"the {len({trace.origin for trace in self.planned.traces})} in {stage.traces}"
        source += self._game_options
        return f"{stage.steps} SFT steps of {stage.batch_size} traces from {source}"

    def trainer(self, hooks: Hooks) -> StepMixin:
        backend, traces = self.run.backend, self.planned.traces
        rows = batches(self.stage, traces, backend.chat, backend.spec.context)
        self.run.seen.add(in_traces(traces, any_rules=bool(self.stage.traces)))
        return WarmStartTrainer(backend, self.stage, rows, self.run.directory.scratch, hooks)


class GRPORunner(StageRunner):
    stage: GRPO
    shown: ClassVar = {
        "rollout/reward/mean": "reward {:+.3f}",
        "rollout/valid": "valid {:4.0%}",
        "rollout/legal_mass": "legal if decoded {:4.0%}",
        "rollout/flat_groups": "flat groups {:4.0%}",
        "grad_norm": "gradient {:.2f}",
    }

    @property
    def has_seat_adapters(self) -> bool:
        return SECOND in self.stage.opponents

    def describe(self) -> str:
        stage = self.stage
        rewards = [
            f"{reward.name}:{reward.weight:g}".removesuffix(":1") for reward in self.planned.rewards
        ]
        description = (
            f"{stage.steps} GRPO steps of {stage.groups} groups of {stage.group_size}"
            f"{self._game_options}; rewards {', '.join(rewards)}"
        )
        if self.planned.game.seats > 1:
            description += f"; against {', '.join(stage.opponents)}"
        if self.planned.game.seats > 1 or stage.estimator != "group":
            description += f"; {stage.estimator} advantages"
        if stage.legal_moves == "drawn":
            description += "; only the moves that `random` makes"
        if stage.optimizer == "muon":
            description += "; Muon"
        if stage.kl_weight and stage.kl_renew_every:
            description += f"; a KL reference that is renewed every {stage.kl_renew_every} steps"
        if stage.playouts:
            description += f"; {stage.playouts} playouts of each legal move"
        return description

    def trainer(self, hooks: Hooks) -> StepMixin:
        run, state = self.run, self.run.checkpoints.state
        auxiliary, rollouts = self._rollouts()
        hooks = replace(hooks, on_rollout=partial(self._on_rollout, rollouts))
        start = state.snapshots.get("warm_start", state.start)
        momentum = self.stage.momentum_for(self.planned.game.seats)
        stage = self.stage.model_copy(update={"momentum": momentum})
        return GameGRPOTrainer(
            run.backend, stage, rollouts, run.directory.scratch, hooks, auxiliary, start
        )

    def sample_first_groups(self) -> bool:
        _, rollouts = self._rollouts()
        try:
            self._on_rollout(rollouts, rollouts(0))
        except AlreadySolved as solved:
            self.run.findings.warn("flat_reward", f"The task is already solved: {solved}.")
        return True

    def _rollouts(self) -> tuple[AuxiliaryAdapters, Callable[[int], Rollout]]:
        backend, game = self.run.backend, self.planned.game
        auxiliary = AuxiliaryAdapters(
            backend, self.stage, game.seats, self.run.checkpoints.state.seats()
        )
        return auxiliary, partial(
            collect, backend, game, self.planned.rewards, self.stage, auxiliary
        )

    def _on_rollout(self, rollouts: Callable[[int], Rollout], rollout: Rollout) -> None:
        # Each step stores one group, and the steps take the groups in rotation.
        group = rollout.number % len(rollout.total)
        rewards = {name: table[group].tolist() for name, table in rollout.rewards.items()}
        first = group * self.stage.group_size
        extras = {name: values[first:] for name, values in rollout.log.extras.items()}
        self._store(rollout.groups[group], rewards=rewards, extras=extras)
        groups = self.run.watchdog.groups
        groups.best_score = self.planned.game.best_score()
        groups.responsive = self.run.probed.get(self.stage.name, Probed()).responsive
        with self.run.findings.stopwatch.part("watchdog"):
            if rollout.number == 0:
                groups.begin_stage(rollout, rollouts)
            groups.watch(rollout)
            self.run.watchdog.trends.watch(rollout, groups.best_score)
        self.run.seen.add_games(rollout.episodes)


class DistillRunner(StageRunner):
    stage: Distill
    shown: ClassVar = {
        "reverse_kl": "reverse KL {:.3f}",
        "gold_loss": "gold {:.3f}",
        "finish_rate": "finished {:4.0%}",
        "grad_norm": "gradient {:.2f}",
    }

    def describe(self) -> str:
        stage = self.stage
        on_policy = f"{stage.groups * stage.group_size} student answers"
        parts = [on_policy] * (stage.gold_weight < 1 or stage.gold_decay > 0)
        parts += [f"{stage.batch_size} gold answers"] * (stage.gold_weight > 0)
        teacher = stage.teacher or "the model before pruning"
        return (
            f"{stage.steps} steps of {' and '.join(parts)}{self._game_options}; taught by {teacher}"
        )

    def trainer(self, hooks: Hooks) -> StepMixin:
        run, stage, game = self.run, self.stage, self.planned.game
        teacher, hooks = run.teachers[stage.name], replace(hooks, on_episodes=self._on_episodes)
        gold = stage_gold(run.backend, teacher, game, stage, run.directory)
        run.seen.add(gold_openings(game, stage, run.directory))
        return DistillTrainer(
            run.backend, stage, teacher, self._sample, gold, run.directory.scratch, hooks
        )

    def _sample(self, step: int) -> list[Episode]:
        backend, run_seed = self.run.backend, self.run.backend.spec.seed
        seeds = group_seeds(run_seed, self.stage, step, Replay())
        seed = derive_seed(run_seed, self.stage.name, step)
        return sample_episodes(backend, None, self.planned.game, "train", seeds, seed)

    def _on_episodes(self, step: int, episodes: list[Episode]) -> None:
        self._store(episodes)
        self.run.seen.add_games(episodes)
        with self.run.findings.stopwatch.part("watchdog"):
            self.run.watchdog.students.watch_answers(self.stage, step, episodes)


RUNNERS: dict[str, type[StageRunner]] = {
    "sft": SFTRunner,
    "grpo": GRPORunner,
    "distill": DistillRunner,
}
