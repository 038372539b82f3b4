"""Where playtune joins TRL: `training_step` is ours; the optimizer and schedule are not.

TRL's data path wants one row per prompt and shuffles the rows, which would break up prefix trees.
So its dataset is a placeholder, and each step builds its own rows.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from transformers import PrinterCallback, TrainerCallback
from transformers.integrations import get_reporting_integration_callbacks

from playtune.backends.base import Backend
from playtune.backends.device import device_arguments, peak_memory
from playtune.backends.upstream import require
from playtune.config.settings import Settings, Stage
from playtune.model.rows import Row

Scalars = dict[str, float]
OnStep = Callable[[int, Scalars], None]

_ROLLOUT_PARTS = ("sampling", "games", "rewards")


class OwnSteps:
    """Goes before a TRL trainer in a class's bases. Subclasses write `chunk_losses`."""

    accelerator: Any
    args: Any
    state: Any
    control: Any
    optimizer: Any
    lr_scheduler: Any

    def __init__(self, backend: Backend, on_step: OnStep, **arguments: Any) -> None:
        arguments |= {"model": backend.model, "processing_class": backend.chat.tokenizer}
        super().__init__(**arguments)
        self.remove_callback(PrinterCallback)  # type: ignore[attr-defined]
        self.backend = backend
        self.scorer = backend.scorer(self)
        self.scalars: Scalars = {}
        self.samples = self._earlier_steps = 0
        self._on_step = on_step
        self._calls: Counter[str] = Counter()
        self._before_update: Callable[[], None] | None = None
        backend.stopwatch.lap()

    def chunk_losses(self, step: int) -> Iterable[torch.Tensor]:
        """The parts of this step's loss. Lazily, so that one chunk is in memory at a time."""
        raise NotImplementedError

    def take_steps(
        self, carried: dict[str, Any] | None = None, before_update: Callable[[], None] | None = None
    ) -> None:
        """All of the stage's, or those left when `carried` was taken."""
        self._before_update = before_update
        if carried:
            self.at("on_train_begin", partial(self.take_up, carried))  # the optimizer exists then
        self.train()  # type: ignore[attr-defined]
        taken = self.state.global_step - (carried["step"] if carried else 0)
        require(
            self._calls == Counter(training_step=taken, log=taken),
            "trl",
            "a trainer calls training_step, and log with the gradient's norm, once in each step",
        )

    def at(self, event: str, act: Callable[[], None]) -> None:
        callback = TrainerCallback()
        setattr(callback, event, lambda *_, **__: act())
        self.callback_handler.callbacks.append(callback)  # type: ignore[attr-defined]

    def answer_logprobs(self, rows: Sequence[Row]) -> list[float]:
        """End to end, as this stage's loss would see them. For trying the sampler."""
        raise NotImplementedError

    def track(self, run: Path, earlier_steps: int) -> None:
        """Turns on `report_to`, which the preflight's trial steps must leave off."""
        settings, self._earlier_steps = self.backend.settings, earlier_steps
        self.args.report_to = list(settings.report_to)
        self.args.project, self.args.run_name = "playtune", "/".join(run.resolve().parts[-2:])
        for callback in get_reporting_integration_callbacks(self.args.report_to):
            self.add_callback(callback)  # type: ignore[attr-defined]

    def carried(self) -> dict[str, Any]:
        """What one step hands to the next. The tensors are the live ones, not copies."""
        return {"step": self.state.global_step, "trees": self.scorer.carried()} | {
            name: part.state_dict() for name, part in self._stateful_parts().items()
        }

    def take_up(self, carried: dict[str, Any]) -> None:
        self.state.global_step = carried["step"]
        self.scorer.take_up(carried.get("trees"))
        for name, part in self._stateful_parts().items():
            if name in carried:  # a card with bf16 leaves no scaler
                part.load_state_dict(carried[name])

    def _stateful_parts(self) -> dict[str, Any]:
        parts = {"optimizer": self.optimizer, "schedule": self.lr_scheduler}
        return parts | ({"scaler": self.accelerator.scaler} if self.accelerator.scaler else {})

    def training_step(
        self, model: Any, inputs: Any, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        self._calls["training_step"] += 1
        waited = sum(self.backend.stopwatch.lap().values())
        total = torch.zeros((), device=self.accelerator.device)
        with self.backend.stopwatch.part("gradient"):
            for loss in self.chunk_losses(self.state.global_step):
                self.accelerator.backward(loss)
                total += loss.detach()
            self.scalars |= {"train/loss": float(total), "data_wait_ms": 1000 * waited}
        if self._before_update:
            self._before_update()
        return total

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        if "grad_norm" not in logs:  # the closing summary of `train`
            return
        self._calls["log"] += 1
        scalars = self.scalars | {
            "grad_norm": float(logs["grad_norm"]),
            "learning_rate": float(logs["learning_rate"]),
            "train/accepted": float(not self.accelerator.optimizer_step_was_skipped),
            "memory/peak_gib": peak_memory(self.accelerator.device) / 2**30,
            **self._times(),
        }
        self._on_step(self.state.global_step, scalars)
        # A tracker puts `train/` before every name, and should count on through the stages.
        named = {name.removeprefix("train/"): value for name, value in scalars.items()}
        with patch.object(self.state, "global_step", self.state.global_step + self._earlier_steps):
            super().log(named, start_time)  # type: ignore[misc]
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
    settings: Settings, model: Any, stage: Stage, folder: Path
) -> dict[str, Any]:
    """All explicit, since Unsloth changes TRL's defaults."""
    return {
        "output_dir": str(folder),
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
