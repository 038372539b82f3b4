"""The supervised stage."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from playtune.backends.base import Backend
from playtune.config.settings import SFT, Stage
from playtune.model.rows import Row
from playtune.training.loss import Objective
from playtune.training.trainer import OnStep, OwnSteps, training_arguments


class SupervisedTrainer(OwnSteps, SFTTrainer):  # type: ignore[misc]
    def __init__(self, backend: Backend, stage: Stage, folder: Path, on_step: OnStep) -> None:
        config = SFTConfig(
            **training_arguments(backend.settings, backend.model, stage, folder),
            gradient_accumulation_steps=1,
            per_device_train_batch_size=1,
            max_length=backend.settings.context,
            packing=False,
            padding_free=False,
            dataset_kwargs={"skip_prepare_dataset": True},
        )
        placeholder = Dataset.from_list([{"input_ids": [0, 0], "labels": [0, 0]}] * stage.steps)
        super().__init__(backend, on_step, args=config, train_dataset=placeholder)


class WarmStartTrainer(SupervisedTrainer):
    def __init__(
        self,
        backend: Backend,
        stage: SFT,
        batches: Sequence[list[Row]],
        folder: Path,
        on_step: OnStep,
    ) -> None:
        super().__init__(backend, stage, folder, on_step)
        self._stage, self._batches = stage, batches

    def chunk_losses(self, step: int) -> Iterator[torch.Tensor]:
        rows = self._batches[step]
        objective = Objective(self._stage, sum(len(row.answer) for row in rows))
        self.samples = len(rows)
        self.backend.train_mode()
        for part in self.scorer.parts(objective, rows):
            yield part.loss
