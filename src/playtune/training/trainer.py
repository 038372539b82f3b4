"""Where playtune joins TRL: `training_step` is ours; the optimizer and schedule are not.

TRL's data path wants one row per prompt and shuffles the rows, which would break up prefix trees.
So its dataset is a placeholder, and each step builds its own rows.
"""

import math
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback

from playtune.backends.base import Backend
from playtune.config.settings import GRPO, SFT
from playtune.errors import Stopped

Scalars = dict[str, float]
OnStep = Callable[[int, Scalars], None]


class OwnSteps:
    """Goes before a TRL trainer in a class's bases. Subclasses write `chunk_losses`."""

    accelerator: Any
    state: Any

    def __init__(self, backend: Backend, on_step: OnStep, **arguments: Any) -> None:
        arguments |= {"model": backend.model, "processing_class": backend.chat.tokenizer}
        super().__init__(**arguments)
        self.remove_callback(PrinterCallback)  # type: ignore[attr-defined]
        self.backend = backend
        self.scalars: Scalars = {}
        self._on_step = on_step
        self._step_began = 0.0

    def chunk_losses(self, step: int) -> Iterable[torch.Tensor]:
        """The parts of this step's loss. Lazily, so that one chunk is in memory at a time."""
        raise NotImplementedError

    def training_step(
        self, model: Any, inputs: Any, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        self._step_began = time.perf_counter()
        total = torch.zeros((), device=self.accelerator.device)
        for loss in self.chunk_losses(self.state.global_step):
            self.accelerator.backward(loss)
            total += loss.detach()
        self.scalars["train/loss"] = float(total)
        return total

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        if "grad_norm" not in logs:  # the closing summary of `train`
            return
        scalars = self.scalars | {
            "grad_norm": float(logs["grad_norm"]),
            "learning_rate": float(logs["learning_rate"]),
            "step_time_ms": 1000 * (time.perf_counter() - self._step_began),
        }
        # In fp16, an overflow only makes the scaler skip the step.
        if self.accelerator.scaler is None and not math.isfinite(scalars["grad_norm"]):
            raise Stopped(
                f"The gradient is not finite at step {self.state.global_step}. "
                "Lower the learning rate."
            )
        self._on_step(self.state.global_step, scalars)
        super().log(scalars, start_time)  # type: ignore[misc]


def training_arguments(backend: Backend, stage: SFT | GRPO, folder: Path) -> dict[str, Any]:
    """All explicit, since Unsloth changes TRL's defaults."""
    return {
        "output_dir": str(folder),
        "run_name": f"{backend.settings.recipe}_{stage.name}",
        "seed": backend.settings.seed,
        "max_steps": stage.steps,
        "learning_rate": stage.learning_rate,
        "lr_scheduler_type": stage.schedule,
        # The first step of a warm-up has a rate of zero, which would waste a very short stage.
        "warmup_steps": min(stage.warmup_steps, stage.steps // 3),
        "max_grad_norm": stage.max_grad_norm,
        "weight_decay": 0.0,
        "gradient_accumulation_steps": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        **backend.trainer_arguments(),
    }
