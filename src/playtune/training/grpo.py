"""One GRPO step, from top to bottom: rollout, rewards, advantages, log-probabilities, loss.

`StepMixin.training_step` backpropagates each loss that `chunk_losses` yields.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from playtune.config.settings import GRPO, seat_name
from playtune.games.rewards import Reward
from playtune.games.trl_style import RewardLog
from playtune.games.types import Episode, Game
from playtune.models.backends.base import Backend, BySample
from playtune.models.samples import Ids, Sample
from playtune.models.weights import Seats, Weights
from playtune.training.advantages import Array, compute_advantages, discounted, explained_variance
from playtune.training.auxiliary import AuxiliaryAdapters
from playtune.training.critic import Critic, TurnIndex
from playtune.training.loss import Batch, needed_samples, policy_loss, policy_scalars
from playtune.training.matches import play_matches, reward_matches, rewards_by_round, score_matches
from playtune.training.muon import Muon
from playtune.training.playouts import value_moves
from playtune.training.positions import Position
from playtune.training.reference import KlReference
from playtune.training.rollout import Rollout
from playtune.training.trainer import NO_HOOKS, Hooks, StepMixin, training_arguments
from playtune.utils.seeds import derive_seed

_CAP_FOR_VLLM = 2.0  # verl uses the same cap on importance weights.


def collect(
    backend: Backend,
    game: Game,
    rewards: Sequence[Reward],
    stage: GRPO,
    auxiliary: AuxiliaryAdapters,
    number: int,
) -> Rollout:
    """Play and reward the stage's rollout with this `number`, and compute its advantages."""
    timed, cap = backend.stopwatch.part, backend.spec.max_answer_tokens
    matches = play_matches(backend, game, stage, auxiliary, number)
    turns = (turn for match in matches.episodes for episode in match for turn in episode.turns)
    backend.decoded.update(sampled_tokens=sum(len(turn.answer_ids) for turn in turns))
    with timed("rewards"):
        log = RewardLog(number * stage.updates_per_rollout, stage.steps)
        matches = score_matches(game, matches, log)
        earned = reward_matches(matches, rewards, stage, cap, log)
    values, explained, prompts = None, None, dict[TurnIndex, Ids]()
    if auxiliary.critic:
        with timed("reference"):
            returns = discounted(earned.total, stage.discount)
            values, prompts = auxiliary.critic.estimate(matches.episodes, returns)
            explained = explained_variance(stage, returns, values, list(prompts))
    with timed("rewards"):
        advantages = compute_advantages(
            stage, earned.total, matches.learners, auxiliary.baselines, values, earned.of_branches
        )
    rollout = Rollout.of_learners(stage, number, matches, earned, advantages, prompts, explained)
    if not stage.playouts:
        return rollout

    def reward(playouts: list[Episode]) -> Array:
        return rewards_by_round(rewards, stage, cap, playouts, RewardLog(log.step, log.steps))[1]

    with timed("games"):
        seed = derive_seed(backend.spec.seed, stage.name, number, "playouts")
        move_values = value_moves(game, stage, matches.episodes, matches.learners, reward, seed)
    return replace(rollout, move_values=move_values)


class GameGRPOTrainer(StepMixin, GRPOTrainer):  # type: ignore[misc]
    def __init__(
        self,
        backend: Backend,
        stage: GRPO,
        collect: Callable[[int], Rollout],
        folder: Path,
        hooks: Hooks = NO_HOOKS,
        auxiliary: AuxiliaryAdapters | None = None,
        start: Weights | None = None,
    ) -> None:
        if stage.importance_cap is None and backend.samples_with_vllm:
            stage = stage.model_copy(update={"importance_cap": _CAP_FOR_VLLM})
        placeholder = Dataset.from_list([{"prompt": ""}] * stage.steps)
        config = _trl_config(backend, stage, folder)
        super().__init__(
            backend, hooks, args=config, train_dataset=placeholder, reward_funcs=_never_called
        )
        self._stage = stage
        self._collect = collect
        references = {"base": backend.base_weights, "start": start}
        weights = references.get(stage.kl_reference) or backend.snapshot()
        self._reference = KlReference(backend, weights, self._logprobs)
        self.auxiliary = auxiliary or AuxiliaryAdapters(backend, stage)
        self._batches: dict[str | None, list[Batch]] = {}
        self._value_targets: list[tuple[Ids, float]] = []
        # Clip at this event, because fp16's loss scale is gone from the gradients by then.
        self.at("on_pre_optimizer_step", self._clip_others)

    def chunk_losses(self, step: int) -> Iterator[torch.Tensor]:
        number, reuse = divmod(step, self._stage.updates_per_rollout)
        # A stage that was resumed with more steps may have no saved batches.
        is_first_use = not reuse or not self._batches
        if (every := self._stage.kl_renew_every) and step and not step % every:
            self._reference.renew()
        if is_first_use:
            rollout = self._collect(number)
            self.hooks.on_rollout(rollout)
            self._prepare(rollout)
            self.auxiliary.after_rollout(
                rollout.number, rollout.baselines, rollout.teaching_seeds()
            )
            self.auxiliary.drafting.after_rollout(rollout.episodes)
        self.backend.train_mode()
        # The live adapter comes last, since the others use its `grad` tensors while they train.
        if self.auxiliary.critic:
            yield from self._critic_losses(self.auxiliary.critic)
        for name, batches in self._batches.items():
            with self._training(self.auxiliary.trained[name] if name else None):
                for batch in batches:
                    scored = yield from self.batch_losses(batch)
                    logprobs = [scored[index] for index in range(len(batch.samples))]
                    self.scalars |= policy_scalars(
                        self._stage, batch.tokens, batch.samples, logprobs
                    )
                    if is_first_use and self._stage.updates_per_rollout > 1:
                        batch.record_old_logprobs(scored)

    def batch_losses(self, batch: Batch) -> Generator[torch.Tensor, None, BySample]:
        """Yield a loss for each forward pass, and then return the samples' log-probabilities."""
        scored: BySample = {}
        if self.unsloth_loss:
            yield from self.unsloth_loss.policy_losses(batch, self._stage, scored)
            return scored
        for logprobs in self.scorer.passes(batch.samples, self._stage.temperature):
            scored |= {index: values.detach() for index, values in logprobs.items()}
            yield policy_loss(batch, logprobs, self._stage)
        return scored

    def _prepare(self, rollout: Rollout) -> None:
        self.scalars, self.step_size = rollout.scalars(), len(rollout.episodes)
        self._value_targets = rollout.value_targets
        names = [*map(seat_name, self.auxiliary.seats), None]
        self._batches = {name: self._batches_of(rollout, name) for name in names}
        useful = (sample.advantage for batch in self._batches[None] for sample in batch.samples)
        self.scalars["rollout/useful_rows"] = sum(map(bool, useful))

    def _batches_of(self, rollout: Rollout, adapter: str | None) -> list[Batch]:
        """Return an adapter's batches: one for legal moves, and one for freely decoded answers.

        In the loss's token count, each visit to a position counts as one token.
        """
        samples, positions = rollout.samples(adapter), rollout.positions(adapter)
        tokens = sum(len(sample.answer) for sample in samples)
        tokens = max(tokens + sum(position.visits for position in positions), 1)
        samples = needed_samples(self._stage, samples)
        if self._stage.kl_weight:
            pairs = zip(samples, self._reference.logprobs(samples), strict=True)
            samples = [replace(sample, reference_logprobs=logprobs) for sample, logprobs in pairs]
        both = self._move_samples(positions, rollout.number), samples
        # If there is nothing to learn, use a sample with zero advantage, because the optimizer and
        # the fp16 scaler still expect a gradient.
        ids = self.backend.chat.answer_ids("a")[:1]
        idle = Batch([Sample(ids, ids, advantage=0.0)], tokens)
        return [Batch(part, tokens) for part in both if part] or [idle]

    def _move_samples(self, positions: list[Position], number: int) -> list[Sample]:
        stage = self._stage
        if positions and stage.kl_weight:
            moves = [move for position in positions for move in position.moves]
            logprobs = iter(self._reference_logprobs(moves, number))
            positions = [position.with_reference(logprobs) for position in positions]
            self.scalars["train/kl"] = fmean(position.kl for position in positions)
        weights = stage.entropy_weight_at(number), stage.kl_weight
        return [sample for position in positions for sample in position.samples(*weights)]

    def _reference_logprobs(self, moves: list[Sample], number: int) -> list[float]:
        stage, step = self._stage, number * self._stage.updates_per_rollout
        if stage.kl_reference == "uniform" and not 0 < stage.kl_renew_every <= step:
            return [0.0] * len(moves)
        return [sum(logprobs) for logprobs in self._reference.logprobs(moves)]

    def _logprobs(self, samples: Sequence[Sample]) -> BySample:
        self.backend.train_mode()
        return (self.unsloth_loss or self.scorer).logprobs(samples, self._stage.temperature)

    def _critic_losses(self, critic: Critic) -> Iterator[torch.Tensor]:
        losses = []
        for parameter in critic.head.values():
            parameter.grad = None
        with self._training(critic.adapter):
            for loss in critic.losses(self._value_targets):
                losses.append(float(loss.detach()))
                yield loss
        self.scalars["train/critic_loss"] = sum(losses)

    @contextmanager
    def _training(self, adapter: Weights | None) -> Iterator[None]:
        """Swap `adapter` in for the block, and then move the accumulated gradient onto it."""
        with self.backend.using(adapter):
            yield
        for name, parameter in (adapter or {}).items():
            parameter.grad, self.backend.live[name].grad = self.backend.live[name].grad, None

    def create_optimizer(self, *arguments: Any) -> Any:
        if self._stage.optimizer == "muon" and self.optimizer is None:
            weights = list(self.backend.live.values())
            self.optimizer = Muon(weights, self._stage.learning_rate, self.args.adam_beta1)
        optimizer = super().create_optimizer(*arguments)
        for adapter in self.auxiliary.trained.values():
            optimizer.add_param_group({"params": list(adapter.values()), "weight_decay": 0.0})
        return optimizer

    def _clip_others(self) -> None:
        """Clip each other adapter's gradient by its own norm. TRL clips only the live adapter."""
        for adapter in self.auxiliary.trained.values():
            torch.nn.utils.clip_grad_norm_(adapter.values(), self._stage.max_grad_norm)

    def seat_adapters(self) -> Seats:
        return {
            seat: {name: weight.detach().to("cpu", copy=True) for name, weight in adapter.items()}
            for seat, adapter in self.auxiliary.seats.items()
        }

    def answer_logprobs(self, samples: Sequence[Sample]) -> list[float]:
        scored = self._logprobs(samples)
        return [value for index in sorted(scored) for value in scored[index].tolist()]

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"auxiliary": self.auxiliary.state_dict()}
        if self._stage.kl_weight:
            state["reference"] = self._reference.weights
            state["read_by_reference"] = dict(self._reference.known)
        if self.state.global_step % self._stage.updates_per_rollout:
            batches = [
                (name, [vars(sample) for sample in batch.samples], batch.tokens)
                for name, of_adapter in self._batches.items()
                for batch in of_adapter
            ]
            state["rollout"] = batches, self._value_targets, dict(self.scalars), self.step_size
        return super().state_dict() | state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if "auxiliary" in state:
            self.auxiliary.load_state_dict(state["auxiliary"])
        self._reference.weights = state.get("reference", self._reference.weights)
        self._reference.known |= state.get("read_by_reference", {})
        if "rollout" in state:
            batches, self._value_targets, scalars, self.step_size = state["rollout"]
            self.scalars = dict(scalars)
            for name, samples, tokens in batches:
                batch = Batch([Sample(**sample) for sample in samples], tokens)
                self._batches.setdefault(name, []).append(batch)


def _trl_config(backend: Backend, stage: GRPO, folder: Path) -> GRPOConfig:
    """Return TRL's configuration for the stage. Its loss settings affect only Unsloth's loss."""
    return GRPOConfig(
        **training_arguments(backend.spec, backend.model, stage, folder),
        gradient_accumulation_steps=1,
        adam_beta1=stage.momentum_for(seats=1),
        loss_type="dapo",
        epsilon=stage.clip_low,
        epsilon_high=stage.clip_high,
        temperature=stage.temperature,
        max_completion_length=backend.spec.max_answer_tokens,
        mask_truncated_completions=False,  # playtune drops masked samples before the loss.
        importance_sampling_level="token",
        use_bias_correction_kl=False,
        # TRL's correction costs an extra forward pass, and playtune's does not.
        vllm_importance_sampling_correction=False,
        # With any other beta, TRL adds a reference adapter and fails on it in the next stage.
        beta=0.0,
        # This is the smallest batch that TRL accepts. It applies only to the placeholder dataset.
        per_device_train_batch_size=2,
        num_generations=2,
        steps_per_generation=1,
    )


def _never_called(**_: Any) -> list[float]:
    raise AssertionError(
        "TRL requires a reward function, but playtune computes rewards outside TRL"
    )
