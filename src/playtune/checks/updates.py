"""The watchdog on updates: whether they happen, stay finite and leave memory for the rest."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import torch

from playtune.backends.device import memory_in_use, memory_left
from playtune.checks.findings import Findings
from playtune.checks.sizes import size
from playtune.training.trainer import Scalars

_IDLE_STEPS = 3
_SKIPPED_STEPS = 20  # fp16 halves its scale at each, from 2^16
_LARGE_MOVE = 0.5
_KL_JUMP, _LARGE_KL = 10, 1.0
_LOWEST_ESS, _LARGEST_MISMATCH = 0.5, 0.1
_MEMORY_BLOCK = 8
_SLIGHT_RISE = 0.01  # of the memory that is left


@dataclass
class _Tally:
    idle: int = 0
    skipped: int = 0
    kl: float | None = None


class UpdateWatch:
    def __init__(self, findings: Findings, model: Any, state: dict[str, Any]) -> None:
        self._findings, self._model, self._tally = findings, model, _Tally(**state)
        self._memory: list[int] = []

    def state(self) -> dict[str, Any]:
        return asdict(self._tally)

    def accepts_gradient(self, step: int, optimizer: Any) -> bool:
        """Before the update, while the weights and the optimizer are still sound."""
        weights = (each for group in optimizer.param_groups for each in group["params"])
        gradients = [each.grad for each in weights if each.grad is not None]
        if math.isfinite(torch.nn.utils.get_total_norm(gradients)):
            return True
        self._findings.report(
            "non_finite",
            f"The gradient is not finite at step {step}, and was not applied. "
            "Lower the learning rate.",
        )
        return False

    def watch(self, step: int, scalars: Scalars, steps_left: int) -> None:
        self._watch_progress(step, scalars)
        self._watch_divergence(step, scalars)
        ess, gap = scalars.get("train/mismatch/ess", 1), scalars.get("train/mismatch/k3_kl", 0)
        if ess < _LOWEST_ESS or gap > _LARGEST_MISMATCH:
            self._findings.warn(
                "sampler",
                f"The sampler has drifted from the policy at step {step}: their KL is {gap:.2f}, "
                f"and importance weights would keep {ess:.0%} of the batch. Run doctor; on a GPU, "
                "try --set sampler=model.",
            )
        self._watch_memory(step, steps_left)

    def _watch_progress(self, step: int, scalars: Scalars) -> None:
        tally = self._tally
        tally.skipped = 0 if scalars["train/accepted"] else tally.skipped + 1
        if tally.skipped >= _SKIPPED_STEPS:
            self._findings.report(
                "non_finite",
                f"The gradient was not finite in {tally.skipped} steps in a row. "
                "Lower the learning rate, or use a card with bf16.",
            )
        should_move = scalars["learning_rate"] and scalars.get("rollout/useful_rows", 1)
        if should_move and scalars["train/accepted"]:
            has_moved = scalars["grad_norm"] and scalars["train/update_norm"]
            tally.idle = 0 if has_moved else tally.idle + 1
        if tally.idle >= _IDLE_STEPS:
            self._findings.report(
                "no_update",
                f"There is something to learn, but {tally.idle} steps up to step {step} did not "
                f"train the adapter: the gradient is {scalars['grad_norm']:g} and it moved by "
                f"{scalars['train/update_norm']:g}. Check learning_rate, then run doctor.",
            )

    def _watch_divergence(self, step: int, scalars: Scalars) -> None:
        norm, moved = scalars["train/adapter_norm"], scalars["train/update_norm"]
        kl, last_kl = scalars.get("train/kl"), self._tally.kl
        self._tally.kl = kl
        if moved > _LARGE_MOVE * norm:
            jump = f"adapter jumped by {moved:.3g}, to a norm of {norm:.3g},"
        elif kl is not None and last_kl is not None and kl > max(_LARGE_KL, _KL_JUMP * last_kl):
            jump = f"KL to the reference jumped from {last_kl:.3g} to {kl:.3g}"
        else:
            return
        self._findings.report("divergence", f"The {jump} at step {step}. Lower the learning rate.")

    def _watch_memory(self, step: int, steps_left: int) -> None:
        """A leak lifts the floor block after block; a cache that fills does so once."""
        device, block = self._model.device, _MEMORY_BLOCK
        self._memory = [*self._memory[1 - 3 * block :], memory_in_use(device)]
        if len(self._memory) < 3 * block:
            return
        low, middle, high = (min(self._memory[i * block : (i + 1) * block]) for i in range(3))
        rise, left = min(middle - low, high - middle), memory_left(device)
        if rise > _SLIGHT_RISE * left and (lasts := left * block // rise) < steps_left:
            self._findings.warn(
                "memory",
                f"Memory grows by {size(rise / block)} a step, and will run out near step "
                f"{step + lasts}. Look for a game or a reward that keeps what it is given; "
                "--resume starts with fresh memory.",
            )
