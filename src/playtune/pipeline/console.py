"""Prints the progress of a stage, estimates the time left, and measures a run's goodput."""

import math
import textwrap
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean, median_low

from playtune.config.settings import Stage
from playtune.evaluation.results import Result
from playtune.evaluation.table import describe
from playtune.games.types import Episode
from playtune.utils.terminal import duration

SECONDS_BETWEEN_LINES = 15
_RECENT_STEPS = 16


class ConsoleLogger:
    def __init__(self, say: Callable[[str], None], stages: Sequence[Stage]) -> None:
        self._say, self._eta = say, Eta(stages)
        self._last_line = -math.inf

    def step(
        self, stage: Stage, step: int, scalars: Mapping[str, float], forms: Mapping[str, str]
    ) -> None:
        left = self._eta.in_words(stage, step, scalars["step_time_ms"] / 1000)
        if step in (1, stage.steps) or time.monotonic() > self._last_line + SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            shown = [form.format(scalars[key]) for key, form in forms.items() if key in scalars]
            self._say("  ".join([f"  step {step:3}/{stage.steps}", *shown, left]))

    def validation(self, result: Result, example: Episode | None, step: int) -> None:
        when = f", after step {step}" if step else ", before training"
        self._say(f"  Validation on {result['n']} games{when}: {describe(result)}")
        if example and example.turns:
            prompt = example.turns[0 if "tool_calls" in example.facts else -1].messages
            for label, text in (
                ("Prompt", prompt[-1]["content"]),
                ("Answer", example.text),
                ("Action", f"{example.action} (score {example.score:+.3f})")
                if example.action
                else ("Score", f"{example.score:+.3f}"),
            ):
                self._say(f"  {label}: {textwrap.indent(text, ' ' * 10).lstrip(' ')}")


class Eta:
    """Estimates the time left from the recent steps of each kind of stage."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._stages = stages
        self._recent: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_RECENT_STEPS))

    def in_words(self, stage: Stage, step: int, seconds: float) -> str:
        """Record the duration of a step, and return the estimated time left as text."""
        self._recent[stage.kind].append(seconds / stage.answers_per_step)
        later = [other for other in self._stages[self._stages.index(stage) + 1 :] if other.steps]
        left = self._seconds(stage, stage.steps - step)
        if not all(self._recent[other.kind] for other in later):
            return f"stage: about {duration(left)} left"
        left += sum(self._seconds(other, other.steps) for other in later)
        return f"training: about {duration(left)} left"

    def _seconds(self, stage: Stage, steps: int) -> float:
        # Steps are averaged over a rollout, because only its first step samples. The median then
        # discounts a stage's first step, which also warms up.
        recent, size = [*self._recent[stage.kind]], getattr(stage, "updates_per_rollout", 1)
        rollouts = [recent[first : first + size] for first in range(max(len(recent) - size, 0) + 1)]
        return median_low(map(fmean, rollouts)) * stage.answers_per_step * steps


class Goodput:
    """Measures the share of a run's time that training steps take, from its first stage on."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._began = clock()
        self._first_step: float | None = None
        self._between_steps = 0.0

    @contextmanager
    def after_step(self) -> Iterator[None]:
        """Time the evaluation and saving that follow a step, which do not count as training."""
        stopped = self._clock()
        if self._first_step is None:
            self._first_step = stopped - self._began
        yield
        self._between_steps += self._clock() - stopped

    def scalars(self) -> dict[str, float]:
        wall, first = self._clock() - self._began, self._first_step or 0.0
        return {
            "goodput/time_to_first_step_s": first,
            "goodput/step_fraction": max(0.0, wall - first - self._between_steps) / wall,
        }
