"""Where playtune joins TRL: `training_step` is ours; the optimizer and schedule are not.

TRL's data path wants one row per prompt and shuffles the rows, which would break up prefix trees.
So its dataset is a placeholder, and each step builds its own rows.
"""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback

from playtune.backends.base import Backend
from playtune.backends.device import device_arguments, peak_memory
from playtune.config.settings import GRPO, SFT, Settings
from playtune.errors import Stopped

Scalars = dict[str, float]
OnStep = Callable[[int, Scalars], None]

_ROLLOUT_PARTS = ("sampling", "games", "rewards")


class OwnSteps:
    """Goes before a TRL trainer in a class's bases. Subclasses write `chunk_losses`."""

    accelerator: Any
    state: Any

    def __init__(self, backend: Backend, on_step: OnStep, **arguments: Any) -> None:
        arguments |= {"model": backend.model, "processing_class": backend.chat.tokenizer}
        super().__init__(**arguments)
        self.remove_callback(PrinterCallback)  # type: ignore[attr-defined]
        self.backend = backend
        self.scorer = backend.scorer(self)
        self.scalars: Scalars = {}
        self.samples = 0
        self._on_step = on_step
        backend.stopwatch.lap()

    def chunk_losses(self, step: int) -> Iterable[torch.Tensor]:
        """The parts of this step's loss. Lazily, so that one chunk is in memory at a time."""
        raise NotImplementedError

    def training_step(
        self, model: Any, inputs: Any, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        waited = sum(self.backend.stopwatch.lap().values())
        total = torch.zeros((), device=self.accelerator.device)
        with self.backend.stopwatch.part("gradient"):
            for loss in self.chunk_losses(self.state.global_step):
                self.accelerator.backward(loss)
                total += loss.detach()
            self.scalars |= {"train/loss": float(total), "data_wait_ms": 1000 * waited}
        return total

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        if "grad_norm" not in logs:  # the closing summary of `train`
            return
        scalars = self.scalars | {
            "grad_norm": float(logs["grad_norm"]),
            "learning_rate": float(logs["learning_rate"]),
            "train/accepted": float(not self.accelerator.optimizer_step_was_skipped),
            "memory/peak_gib": peak_memory(self.accelerator.device) / 2**30,
            **self._times(),
        }
        # In fp16, an overflow only makes the scaler skip the step.
        if self.accelerator.scaler is None and not math.isfinite(scalars["grad_norm"]):
            raise Stopped(
                f"The gradient is not finite at step {self.state.global_step}. "
                "Lower the learning rate."
            )
        self._on_step(self.state.global_step, scalars)
        super().log(scalars, start_time)  # type: ignore[misc]
        self.backend.stopwatch.lap()  # a validation is no part of the next step

    def _times(self) -> Scalars:
        seconds = self.backend.stopwatch.lap()
        seconds["optimizer"] = seconds.pop("other")  # all that TRL does after `training_step`
        parts = (*_ROLLOUT_PARTS, "reference", "gradient", "optimizer")
        return {
            "step_time_ms": 1000 * sum(seconds.values()),
            "samples_per_sec": self.samples / sum(seconds.values()),
            "rollout_seconds": sum(seconds.get(part, 0.0) for part in _ROLLOUT_PARTS),
            **{f"time/{part}_ms": 1000 * seconds.get(part, 0.0) for part in parts},
        }


def training_arguments(
    settings: Settings, model: Any, stage: SFT | GRPO, folder: Path
) -> dict[str, Any]:
    """All explicit, since Unsloth changes TRL's defaults."""
    return {
        "output_dir": str(folder),
        "run_name": f"{settings.recipe}_{stage.name}",
        "seed": settings.seed,
        "max_steps": stage.steps,
        "learning_rate": stage.learning_rate,
        "lr_scheduler_type": stage.schedule,
        # The first step of a warm-up has a rate of zero, which would waste a very short stage.
        "warmup_steps": min(stage.warmup_steps, stage.steps // 3),
        "max_grad_norm": stage.max_grad_norm,
        "weight_decay": 0.0,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        **device_arguments(model),
    }
