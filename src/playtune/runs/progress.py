"""The time that a run has left, and how well it has spent the rest."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from playtune.config.settings import GRPO, SFT, Settings

# The cost of an answer, relative to one in SFT. Only a first guess: each kind of work goes by
# its own measured pace once some of it is done.
_COSTS = {"sft": 1.0, "grpo": 0.4, "evaluation": 0.25}
_FINAL_PLAYERS = 3


class Forecast:
    """Counts work in answers, by kind."""

    def __init__(self, settings: Settings, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._planned = _planned_answers(settings)
        self._done: Counter[str] = Counter()
        self._seconds: dict[str, float] = dict.fromkeys(_COSTS, 0.0)

    def record(self, kind: str, answers: int, seconds: float) -> None:
        self._done[kind] += answers
        self._seconds[kind] += seconds

    @contextmanager
    def evaluating(self, games: int) -> Iterator[None]:
        began = self._clock()
        yield
        self.record("evaluation", games, self._clock() - began)

    def seconds_left(self) -> float:
        cost_so_far = sum(_COSTS[kind] * count for kind, count in self._done.items())
        general_pace = sum(self._seconds.values()) / cost_so_far
        left = 0.0
        for kind, count in (self._planned - self._done).items():
            done = self._done[kind]
            left += count * (self._seconds[kind] / done if done else general_pace * _COSTS[kind])
        return left


class Goodput:
    """The share of a run's time that went into steps, from the start of its first stage."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._began = clock()
        self._first_step: float | None = None
        self._between_steps = 0.0

    @contextmanager
    def after_step(self) -> Iterator[None]:
        """Around the evaluation and saving that follow a step."""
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


def answers_per_step(stage: SFT | GRPO) -> int:
    return stage.batch_size if isinstance(stage, SFT) else stage.groups * stage.group_size


def validates_at(stage: SFT | GRPO, step: int) -> bool:
    every = stage.eval_every if isinstance(stage, GRPO) else 0
    return step == stage.steps or bool(every and step % every == 0)


def _planned_answers(settings: Settings) -> Counter[str]:
    planned: Counter[str] = Counter()
    for stage in settings.stages:
        planned[stage.kind] += stage.steps * answers_per_step(stage)
        validations = sum(validates_at(stage, step + 1) for step in range(stage.steps))
        planned["evaluation"] += validations * settings.validation_games
    if settings.final_evaluation:
        # Greedy decoding answers a repeated prompt once, so the games beyond are mostly free.
        distinct = settings.validation_games if not settings.eval_temperature else 0
        planned["evaluation"] += _FINAL_PLAYERS * (distinct or settings.final_games)
    return planned


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes:02} min" if hours else f"{minutes} min"
