"""The reinforcement-learning stage."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from playtune.backends.base import Backend, Weights
from playtune.backends.scorer import ByRow
from playtune.config.settings import GRPO, SECOND
from playtune.model.rows import Ids, Row
from playtune.training.cast import Cast
from playtune.training.loss import Objective, policy_scalars
from playtune.training.merging import needed_rows
from playtune.training.rollout import Rollout
from playtune.training.trainer import OnStep, OwnSteps, training_arguments

_CAP_FOR_VLLM = 2.0  # as in verl


class _Lesson(NamedTuple):
    """What one adapter learns from a rollout."""

    rows: list[Row]
    tokens: int

    def record(self, field: str, scored: ByRow) -> None:
        for index, values in scored.items():
            change: dict[str, Any] = {field: tuple(values.tolist())}
            self.rows[index] = replace(self.rows[index], **change)


class GameTrainer(OwnSteps, GRPOTrainer):  # type: ignore[misc]
    def __init__(
        self,
        backend: Backend,
        stage: GRPO,
        collect: Callable[[int], Rollout],
        folder: Path,
        on_step: OnStep,
        cast: Cast | None = None,
    ) -> None:
        if stage.importance_cap is None and backend.samples_with_vllm:
            stage = stage.model_copy(update={"importance_cap": _CAP_FOR_VLLM})
        config = GRPOConfig(
            **training_arguments(backend.settings, backend.model, stage, folder),
            gradient_accumulation_steps=1,
            loss_type="dapo",
            epsilon=stage.clip_low,
            epsilon_high=stage.clip_high,
            temperature=stage.temperature,
            max_completion_length=backend.settings.max_answer_tokens,
            mask_truncated_completions=False,  # such rows never reach the loss
            importance_sampling_level="token",
            use_bias_correction_kl=False,
            vllm_importance_sampling_correction=False,  # it costs a pass, and ours does not
            beta=0.0,  # otherwise TRL adds a reference adapter, and fails on it in the next stage
            # The smallest batch that TRL accepts; it sizes only the placeholder.
            per_device_train_batch_size=2,
            num_generations=2,
            steps_per_generation=1,
        )
        placeholder = Dataset.from_list([{"prompt": ""}] * stage.steps)
        super().__init__(
            backend, on_step, args=config, train_dataset=placeholder, reward_funcs=_never_called
        )
        self._stage = stage
        self._collect = collect
        from_base = stage.kl_reference == "base"
        self._reference = backend.base_weights if from_base else backend.snapshot()
        self.cast = cast or Cast(backend, stage)
        self._lessons: dict[str | None, _Lesson] = {}
        self._value_targets: list[tuple[Ids, float]] = []
        self.at("on_pre_optimizer_step", self._clip_others)  # fp16's scale is gone by then

    def create_optimizer(self, *arguments: Any) -> Any:
        optimizer = super().create_optimizer(*arguments)
        for own in self.cast.trained.values():
            optimizer.add_param_group({"params": list(own.values()), "weight_decay": 0.0})
        return optimizer

    def chunk_losses(self, step: int) -> Iterator[torch.Tensor]:
        number, reuse = divmod(step, self._stage.updates_per_rollout)
        if not reuse:
            rollout = self._collect(number)
            self._prepare(rollout)
            self.cast.after_rollout(number, rollout.baselines)
        self.backend.train_mode()
        # The live adapter comes last, since the others borrow its gradient's place.
        if critic := self.cast.critic:
            losses = []
            for each in critic.head.values():
                each.grad = None
            with self._training(critic.adapter):
                for loss in critic.losses(self._value_targets):
                    losses.append(float(loss.detach()))
                    yield loss
            self.scalars["train/critic_loss"] = sum(losses)
        for name, lesson in self._lessons.items():
            with self._training(self.cast.trained[name] if name else None):
                yield from self._policy_losses(lesson, is_first_use=not reuse)

    def _policy_losses(self, lesson: _Lesson, is_first_use: bool) -> Iterator[torch.Tensor]:
        scored: ByRow = {}
        for part in self.scorer.parts(Objective(self._stage, lesson.tokens), lesson.rows):
            scored |= part.logprobs
            yield part.loss
        logprobs = [scored[index] for index in range(len(lesson.rows))]
        self.scalars |= policy_scalars(self._stage, lesson.tokens, lesson.rows, logprobs)
        if is_first_use and self._stage.updates_per_rollout > 1:
            lesson.record("old_logprobs", scored)

    @contextmanager
    def _training(self, adapter: Weights | None) -> Iterator[None]:
        """Another adapter stands in for the live one, and takes the gradient away with it."""
        with self.backend.using(adapter):
            yield
        for name, each in (adapter or {}).items():
            each.grad, self.backend.live[name].grad = self.backend.live[name].grad, None

    def _clip_others(self) -> None:
        """TRL clips only the live adapter. Each of the others has a norm of its own."""
        for own in self.cast.trained.values():
            torch.nn.utils.clip_grad_norm_(own.values(), self._stage.max_grad_norm)

    def answer_logprobs(self, rows: Sequence[Row]) -> list[float]:
        self.backend.train_mode()
        scored = self.scorer.logprobs(Objective(self._stage, 1), rows)
        return [value for index in sorted(scored) for value in scored[index].tolist()]

    def carried(self) -> dict[str, Any]:
        own: dict[str, Any] = {"cast": self.cast.carried()}
        if self._stage.kl_weight:
            own["reference"] = self._reference
        if self.state.global_step % self._stage.updates_per_rollout:
            lessons = [
                (name, [vars(row) for row in each.rows], each.tokens)
                for name, each in self._lessons.items()
            ]
            own["rollout"] = lessons, self._value_targets, dict(self.scalars), self.samples
        return super().carried() | own

    def take_up(self, carried: dict[str, Any]) -> None:
        super().take_up(carried)
        self.cast.take_up(carried["cast"])
        self._reference = carried.get("reference", self._reference)
        if "rollout" in carried:
            lessons, self._value_targets, scalars, self.samples = carried["rollout"]
            self.scalars = dict(scalars)
            for name, rows, tokens in lessons:
                self._lessons[name] = _Lesson([Row(**row) for row in rows], tokens)

    def _prepare(self, rollout: Rollout) -> None:
        self.scalars, self.samples = rollout.scalars(), len(rollout.episodes)
        self._value_targets = rollout.value_targets
        names = [SECOND, None] if SECOND in self.cast.trained else [None]
        self._lessons = {name: self._lesson(rollout, name) for name in names}
        useful = sum(bool(row.advantage) for row in self._lessons[None].rows)
        self.scalars["rollout/useful_rows"] = useful

    def _lesson(self, rollout: Rollout, adapter: str | None) -> _Lesson:
        rows = rollout.rows(adapter)
        lesson = _Lesson(needed_rows(self._stage, rows), max(sum(len(r.answer) for r in rows), 1))
        if not lesson.rows:
            # A zero gradient is still a gradient: the optimizer and the fp16 scaler expect one.
            ids = self.backend.chat.answer_ids("a")
            lesson.rows.append(Row(ids[:1], ids[:1], advantage=0.0))
        elif self._stage.kl_weight:
            self.backend.train_mode()
            with self.backend.stopwatch.part("reference"), self.backend.using(self._reference):
                scored = self.scorer.logprobs(Objective(self._stage, lesson.tokens), lesson.rows)
            lesson.record("reference_logprobs", scored)
        return lesson


def _never_called(**_: Any) -> list[float]:
    raise AssertionError("TRL insists on a reward function, but rollouts are judged outside it")
