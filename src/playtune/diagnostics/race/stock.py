"""The stock trainer's part of the race. It stores its weights, which playtune then validates."""

from typing import Any

from safetensors.torch import load_file, save_file
from transformers import TrainerCallback

from playtune.config.settings import GRPO
from playtune.diagnostics.bench.meter import now
from playtune.diagnostics.bench.results import PeerSettings
from playtune.diagnostics.bench.stock import load, stock_trainer
from playtune.diagnostics.bench.stock_games import StockGames
from playtune.diagnostics.race.results import Cost, RaceJob
from playtune.games.loop import with_scores
from playtune.games.trl_style import RewardLog
from playtune.games.types import Episode
from playtune.models.weights import LiveWeights, lora_weights
from playtune.plan import make_plan
from playtune.training.matches import rewards_by_round
from playtune.utils.seeds import derive_seed


def train(job: RaceJob, how: PeerSettings, learning_rate: float) -> list[Cost]:
    """Train until the cap, and return the cost at each step whose weights were stored."""
    settings, planned = job.settings, make_plan(job.settings).stages[-1]
    stage = job.stage.model_copy(update={"learning_rate": learning_rate})
    model, tokenizer = load(settings)
    adapter, games = LiveWeights(), StockGames(planned.game)
    adapter.live = lora_weights(model)
    adapter.restore(load_file(job.start))

    def reward(episodes: list[Episode], **_: Any) -> list[float]:
        scored, cap = with_scores(planned.game, episodes), settings.max_answer_tokens
        totals = rewards_by_round(planned.rewards, stage, cap, scored, RewardLog())[1]
        return list(totals.sum(axis=1))

    first = derive_seed(settings.seed, stage.name)  # playtune's groups begin with this seed too.
    prompts = [games.prompt(first + group) for group in range(stage.steps * stage.groups)]
    trainer = stock_trainer(
        (model, tokenizer), settings, stage, job.scratch, how, prompts, reward, games
    )
    trainer.add_callback(clock := _Clock(job, stage, games, adapter))
    trainer.train()
    return clock.stored


class _Clock(TrainerCallback):  # type: ignore[misc]
    def __init__(self, job: RaceJob, stage: GRPO, games: StockGames, adapter: LiveWeights) -> None:
        self._job, self._stage, self._games, self._adapter = job, stage, games, adapter
        self._cost, self._began = Cost(), 0.0
        self.stored: list[Cost] = []

    def on_step_begin(self, args: Any, *_: Any, **__: Any) -> None:
        self._games.sampled_tokens = self._games.decode_steps = 0
        self._began = now(args.device)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        seconds, games = now(args.device) - self._began, self._games
        self._cost = self._cost.after_step(seconds, games.sampled_tokens, games.decode_steps)
        is_over = self._cost.seconds >= self._job.cap
        if is_over or self._stage.validates_at(self._cost.steps):
            save_file(self._adapter.snapshot(), self._job.weights_at(self._cost.steps))
            self.stored.append(self._cost)
        control.should_training_stop |= is_over
