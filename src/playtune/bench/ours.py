"""playtune in the benchmark: the trainer, game loop and sampler of a real run."""

from functools import partial
from pathlib import Path

from playtune.backends import load_backend
from playtune.backends.base import Backend
from playtune.bench.jobs import Job, Measurement
from playtune.bench.meter import Meter
from playtune.bench.workloads import PromptGame, group_prompts
from playtune.games.rewards import Reward
from playtune.games.user_code import UserCode
from playtune.training.cast import Cast
from playtune.training.collecting import collect
from playtune.training.grpo import GameTrainer


def measure(job: Job, backend: Backend | None = None) -> Measurement:
    backend = backend or load_backend(job.settings, job.scratch)
    backend.chat.stop_ids = frozenset()
    meter = Meter(job, backend.model)
    game = PromptGame(prompts=group_prompts(job.workload, backend.chat))
    reward = Reward("varied", 1.0, UserCode("reward", Path(__file__)), meter.reward)
    rollouts = partial(collect, backend, game, [reward], job.stage, Cast(backend, job.stage))
    return meter.measure(GameTrainer(backend, job.stage, rollouts, job.scratch, lambda *_: None))
