"""Compares arms. Training seeds are the units, and arms are paired by seed."""

import math
from collections.abc import Hashable, Mapping
from statistics import fmean
from typing import NamedTuple, TypedDict

from playtune.errors import BadInput
from playtune.evaluation.intervals import Interval, above_zero, below_zero, interval
from playtune.evaluation.results import Verdict

POWER = 0.8


class Scores(NamedTuple):
    """One run's final evaluation."""

    by_unit: Mapping[Hashable, float]
    metrics: Mapping[str, float]


class Comparison(TypedDict):
    score: Interval | None
    vs_first: Interval | None


class ArmResult(Comparison):
    verdict: Verdict
    paired_seeds: int
    detectable: float | None
    seeds: dict[int, float]
    metrics: dict[str, Comparison]


BySeed = Mapping[int, Scores]
_Table = Mapping[int, Mapping[Hashable, float]]


def compare_arms(arms: Mapping[str, BySeed]) -> dict[str, ArmResult]:
    """Bonferroni's rule makes the differences from the first arm hold together at 95%."""
    first, miss = next(iter(arms.values())), 0.05 / (len(arms) - 1)
    results: dict[str, ArmResult] = {}
    for name, own in arms.items():
        scores = _compare(_scores(own), _scores(first), miss)
        names = dict.fromkeys(metric for each in own.values() for metric in each.metrics)
        results[name] = {
            **scores,
            "verdict": verdict_of(scores["vs_first"]),
            "paired_seeds": (paired := len(own.keys() & first.keys())),
            "detectable": _detectable(scores["vs_first"], paired, miss),
            "seeds": {seed: fmean(each.by_unit.values()) for seed, each in own.items()},
            "metrics": {m: _compare(_metric(own, m), _metric(first, m), miss) for m in names},
        }
    return results


def _scores(runs: BySeed) -> _Table:
    return {seed: each.by_unit for seed, each in runs.items()}


def _metric(runs: BySeed, name: str) -> _Table:
    values = {seed: each.metrics.get(name) for seed, each in runs.items()}
    return {seed: {name: value} for seed, value in values.items() if value is not None}


def _compare(ours: _Table, first: _Table, miss: float) -> Comparison:
    leads = {seed: differences(ours[seed], first[seed]) for seed in ours.keys() & first.keys()}
    return {"score": _over_seeds(ours, 0.05), "vs_first": _over_seeds(leads, miss)}


def differences(
    ours: Mapping[Hashable, float], first: Mapping[Hashable, float]
) -> dict[Hashable, float]:
    if ours.keys() != first.keys():
        raise BadInput("The runs were dealt different final games. Deal them by the seed alone.")
    return {unit: value - first[unit] for unit, value in ours.items()}


def verdict_of(lead: Interval | None) -> Verdict:
    if lead and above_zero(lead):
        return "improved"
    return "worse" if lead and below_zero(lead) else "no_evidence"


def _over_seeds(table: _Table, miss: float) -> Interval | None:
    """The games add their own margin: seeds that agree may do so on a single lucky game."""
    if not table:
        return None
    cells = [(seed, unit, value) for seed, own in table.items() for unit, value in own.items()]
    by_seed = interval(((seed, value) for seed, _, value in cells), miss)
    by_game = interval(((unit, value) for _, unit, value in cells), miss)
    if by_seed["hi"] is None or by_game["hi"] is None:
        return by_seed
    mean, margin = by_seed["mean"], math.hypot(_margin(by_seed), _margin(by_game))
    return {"mean": mean, "lo": mean - margin, "hi": mean + margin}


def _margin(span: Interval) -> float:
    return (span["hi"] or 0.0) - span["mean"]


def _detectable(lead: Interval | None, seeds: int, miss: float) -> float | None:
    """The true difference that these seeds would show four times in five, at the spread seen."""
    from scipy.optimize import brentq
    from scipy.stats import nct, t

    if not lead or lead["hi"] is None or not _margin(lead):
        return None
    critical = float(t.isf(miss / 2, seeds - 1))
    shift = brentq(lambda each: nct.sf(critical, seeds - 1, each) - POWER, 0, 2 * critical + 2)
    return float(shift) * _margin(lead) / critical
