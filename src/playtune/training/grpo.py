"""The reinforcement-learning stage."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from playtune.backends.base import Backend
from playtune.config.settings import GRPO
from playtune.model.rows import Row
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
            **training_arguments(backend, stage, folder),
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
        self.beta = stage.kl_weight  # read by Unsloth's loss
        self._stage = stage
        self._collect = collect
        from_base = stage.kl_reference == "base"
        self._reference = backend.base_weights if from_base else backend.snapshot()
        self._chunks: list[list[Row]] = []
        self._step_tokens = 1

    def chunk_losses(self, step: int) -> Iterator[torch.Tensor]:
        number, reuse = divmod(step, self._stage.updates_per_rollout)
        began = time.perf_counter()
        rollout = None if reuse else self._collect(number)
        self.scalars["rollout_seconds"] = time.perf_counter() - began
        self.backend.train_mode()
        if rollout:
            self.scalars |= rollout.scalars()
            self._prepare(rollout)
        for chunk in self._chunks:
            yield self.backend.policy_loss(self, self._stage, chunk, self._step_tokens)

    def _prepare(self, rollout: Rollout) -> None:
        rows = rollout.rows()
        self._step_tokens = max(sum(len(row.answer) for row in rows), 1)
        if not self._stage.kl_weight:
            rows = [row for row in rows if row.advantage]
        if not rows:
            # A zero gradient is still a gradient: the optimizer and the fp16 scaler expect one.
            turn = next(turn for episode in rollout.episodes for turn in episode.turns)
            self._chunks = [[Row(turn.prompt_ids, turn.answer_ids[:1], advantage=0.0)]]
            return
        self._chunks = self.backend.split(rows)
        if self._stage.updates_per_rollout > 1:
            self._record_logprobs("old_logprobs")
        if self._stage.kl_weight:
            with self.backend.using(self._reference):
                self._record_logprobs("reference_logprobs")

    def _record_logprobs(self, field: str) -> None:
        for chunk in self._chunks:
            for index, values in enumerate(self.backend.logprobs(self, chunk)):
                change: dict[str, Any] = {field: tuple(values.tolist())}
                chunk[index] = replace(chunk[index], **change)


def _never_called(**_: Any) -> list[float]:
    raise AssertionError("TRL insists on a reward function, but rollouts are judged outside it")
