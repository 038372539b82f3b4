"""What the terminal shows of a stage, the time that a run has left, and its goodput."""

import math
import textwrap
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from statistics import fmean, median_low

from playtune.config.settings import Settings, Stage
from playtune.evaluation.results import Result
from playtune.evaluation.table import describe
from playtune.games.types import Episode
from playtune.utils.terminal import duration

SECONDS_BETWEEN_LINES = 15
_FINAL_PLAYERS = 3
_RECENT_STEPS = 8


class ConsoleLogger:
    def __init__(self, say: Callable[[str], None], eta: "Eta") -> None:
        self._say, self._eta = say, eta
        self._last_line = -math.inf

    def step(
        self, stage: Stage, step: int, scalars: Mapping[str, float], forms: Mapping[str, str]
    ) -> None:
        if step in (1, stage.steps) or time.monotonic() > self._last_line + SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            shown = [form.format(scalars[key]) for key, form in forms.items() if key in scalars]
            left = self._eta.in_words()
            self._say("  ".join([f"  step {step:3}/{stage.steps}", *shown, left]))

    def validation(self, result: Result, example: Episode | None, is_before: bool) -> None:
        when = ", before training" * is_before
        self._say(f"  Validation on {result['n']} games{when}: {describe(result)}")
        if example and example.turns:
            asked = example.turns[0 if "tool_calls" in example.facts else -1].messages
            for label, text in (
                ("Prompt", asked[-1]["content"]),
                ("Answer", example.text),
                ("Action", f"{example.action} (score {example.score:+.3f})")
                if example.action
                else ("Score", f"{example.score:+.3f}"),
            ):
                self._say(f"  {label}: {textwrap.indent(text, ' ' * 10).lstrip(' ')}")


class Eta:
    """Counts work in answers. Each kind goes by its own recent pace."""

    def __init__(
        self,
        settings: Settings,
        final_answers: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._settings, self._clock = settings, clock
        self._final_answers = _FINAL_PLAYERS * final_answers
        self._stage = self._step = 0
        self._rollout: list[float] = []
        self._recent: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_RECENT_STEPS))

    def skip_to(self, stage: int, step: int) -> None:
        self._stage, self._step, self._rollout = stage, step, []

    def stepped(self, seconds: float) -> None:
        stage = self._settings.stages[self._stage]
        self._step += 1
        self._rollout.append(seconds / stage.answers_per_step)
        # Only the first of a rollout's steps samples.
        if self._step % getattr(stage, "updates_per_rollout", 1) == 0:
            self._recent[stage.kind].append(fmean(self._rollout))
            self._rollout = []

    @contextmanager
    def evaluating(self, games: int) -> Iterator[None]:
        began = self._clock()
        yield
        self._recent["evaluation"].clear()  # an untrained model writes far longer answers
        self._recent["evaluation"].append((self._clock() - began) / games)

    def in_words(self) -> str:
        left = self._answers_left()
        if all(self._recent[kind] for kind in left.keys() - {"evaluation"}):
            return f"run: about {duration(self._seconds(left))} left"
        stage = self._settings.stages[self._stage]
        own = self._seconds({stage.kind: (stage.steps - self._step) * stage.answers_per_step})
        return f"stage: about {duration(own)} left"

    def _seconds(self, answers: Mapping[str, float]) -> float:
        # The median, since a stage's first step also warms up and tries its groups.
        paces = {kind: median_low(own) for kind, own in self._recent.items() if own}
        if self._rollout:  # the first rollout's updates are still under way
            paces.setdefault(self._settings.stages[self._stage].kind, fmean(self._rollout))
        paces.setdefault("evaluation", max(paces.values()))  # it samples, but does not learn
        return sum(count * paces[kind] for kind, count in answers.items())

    def _answers_left(self) -> dict[str, float]:
        left, done = defaultdict(float, evaluation=self._final_answers), self._step
        for stage in self._settings.stages[self._stage :]:
            if steps := range(done + 1, stage.steps + 1):
                left[stage.kind] += len(steps) * stage.answers_per_step
                validations = sum(stage.validates_at(step) for step in steps)
                left["evaluation"] += validations * self._settings.validation_games
            done = 0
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
