"""Draws small SVG charts. They must be quick, since a run that is being killed draws a dozen."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from playtune.evaluation.intervals import Interval, above_zero, below_zero
from playtune.evaluation.table import show_interval
from playtune.utils.files import read_lines
from playtune.utils.terminal import as_text

Points = Sequence[tuple[float, float]]

COLOURS = ("#0969da", "#d55e00", "#1a7f37", "#8250df", "#bf3989", "#57606a")
_MOST_POINTS = 300
_FEW_POINTS = 40
_LEARNING = {
    "validation/score": "Validation score",
    "validation/reverse_kl": "Validation reverse KL",
    "rollout/score/mean": "Score in training",
    "rollout/reward/mean": "Total reward",
    "reverse_kl": "Reverse KL to the teacher",
    "gold_loss": "Gold loss",
    "sft": "Warm start (SFT) loss",
}
_HEALTH = {
    "rollout/valid": "Valid answers",
    "rollout/legal_mass": "Probability of a legal answer",
    "rollout/flat_groups": "Groups with equal rewards",
    "rollout/length/mean": "Tokens per answer",
    "rollout/status/truncated": "Answers cut off",
    "loop_rate": "Answers that loop",
    "rollout/entropy": "Entropy per token",
    "train/mismatch/k3_kl": "Mismatch of sampler and policy",
    "train/kl": "KL to the reference",
    "grad_norm": "Gradient norm",
}
_MOST_REWARDS = 48


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    first_pixel: float
    last_pixel: float

    @classmethod
    def over(cls, values: Sequence[float], first_pixel: float, last_pixel: float) -> "Axis":
        low, high = min(values), max(values)
        is_flat = high - low <= 1e-9 * abs(high) + 1e-30
        margin = (abs(high) / 10 or 1) if is_flat else (high - low) / 25
        return cls(low - margin, high + margin, first_pixel, last_pixel)

    def __call__(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low)
        return round(self.first_pixel + share * (self.last_pixel - self.first_pixel), 1)

    def ticks(self, smallest_step: float = 0) -> list[tuple[float, str]]:
        """Return the pixel and the label of index tick. Ticks fall on round values."""
        rough = max((self.high - self.low) / 5, smallest_step)
        unit = 10 ** math.floor(math.log10(rough))
        step = unit * next(factor for factor in (1, 2, 5, 10) if factor * unit >= rough)
        steps = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [(self(index * step), f"{index * step:g}") for index in steps]


def curve_chart(
    title: str,
    by_stage: Mapping[str, Points],
    spans: Mapping[str, tuple[int, int]],
    colours: Sequence[str] = COLOURS[:1],
) -> Markup:
    """Draw one line for each stage. `spans` has each stage's first and last step."""
    lines = {stage: _thinned(points) for stage, points in by_stage.items()}
    x = Axis.over([step for span in spans.values() for step in span], 48, 354)
    y = Axis.over([value for points in lines.values() for _, value in points], 158, 38)
    drawn = [[(x(step), y(value)) for step, value in points] for points in lines.values()]
    stages = [
        (name, max(x(first - 0.5), x.first_pixel), min(x(last + 0.5), x.last_pixel))
        for name, (first, last) in spans.items()
    ]
    has_dots = sum(map(len, drawn)) <= _FEW_POINTS
    coloured = list(zip(drawn, itertools.cycle(colours), strict=False))
    return render("curve.svg", title=title, x=x, y=y, lines=coloured, stages=stages, dots=has_dots)


def _thinned(points: Points) -> Points:
    """Average neighbouring points, so that at most `_MOST_POINTS` remain."""
    size = -(-len(points) // _MOST_POINTS)
    blocks = (points[first : first + size] for first in range(0, len(points), size))
    return [(fmean(x for x, _ in block), fmean(y for _, y in block)) for block in blocks]


def interval_chart(title: str, spans: Mapping[str, Interval]) -> Markup:
    bounds = [n for span in spans.values() for n in (span["mean"], span["lo"], span["hi"]) if n]
    rows = [
        (name, span, show_interval(span), above_zero(span) - below_zero(span))
        for name, span in spans.items()
    ]
    return render("intervals.svg", title=title, x=Axis.over([0, *bounds], 190, 540), rows=rows)


class Curves:
    """A run's curves and the time that its steps took, read from metrics.jsonl."""

    def __init__(self, run: Path, validations: Sequence[Mapping[str, Any]] = ()) -> None:
        self._points: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(dict)
        self._spans: dict[str, tuple[int, int]] = {}
        self.steps = 0
        self.seconds: dict[str, float] = defaultdict(float)
        """The total seconds spent in each part of a step, such as sampling."""
        for validation in validations:
            # The validation before training has no line in metrics.jsonl.
            if not validation["step"]:
                values = {"score": validation["score"]["mean"], **validation["metrics"]}
                self._add(0, validation["stage"], {f"validation/{n}": v for n, v in values.items()})
        for line in read_lines(run / "metrics.jsonl"):
            self._add(line["step"], line["stage"], line["scalars"])

    def _add(self, step: int, stage: str, scalars: dict[str, float | None]) -> None:
        self._spans[stage] = self._spans.get(stage, (step, step))[0], step
        self.steps = step
        if "rollout/valid" not in scalars and "gold_lambda" not in scalars:
            scalars["sft"] = scalars.get("train/loss")
        for name, value in scalars.items():
            if value is not None and name.startswith("time/"):
                self.seconds[name.removeprefix("time/").removesuffix("_ms")] += value / 1000
            elif value is not None:
                # A validation curve is a single line across all stages.
                line = "" if name.startswith("validation/") else stage
                self._points[name].setdefault(line, []).append((step, value))

    def learning(self) -> list[Markup]:
        matches = (re.fullmatch("rewards/(.*)/mean", name) for name in self._points)
        rewards = [(match[0], f"Reward: {match[1]}") for match in matches if match]
        return self._charts(_LEARNING | dict(rewards[:_MOST_REWARDS]))

    def health(self) -> list[Markup]:
        return self._charts(_HEALTH)

    def _charts(self, titles: dict[str, str]) -> list[Markup]:
        return [self._chart(title, name) for name, title in titles.items() if name in self._points]

    def _chart(self, title: str, name: str) -> Markup:
        """Draw a curve over only the stages that log it, so a long warm start leaves no gap."""
        lines = self._points[name]
        spans = {
            stage: span for stage, span in self._spans.items() if stage in lines or "" in lines
        }
        return curve_chart(title, lines, spans)

    def line(self, name: str) -> Points:
        """Return one curve across all stages."""
        return [point for points in self._points.get(name, {}).values() for point in points]


def curves_together(runs: Sequence[Curves]) -> list[Markup]:
    """Draw each curve with one line for each run that has it, in the order of `COLOURS`."""
    charts = []
    for name, title in (_LEARNING | _HEALTH).items():
        lines = zip((run.line(name) for run in runs), itertools.cycle(COLOURS), strict=False)
        if drawn := [(points, colour) for points, colour in lines if points]:
            steps = [int(step) for points, _ in drawn for step, _ in points]
            by_run = {str(index): points for index, (points, _) in enumerate(drawn)}
            colours = [colour for _, colour in drawn]
            charts.append(curve_chart(title, by_run, {"": (min(steps), max(steps))}, colours))
    return charts


def render(template: str, **values: Any) -> Markup:
    """Render a template from this folder. Every value that goes into it is escaped."""
    return Markup(_environment().get_template(template).render(values))


@cache
def _environment() -> Environment:
    return Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Control characters are spelt out, since some would reverse the direction of the text.
        finalize=lambda value: as_text(value) if type(value) is str else value,
    )
