"""Small SVG charts. A run that is being killed writes a dozen, so they must take milliseconds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from markupsafe import Markup

from playtune.evaluation.intervals import Interval, above_zero, below_zero
from playtune.evaluation.table import show_interval
from playtune.report.templates import render

Points = Sequence[tuple[float, float]]

_MOST_POINTS = 300
_FEW_POINTS = 40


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
        room = (abs(high) / 10 or 1) if is_flat else (high - low) / 25
        return cls(low - room, high + room, first_pixel, last_pixel)

    def __call__(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low)
        return round(self.first_pixel + share * (self.last_pixel - self.first_pixel), 1)

    def ticks(self, smallest_step: float = 0) -> list[tuple[float, str]]:
        """At round values: each one's pixel and its label."""
        rough = max((self.high - self.low) / 5, smallest_step)
        unit = 10 ** math.floor(math.log10(rough))
        step = unit * next(each for each in (1, 2, 5, 10) if each * unit >= rough)
        steps = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [(self(each * step), f"{each * step:g}") for each in steps]


def curve_chart(
    title: str, by_stage: Mapping[str, Points], spans: Mapping[str, tuple[int, int]]
) -> Markup:
    """A line for each stage. `spans` has each stage's first and last step."""
    lines = {stage: _thinned(points) for stage, points in by_stage.items()}
    x = Axis.over([step for own in spans.values() for step in own], 48, 354)
    y = Axis.over([value for own in lines.values() for _, value in own], 158, 38)
    drawn = [[(x(step), y(value)) for step, value in own] for own in lines.values()]
    stages = [
        (name, max(x(first - 0.5), x.first_pixel), min(x(last + 0.5), x.last_pixel))
        for name, (first, last) in spans.items()
    ]
    has_dots = sum(map(len, drawn)) <= _FEW_POINTS
    return render("curve.svg", title=title, x=x, y=y, lines=drawn, stages=stages, dots=has_dots)


def _thinned(points: Points) -> Points:
    """Means of neighbours."""
    size = -(-len(points) // _MOST_POINTS)
    blocks = (points[first : first + size] for first in range(0, len(points), size))
    return [(fmean(x for x, _ in each), fmean(y for _, y in each)) for each in blocks]


def interval_chart(title: str, spans: Mapping[str, Interval]) -> Markup:
    bounds = [n for each in spans.values() for n in (each["mean"], each["lo"], each["hi"]) if n]
    rows = [
        (name, each, show_interval(each), above_zero(each) - below_zero(each))
        for name, each in spans.items()
    ]
    return render("intervals.svg", title=title, x=Axis.over([0, *bounds], 190, 540), rows=rows)
