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

_CAP_FOR_VLLM = 2.0  # as in verl


def collect(
    backend: Backend,
    game: Game,
    rewards: Sequence[Reward],
    stage: GRPO,
    auxiliary: AuxiliaryAdapters,
    number: int,
) -> Rollout:
    """The stage's rollout with this number."""
    timed, cap = backend.stopwatch.part, backend.spec.max_answer_tokens
    matches = play_matches(backend, game, stage, auxiliary, number)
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
        found = value_moves(game, stage, matches.episodes, matches.learners, reward, seed)
    return replace(rollout, move_values=found)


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
        self.at("on_pre_optimizer_step", self._clip_others)  # fp16's scale is gone by then

    def chunk_losses(self, step: int) -> Iterator[torch.Tensor]:
        number, reuse = divmod(step, self._stage.updates_per_rollout)
        is_first_use = not reuse or not self._batches  # an extended stage may have kept none
        if (every := self._stage.kl_renew_every) and step and not step % every:
            self._reference.renew()
        if is_first_use:
            rollout = self._collect(number)
            self.hooks.on_rollout(rollout)
            self._prepare(rollout)
            self.auxiliary.after_rollout(number, rollout.baselines, rollout.teaching_seeds())
        self.backend.train_mode()
        # The live adapter comes last, since the others borrow its gradient's place.
        if self.auxiliary.critic:
            yield from self._critic_losses(self.auxiliary.critic)
        for name, batches in self._batches.items():
            with self._training(self.auxiliary.trained[name] if name else None):
                for batch in batches:
                    scored = yield from self.batch_losses(batch)
                    found = [scored[index] for index in range(len(batch.samples))]
                    self.scalars |= policy_scalars(self._stage, batch.tokens, batch.samples, found)
                    if is_first_use and self._stage.updates_per_rollout > 1:
                        batch.record_old_logprobs(scored)

    def batch_losses(self, batch: Batch) -> Generator[torch.Tensor, None, BySample]:
        """A loss for each forward pass. Returns all their log-probabilities."""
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
        """One has the legal moves, and one what was decoded. A position counts as one token."""
        samples, positions = rollout.samples(adapter), rollout.positions(adapter)
        tokens = sum(len(sample.answer) for sample in samples)
        tokens = max(tokens + sum(position.visits for position in positions), 1)
        samples = needed_samples(self._stage, samples)
        if self._stage.kl_weight:
            pairs = zip(samples, self._reference.logprobs(samples), strict=True)
            samples = [replace(each, reference_logprobs=found) for each, found in pairs]
        both = self._moves(positions, rollout.number), samples
        # A zero gradient is still a gradient: the optimizer and the fp16 scaler expect one.
        ids = self.backend.chat.answer_ids("a")[:1]
        idle = Batch([Sample(ids, ids, advantage=0.0)], tokens)
        return [Batch(own, tokens) for own in both if own] or [idle]

    def _moves(self, positions: list[Position], number: int) -> list[Sample]:
        stage = self._stage
        if positions and stage.kl_weight:
            moves = [move for position in positions for move in position.moves]
            found = iter(self._read_by_the_reference(moves, number))
            positions = [each.with_reference(found) for each in positions]
            self.scalars["train/kl"] = fmean(position.kl for position in positions)
        weights = stage.entropy_weight_at(number), stage.kl_weight
        return [sample for position in positions for sample in position.samples(*weights)]

    def _read_by_the_reference(self, moves: list[Sample], number: int) -> list[float]:
        stage, step = self._stage, number * self._stage.updates_per_rollout
        if stage.kl_reference == "uniform" and not 0 < stage.kl_renew_every <= step:
            return [0.0] * len(moves)
        return [sum(each) for each in self._reference.logprobs(moves)]

    def _logprobs(self, samples: Sequence[Sample]) -> BySample:
        self.backend.train_mode()
        return (self.unsloth_loss or self.scorer).logprobs(samples, self._stage.temperature)

    def _critic_losses(self, critic: Critic) -> Iterator[torch.Tensor]:
        losses = []
        for each in critic.head.values():
            each.grad = None
        with self._training(critic.adapter):
            for loss in critic.losses(self._value_targets):
                losses.append(float(loss.detach()))
                yield loss
        self.scalars["train/critic_loss"] = sum(losses)

    @contextmanager
    def _training(self, adapter: Weights | None) -> Iterator[None]:
        """Another adapter stands in for the live one, and takes the gradient away with it."""
        with self.backend.using(adapter):
            yield
        for name, each in (adapter or {}).items():
            each.grad, self.backend.live[name].grad = self.backend.live[name].grad, None

    def create_optimizer(self, *arguments: Any) -> Any:
        if self._stage.optimizer == "muon" and self.optimizer is None:
            weights = list(self.backend.live.values())
            self.optimizer = Muon(weights, self._stage.learning_rate, self.args.adam_beta1)
        optimizer = super().create_optimizer(*arguments)
        for own in self.auxiliary.trained.values():
            optimizer.add_param_group({"params": list(own.values()), "weight_decay": 0.0})
        return optimizer

    def _clip_others(self) -> None:
        """TRL clips only the live adapter. Each of the others has a norm of its own."""
        for own in self.auxiliary.trained.values():
            torch.nn.utils.clip_grad_norm_(own.values(), self._stage.max_grad_norm)

    def seat_adapters(self) -> Seats:
        return {
            seat: {name: each.detach().to("cpu", copy=True) for name, each in own.items()}
            for seat, own in self.auxiliary.seats.items()
        }

    def answer_logprobs(self, samples: Sequence[Sample]) -> list[float]:
        scored = self._logprobs(samples)
        return [value for index in sorted(scored) for value in scored[index].tolist()]

    def state_dict(self) -> dict[str, Any]:
        own: dict[str, Any] = {"auxiliary": self.auxiliary.state_dict()}
        if self._stage.kl_weight:
            own["reference"] = self._reference.weights
            own["read_by_reference"] = dict(self._reference.known)
        if self.state.global_step % self._stage.updates_per_rollout:
            batches = [
                (name, [vars(sample) for sample in each.samples], each.tokens)
                for name, own in self._batches.items()
                for each in own
            ]
            own["rollout"] = batches, self._value_targets, dict(self.scalars), self.step_size
        return super().state_dict() | own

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
    """Its loss settings matter only to Unsloth's loss."""
    return GRPOConfig(
        **training_arguments(backend.spec, backend.model, stage, folder),
        gradient_accumulation_steps=1,
        adam_beta1=stage.momentum_for(seats=1),
        loss_type="dapo",
        epsilon=stage.clip_low,
        epsilon_high=stage.clip_high,
        temperature=stage.temperature,
        max_completion_length=backend.spec.max_answer_tokens,
        mask_truncated_completions=False,  # such samples never reach the loss
        importance_sampling_level="token",
        use_bias_correction_kl=False,
        vllm_importance_sampling_correction=False,  # it costs a pass, and ours does not
        beta=0.0,  # otherwise TRL adds a reference adapter, and fails on it in the next stage
        # The smallest batch that TRL accepts; it sizes only the placeholder.
        per_device_train_batch_size=2,
        num_generations=2,
        steps_per_generation=1,
    )


def _never_called(**_: Any) -> list[float]:
    raise AssertionError("TRL insists on a reward function, but rollouts are judged outside it")
