"""Prefix sharing must prove itself on the user's card, since no test suite can see that card."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from playtune.backends.scorer import ByRow, Part, Scorer
from playtune.errors import first_line
from playtune.model.rows import Row
from playtune.sharing.passes import plan_whole_trees
from playtune.sharing.tree import tree_size
from playtune.training.loss import Objective

GRADIENT_TOLERANCE = 0.1  # two 16-bit kernels against each other
_LARGEST_USEFUL_TREE = 0.8  # of the rows' tokens
_FP16_HEADROOM = 64  # the loss scaler starts high enough to overflow


class _Result(NamedTuple):
    gradient: torch.Tensor
    seconds: float


@dataclass
class SharingOnTrial(Scorer):
    """Scores both ways at a stage's first step with something to share, and keeps the winner."""

    trainer: Any
    plain: Scorer
    shared: Scorer
    budget: int
    say: Callable[[str], None]
    clock: Callable[[], float] = time.perf_counter
    passed: bool | None = None
    _has_won_before: bool = False

    def carried(self) -> bool | None:
        return (self._has_won_before or None) if self.passed is None else self.passed

    def take_up(self, passed: bool | None) -> None:
        """A resumed stage keeps to its way. The card may be another, so trees must still work."""
        self.passed, self._has_won_before = (None, True) if passed else (passed, False)

    def parts(self, objective: Objective, rows: Sequence[Row]) -> Iterator[Part]:
        return self._choose(objective, rows).parts(objective, rows)

    def logprobs(self, objective: Objective, rows: Sequence[Row]) -> ByRow:
        return self._choose(objective, rows).logprobs(objective, rows)

    def _choose(self, objective: Objective, rows: Sequence[Row]) -> Scorer:
        inputs = [row.inputs for row in rows]
        if tree_size(inputs) > _LARGEST_USEFUL_TREE * sum(map(len, inputs)):
            return self.plain
        if self.passed is None:
            self.passed, seen = self._trial(objective, rows)
            gc.collect()  # a failed pass leaves its tensors in a cycle with the traceback
            self.say(f"  Prefix sharing is {'on' if self.passed else 'off'}: {seen}.")
        return self.shared if self.passed else self.plain

    def _trial(self, objective: Objective, rows: Sequence[Row]) -> tuple[bool, str]:
        # With equal advantages, since ones that cancel would leave mostly rounding to compare.
        fullest = max(plan_whole_trees(rows, self.budget), key=len)
        sample = [Row(rows[index].prompt, rows[index].answer) for index in fullest]
        objective = replace(objective, step_tokens=_FP16_HEADROOM * objective.step_tokens)
        plain = self._measure(self.plain, objective, sample)
        try:
            # Unsloth hides a failed compilation, and attention would then be quadratic.
            with torch._dynamo.config.patch(suppress_errors=False):
                shared = self._measure(self.shared, objective, sample)
        except Exception as error:
            return False, f"it failed ({type(error).__name__}: {first_line(error)})"
        gap = float((shared.gradient - plain.gradient).norm() / plain.gradient.norm())
        speed = plain.seconds / shared.seconds
        seen = f"its gradient is {gap:.1%} from the plain one, at {speed:.2f} times the speed"
        return gap < GRADIENT_TOLERANCE and (speed > 1 or self._has_won_before), seen

    def _measure(self, scorer: Scorer, objective: Objective, rows: Sequence[Row]) -> _Result:
        self._gradient(scorer, objective, rows)  # compiles the kernels
        began = self.clock()
        return _Result(self._gradient(scorer, objective, rows), self.clock() - began)

    def _gradient(self, scorer: Scorer, objective: Objective, rows: Sequence[Row]) -> torch.Tensor:
        model = self.trainer.model
        try:
            for part in scorer.parts(objective, rows):
                self.trainer.accelerator.backward(part.loss)
            found = [each.grad.flatten() for each in model.parameters() if each.requires_grad]
            gradient = torch.cat(found).float()
            gradient[0].item()  # waits for the GPU
            return gradient
        finally:
            model.zero_grad()
