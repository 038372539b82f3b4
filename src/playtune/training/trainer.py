"""Connects playtune to TRL. playtune supplies `training_step`, and TRL runs the optimizer.

TRL also runs the learning-rate schedule. Its data loading expects one row per prompt and shuffles
the rows, which would break up prefix trees. So TRL gets a placeholder dataset, and each step builds
its own samples.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from transformers import PrinterCallback, TrainerCallback
from transformers.integrations import get_reporting_integration_callbacks

from playtune.config.settings import ModelSpec, Stage
from playtune.games.types import Episode
from playtune.models.backends.base import Backend
from playtune.models.backends.device import device_arguments, peak_memory
from playtune.models.backends.upstream import require
from playtune.models.samples import Sample
from playtune.models.weights import Seats
from playtune.training.rollout import Rollout
from playtune.training.trackers import close_writers
from playtune.training.unsloth_loss import UnslothLoss

Scalars = dict[str, float]

_ROLLOUT_PARTS = ("sampling", "games", "rewards")
_ENGINE_PARTS = ("wake", "handover", "sleep")


def _ignore(*_: object) -> None:
    pass


@dataclass(frozen=True)
class Hooks:
    """The callbacks by which logging, checks and checkpoints follow a stage.

    A callback can stop the stage by raising an exception.
    """

    on_rollout: Callable[[Rollout], None] = _ignore
    on_episodes: Callable[[int, list[Episode]], None] = _ignore
    """Called with the number of steps taken and the answers sampled in a distillation step."""
    before_update: Callable[[], None] = _ignore
    """Called when the gradient is complete, before the optimizer uses it."""
    after_update: Callable[[int, Scalars], None] = _ignore


NO_HOOKS = Hooks()


class StepMixin:
    """Replaces a TRL trainer's training step.

    List it before the TRL trainer in a class's bases, and implement `chunk_losses`.
    """

    accelerator: Any
    args: Any
    state: Any
    control: Any
    optimizer: Any
    lr_scheduler: Any

    def __init__(self, backend: Backend, hooks: Hooks, **arguments: Any) -> None:
        arguments |= {"model": backend.model, "processing_class": backend.chat.tokenizer}
        super().__init__(**arguments)
        self.remove_callback(PrinterCallback)  # type: ignore[attr-defined]
        self.backend, self.hooks = backend, hooks
        self.scorer = backend.scorer(self)
        pad, budget = backend.chat.tokenizer.pad_token_id, backend.spec.token_budget
        self.unsloth_loss = UnslothLoss(self, pad, budget) if backend.takes_unsloth_loss else None
        self.scalars: Scalars = {}
        self.step_size = self._earlier_steps = 0
        self._calls: Counter[str] = Counter()
        backend.stopwatch.lap()

    def chunk_losses(self, step: int) -> Iterable[torch.Tensor]:
        """Yield the parts of this step's loss lazily, so that one chunk is in memory at a time."""
        raise NotImplementedError

    def take_steps(self, state: dict[str, Any] | None = None) -> None:
        """Run all of the stage's steps, or only those that remained when `state` was saved."""
        if state:
            # The state is loaded at this event because the optimizer does not exist before it.
            self.at("on_train_begin", partial(self.load_state_dict, state))
        try:
            self.train()  # type: ignore[attr-defined]
        finally:
            close_writers(self.callback_handler.callbacks)  # type: ignore[attr-defined]
        taken = self.state.global_step - (state["step"] if state else 0)
        require(
            self._calls == Counter(training_step=taken, log=taken),
            "trl",
            "a trainer calls training_step, and log with the gradient's norm, once in each step",
        )

    def end_after_this_step(self) -> None:
        self.control.should_training_stop = True

    def at(self, event: str, act: Callable[[], None]) -> None:
        callback = TrainerCallback()
        setattr(callback, event, lambda *_, **__: act())
        self.callback_handler.callbacks.append(callback)  # type: ignore[attr-defined]

    def answer_logprobs(self, samples: Sequence[Sample]) -> list[float]:
        """Return all the answers' token log-probabilities in one list, as the loss computes them.

        Checks compare these with the sampler's log-probabilities.
        """
        raise NotImplementedError

    def seat_adapters(self) -> Seats:
        """Return copies of the adapters of the seats that have their own."""
        return {}

    def track(self, run: Path, earlier_steps: int, report_to: Sequence[str]) -> None:
        """Turn on the trackers in `report_to`. The preflight's trial steps must not call this."""
        self._earlier_steps, self.args.report_to = earlier_steps, list(report_to)
        self.args.project, self.args.run_name = "playtune", "/".join(run.resolve().parts[-2:])
        for callback in get_reporting_integration_callbacks(self.args.report_to):
            self.add_callback(callback)  # type: ignore[attr-defined]

    def state_dict(self) -> dict[str, Any]:
        """Return the state that the next step needs. The tensors are the live ones, not copies."""
        return {"step": self.state.global_step, "trees": self.scorer.state_dict()} | {
            name: part.state_dict() for name, part in self._stateful_parts().items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state.global_step = state["step"]
        self.scorer.load_state_dict(state.get("trees"))
        for name, part in self._stateful_parts().items():
            # A bf16 run saves no scaler, and a rolled-back stage saves none of these parts.
            if name in state:
                part.load_state_dict(state[name])
        # The stage may have been given more steps, which stretches its schedule.
        schedule = getattr(self.lr_scheduler, "scheduler", self.lr_scheduler)
        schedule.last_epoch = state.get("schedule", {}).get("last_epoch", state["step"])
        rates = zip(schedule.base_lrs, schedule.lr_lambdas, strict=True)
        schedule._last_lr = [base * share(schedule.last_epoch) for base, share in rates]
        for group, rate in zip(self.optimizer.param_groups, schedule.get_last_lr(), strict=True):
            group["lr"] = rate

    def _stateful_parts(self) -> dict[str, Any]:
        parts = {"optimizer": self.optimizer, "schedule": self.lr_scheduler}
        return parts | ({"scaler": self.accelerator.scaler} if self.accelerator.scaler else {})

    def training_step(
        self, model: Any, inputs: Any, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        self._calls["training_step"] += 1
        waited = sum(self.backend.stopwatch.lap().values())
        self.backend.prompt_tokens.clear()
        self.backend.decoded.clear()
        total = torch.zeros((), device=self.accelerator.device)
        with self.backend.stopwatch.part("gradient"), self.backend.one_step():
            for loss in self.chunk_losses(self.state.global_step):
                self.accelerator.backward(loss)
                total += loss.detach()
            self.scalars |= {"train/loss": float(total), "data_wait_ms": 1000 * waited}
        self.hooks.before_update()
        return total

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        if "grad_norm" not in logs:  # This call is the summary that `train` logs at its end.
            return
        self._calls["log"] += 1
        scalars = self.scalars | {
            "grad_norm": float(logs["grad_norm"]),
            "learning_rate": float(logs["learning_rate"]),
            "train/accepted": float(not self.accelerator.optimizer_step_was_skipped),
            "memory/peak_gib": peak_memory(self.accelerator.device) / 2**30,
            **{f"sampler/{kind}_tokens": n for kind, n in self.backend.prompt_tokens.items()},
            **{f"sampler/{name}": n for name, n in self.backend.decoded.items()},
            **self._times(),
        }
        self.hooks.after_update(self.state.global_step, scalars)
        # Trackers add `train/` to every name. Their step count should continue across stages.
        named = {name.removeprefix("train/"): value for name, value in scalars.items()}
        with patch.object(self.state, "global_step", self.state.global_step + self._earlier_steps):
            super().log(named, start_time)  # type: ignore[misc]
        # Restart the clock, so that a validation is not timed as part of the next step.
        self.backend.stopwatch.lap()

    def _times(self) -> Scalars:
        seconds = self.backend.stopwatch.lap()
        # The remaining time is all that TRL does after `training_step`.
        seconds["optimizer"] = seconds.pop("other")
        rollout = _ROLLOUT_PARTS + _ENGINE_PARTS * (self.backend.spec.backend == "gpu")
        parts = (*rollout, "reference", "gradient", "optimizer")
        return {
            "step_time_ms": 1000 * sum(seconds.values()),
            "samples_per_sec": self.step_size / sum(seconds.values()),
            "rollout_seconds": sum(seconds.get(part, 0.0) for part in rollout),
            **{f"time/{part}_ms": 1000 * seconds.get(part, 0.0) for part in parts},
        }


def training_arguments(spec: ModelSpec, model: Any, stage: Stage, folder: Path) -> dict[str, Any]:
    """Return TRL's training arguments. All are explicit, since Unsloth changes TRL's defaults."""
    return {
        "output_dir": str(folder),
        "seed": spec.seed,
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
