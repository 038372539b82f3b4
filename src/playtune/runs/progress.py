"""The time that a run has left, and how well it has spent the rest."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from playtune.config.settings import SFT, Distill, Settings, Stage

_FINAL_PLAYERS = 3


class Forecast:
    """Counts work in answers. Each kind goes by the preflight's pace until it has its own."""

    def __init__(
        self,
        settings: Settings,
        paces: Mapping[str, float],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._settings, self._paces, self._clock = settings, paces, clock
        self._left = _planned_answers(settings, 0, 0)
        self._done: Counter[str] = Counter()
        self._seconds: dict[str, float] = defaultdict(float)

    def skip_to(self, stage: int, step: int) -> None:
        self._left = _planned_answers(self._settings, stage, step)

    def record(self, kind: str, answers: int, seconds: float) -> None:
        self._left -= Counter({kind: answers})
        self._done[kind] += answers
        self._seconds[kind] += seconds

    @contextmanager
    def evaluating(self, games: int) -> Iterator[None]:
        began = self._clock()
        yield
        self.record("evaluation", games, self._clock() - began)

    def seconds_left(self) -> float:
        paces = {**self._paces, **{kind: self._seconds[kind] / n for kind, n in self._done.items()}}
        quickest = min(paces.values())
        return sum(count * paces.get(kind, quickest) for kind, count in self._left.items())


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


def answers_per_step(stage: Stage) -> int:
    if isinstance(stage, SFT):
        return stage.batch_size
    gold = stage.batch_size if isinstance(stage, Distill) and stage.gold_weight else 0
    return stage.groups * stage.group_size + gold


def validates_at(stage: Stage, step: int) -> bool:
    every = 0 if isinstance(stage, SFT) else stage.eval_every
    return step == stage.steps or bool(every and step % every == 0)


def _planned_answers(settings: Settings, first_stage: int, steps_done: int) -> Counter[str]:
    planned: Counter[str] = Counter()
    for stage in settings.stages[first_stage:]:
        planned[stage.kind] += (stage.steps - steps_done) * answers_per_step(stage)
        validations = sum(validates_at(stage, step + 1) for step in range(steps_done, stage.steps))
        planned["evaluation"] += validations * settings.validation_games
        steps_done = 0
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
