"""Benchmarks playtune, with the same trainer, game loop and sampler as a real run."""

from functools import partial
from pathlib import Path

from playtune.diagnostics.bench.meter import Meter
from playtune.diagnostics.bench.results import BenchJob, Measurement
from playtune.diagnostics.bench.workloads import PromptGame, group_prompts
from playtune.games.rewards import Reward
from playtune.games.user_code import UserCode
from playtune.models.backends import load_backend
from playtune.models.backends.base import Backend
from playtune.training.auxiliary import AuxiliaryAdapters
from playtune.training.grpo import GameGRPOTrainer, collect


def measure(job: BenchJob, backend: Backend | None = None) -> Measurement:
    backend = backend or load_backend(job.settings, job.scratch)
    backend.chat.stop_ids = frozenset()
    meter = Meter(job, backend.model)
    game = PromptGame(prompts=group_prompts(job.workload, backend.chat), turns=job.workload.turns)
    reward = Reward("varied", 1.0, UserCode("reward", Path(__file__)), meter.reward)
    rollouts = partial(
        collect, backend, game, [reward], job.stage, AuxiliaryAdapters(backend, job.stage)
    )
    return meter.measure(GameGRPOTrainer(backend, job.stage, rollouts, job.scratch))
