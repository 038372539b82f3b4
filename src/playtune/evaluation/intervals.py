"""95% t intervals over independent units.

A cluster bootstrap is too narrow with few units; eval/coverage.py simulates these instead.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from statistics import fmean, stdev
from typing import TypedDict

from playtune.games.types import Episode


class Interval(TypedDict):
    """The bounds are None where a single unit leaves the spread unknown."""

    mean: float
    lo: float | None
    hi: float | None


def interval(values: Iterable[tuple[Hashable, float]], miss: float = 0.05) -> Interval:
    """Of (unit, value) pairs. Each unit counts once, by its mean."""
    from scipy.stats import t

    by_unit = defaultdict(list)
    for unit, value in values:
        by_unit[unit].append(value)
    means = [fmean(own) for own in by_unit.values()]
    mean = fmean(means)
    if len(means) < 2:
        return {"mean": mean, "lo": None, "hi": None}
    margin = float(t.ppf(1 - miss / 2, len(means) - 1)) * stdev(means) / len(means) ** 0.5
    return {"mean": mean, "lo": mean - margin, "hi": mean + margin}


def score_interval(episodes: Sequence[Episode]) -> Interval:
    return interval((unit_of(episode), episode.score) for episode in episodes)


def paired_difference(pairs: Iterable[tuple[Episode, Episode]]) -> Interval:
    """Positive where the first of each pair is better."""
    return interval((unit_of(ours), ours.score - theirs.score) for ours, theirs in pairs)


def unit_of(episode: Episode) -> Hashable:
    return episode.seed if episode.unit is None else episode.unit


def above_zero(span: Interval) -> bool:
    return span["lo"] is not None and span["lo"] > 0


def below_zero(span: Interval) -> bool:
    return span["hi"] is not None and span["hi"] < 0
