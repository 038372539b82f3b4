"""playtune's part of the race: the shared warm start, its own training, and all validation."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

from safetensors.torch import load_file, save_file

from playtune.config.settings import SFT
from playtune.data.batches import batches
from playtune.diagnostics.race.results import Cost, Finish, RaceJob
from playtune.evaluation.holdout import play_validation
from playtune.models.backends import load_backend
from playtune.models.backends.base import Backend
from playtune.plan import Plan, make_plan
from playtune.training.auxiliary import AuxiliaryAdapters
from playtune.training.grpo import GameGRPOTrainer, collect
from playtune.training.sft import WarmStartTrainer
from playtune.training.trainer import Hooks, Scalars


def warm_start(job: RaceJob) -> float:
    """Train and store the weights that every trainer starts from, and return their score."""
    plan, backend = _load(job)
    planned = plan.stages[0]
    assert isinstance(planned.stage, SFT)
    if planned.stage.steps:
        rows = batches(planned.stage, planned.traces, backend.chat, backend.spec.context)
        WarmStartTrainer(backend, planned.stage, rows, job.scratch).take_steps()
    save_file(backend.snapshot(), job.start)
    return _score(backend, plan)


def train(job: RaceJob) -> Finish:
    plan, backend = _load(job, job.start)
    planned, stage, cost, scores = plan.stages[-1], job.stage, Cost(), dict[int, float]()

    def after_update(step: int, scalars: Scalars) -> None:
        nonlocal cost
        counts = (int(scalars[f"sampler/{name}"]) for name in ("sampled_tokens", "decode_steps"))
        cost = cost.after_step(scalars["step_time_ms"] / 1000, *counts)
        if (is_over := cost.seconds >= job.cap) or stage.validates_at(step):
            scores[step] = _score(backend, plan)
            if is_over or scores[step] >= job.mark:
                trainer.end_after_this_step()

    auxiliary = AuxiliaryAdapters(backend, stage)
    rollouts = partial(collect, backend, planned.game, planned.rewards, stage, auxiliary)
    hooks = Hooks(after_update=after_update)
    trainer = GameGRPOTrainer(backend, stage, rollouts, job.scratch, hooks, auxiliary)
    trainer.take_steps()
    return Finish(cost, scores[cost.steps] >= job.mark, scores, stage.learning_rate)


def judge(job: RaceJob, costs: Sequence[Cost], learning_rate: float) -> Finish:
    """Validate the weights that the stock trainer stored, in order, until one reaches the mark."""
    (plan, backend), scores = _load(job), {}
    for cost in costs:
        backend.restore(load_file(job.weights_at(cost.steps)))
        scores[cost.steps] = _score(backend, plan)
        if scores[cost.steps] >= job.mark:
            return Finish(cost, True, scores, learning_rate)
    return Finish(costs[-1], False, scores, learning_rate)


def _load(job: RaceJob, weights: Path | None = None) -> tuple[Plan, Backend]:
    plan, backend = make_plan(job.settings), load_backend(job.settings, job.scratch)
    if weights:
        backend.restore(load_file(weights))
    return plan, backend


def _score(backend: Backend, plan: Plan) -> float:
    return fmean(episode.score for episode in play_validation(backend, plan.game, [None]).episodes)
