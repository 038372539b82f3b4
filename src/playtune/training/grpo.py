"""The reinforcement-learning stage."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from playtune.backends.base import Backend
from playtune.backends.scorer import ByRow
from playtune.config.settings import GRPO
from playtune.model.rows import Row
from playtune.training.loss import Objective, policy_scalars
from playtune.training.merging import needed_rows
from playtune.training.rollout import Rollout
from playtune.training.trainer import OnStep, OwnSteps, training_arguments


class GameTrainer(OwnSteps, GRPOTrainer):  # type: ignore[misc]
    def __init__(
        self,
        backend: Backend,
        stage: GRPO,
        collect: Callable[[int], Rollout],
        folder: Path,
        on_step: OnStep,
    ) -> None:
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
            vllm_importance_sampling_correction=False,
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
        self._rows: list[Row] = []
        self._objective = Objective(stage, step_tokens=1)

    def chunk_losses(self, step: int) -> Iterator[torch.Tensor]:
        number, reuse = divmod(step, self._stage.updates_per_rollout)
        if not reuse:
            self._prepare(self._collect(number))
        self.backend.train_mode()
        scored: ByRow = {}
        for part in self.scorer.parts(self._objective, self._rows):
            scored |= part.logprobs
            yield part.loss
        logprobs = [scored[index] for index in range(len(self._rows))]
        tokens = self._objective.step_tokens
        self.scalars |= policy_scalars(self._stage, tokens, self._rows, logprobs)
        if not reuse and self._stage.updates_per_rollout > 1:
            self._record("old_logprobs", scored)

    def carried(self) -> dict[str, Any]:
        own: dict[str, Any] = {"reference": self._reference} if self._stage.kl_weight else {}
        if self.state.global_step % self._stage.updates_per_rollout:
            rows = [vars(row) for row in self._rows]
            own["rollout"] = rows, self._objective.step_tokens, dict(self.scalars), self.samples
        return super().carried() | own

    def take_up(self, carried: dict[str, Any]) -> None:
        super().take_up(carried)
        self._reference = carried.get("reference", self._reference)
        if "rollout" in carried:
            rows, tokens, scalars, self.samples = carried["rollout"]
            self._rows, self.scalars = [Row(**row) for row in rows], dict(scalars)
            self._objective = Objective(self._stage, tokens)

    def _prepare(self, rollout: Rollout) -> None:
        self.scalars = rollout.scalars()
        self.samples = len(rollout.episodes)
        rows = rollout.rows()
        self._objective = Objective(self._stage, max(sum(len(row.answer) for row in rows), 1))
        self._rows = needed_rows(self._stage, rows)
        self.scalars["rollout/useful_rows"] = sum(bool(row.advantage) for row in self._rows)
        if not self._rows:
            # A zero gradient is still a gradient: the optimizer and the fp16 scaler expect one.
            turn = next(turn for episode in rollout.episodes for turn in episode.turns)
            self._rows = [Row(turn.prompt_ids, turn.answer_ids[:1], advantage=0.0)]
        elif self._stage.kl_weight:
            self.backend.train_mode()
            with self.backend.stopwatch.part("reference"), self.backend.using(self._reference):
                self._record(
                    "reference_logprobs", self.scorer.logprobs(self._objective, self._rows)
                )

    def _record(self, field: str, scored: ByRow) -> None:
        for index, values in scored.items():
            change: dict[str, Any] = {field: tuple(values.tolist())}
            self._rows[index] = replace(self._rows[index], **change)


def _never_called(**_: Any) -> list[float]:
    raise AssertionError("TRL insists on a reward function, but rollouts are judged outside it")
