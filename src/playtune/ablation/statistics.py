"""Compares an ablation's arms, and writes the result as a table, a CSV file and a plot.

The training seed is the unit of evidence, and arms are paired by seed.
"""

import csv
import io
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple, TypedDict

from playtune.evaluation.intervals import (
    MISS,
    POWER,
    Interval,
    above_zero,
    below_zero,
    detectable,
    interval,
)
from playtune.evaluation.played import mean_by_unit
from playtune.evaluation.results import Verdict
from playtune.evaluation.table import aligned, show_interval
from playtune.report.charts import interval_chart
from playtune.storage.documents import write_document
from playtune.utils.errors import ConfigError
from playtune.utils.files import write_whole


class Scores(NamedTuple):
    """The scores and metrics of one run's final evaluation."""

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
    """Compare each arm with the first, at a joint 95% level (Bonferroni correction)."""
    first, miss = next(iter(arms.values())), MISS / (len(arms) - 1)
    results: dict[str, ArmResult] = {}
    for name, runs in arms.items():
        scores = _compare(_scores(runs), _scores(first), miss)
        names = dict.fromkeys(metric for run in runs.values() for metric in run.metrics)
        results[name] = {
            **scores,
            "verdict": verdict_of(scores["vs_first"]),
            "paired_seeds": len(runs.keys() & first.keys()),
            "detectable": _detectable(_leads(_scores(runs), _scores(first)), miss),
            "seeds": {seed: fmean(run.by_unit.values()) for seed, run in runs.items()},
            "metrics": {m: _compare(_metric(runs, m), _metric(first, m), miss) for m in names},
        }
    return results


def _scores(runs: BySeed) -> _Table:
    return {seed: run.by_unit for seed, run in runs.items()}


def _metric(runs: BySeed, name: str) -> _Table:
    values = {seed: run.metrics.get(name) for seed, run in runs.items()}
    return {seed: {name: value} for seed, value in values.items() if value is not None}


def _compare(ours: _Table, first: _Table, miss: float) -> Comparison:
    return {"score": _level(ours), "vs_first": _over_seeds(_leads(ours, first), miss)}


def _leads(ours: _Table, first: _Table) -> _Table:
    return {seed: differences(ours[seed], first[seed]) for seed in ours if seed in first}


def _level(table: _Table) -> Interval | None:
    """Return the interval of an arm's mean score over the seeds.

    The interval assumes that another run could score as low or as high as any game of this arm did.
    """
    if not (values := [value for by_unit in table.values() for value in by_unit.values()]):
        return None
    return interval(
        [fmean(by_unit.values()) for by_unit in table.values()], min(values), max(values)
    )


def differences(
    ours: Mapping[Hashable, float], first: Mapping[Hashable, float]
) -> dict[Hashable, float]:
    require_same_games(ours, first)
    return {unit: value - first[unit] for unit, value in ours.items()}


def require_same_games(ours: Iterable[Hashable], first: Iterable[Hashable]) -> None:
    if set(ours) != set(first):
        raise ConfigError(
            "The runs played different final games. Make the game choose them by the seed alone."
        )


def verdict_of(lead: Interval | None) -> Verdict:
    if lead and above_zero(lead):
        return "improved"
    return "worse" if lead and below_zero(lead) else "no_evidence"


def _over_seeds(table: _Table, miss: float) -> Interval | None:
    """Return an interval that covers the variation over both seeds and games.

    The seeds alone are not enough, because they may all agree owing to a single lucky game.
    """
    if not table:
        return None
    by_seed = _of_seeds([fmean(by_unit.values()) for by_unit in table.values()], miss)
    cells = [cell for by_unit in table.values() for cell in by_unit.items()]
    largest = max(abs(value) for _, value in cells)
    by_game = interval(list(mean_by_unit(cells).values()), -largest, largest, miss)
    if by_seed["lo"] is None or by_seed["hi"] is None:
        return by_seed
    if by_game["lo"] is None or by_game["hi"] is None:
        return by_seed
    lo, hi = min(by_seed["lo"], by_game["lo"]), max(by_seed["hi"], by_game["hi"])
    return {"mean": by_seed["mean"], "lo": lo, "hi": hi}


def _of_seeds(leads: Sequence[float], miss: float) -> Interval:
    """Return the interval of the mean lead, given one lead for each seed.

    The interval allows for an unseen seed that goes the other way, by a third of the largest lead.
    Whether a run learns can be a matter of luck. With two equal arms, the chance that a given arm
    learns and the other does not is at most 1 in 4 for each seed. This bound gives n such seeds
    exactly that chance, 4^-n.
    """
    third = max(map(abs, leads)) / 3
    return interval(
        leads, min(-third, max(leads) - 4 * third), max(third, min(leads) + 4 * third), miss
    )


def fewest_seeds(arms: int) -> int:
    """Return the smallest number of seeds with which this many arms can get a verdict."""
    return math.floor(math.log(2 * (arms - 1) / MISS, 4)) + 1


def _detectable(leads: _Table, miss: float) -> float | None:
    """Return the true difference that these seeds detect with 80% power, at the spread seen."""
    means = [fmean(by_unit.values()) for by_unit in leads.values()]
    if len(means) < 2 or not (spread := stdev(means)):
        return None
    centred, error = [mean - fmean(means) for mean in means], spread / math.sqrt(len(means))
    return detectable(
        lambda gain: _of_seeds([gain + mean for mean in centred], miss),
        lambda _: error,
        largest=1000 * spread,
    )


Results = Mapping[str, ArmResult]

_COLUMNS = "arm measure seeds mean lo hi vs_first vs_first_lo vs_first_hi verdict detectable"


def write_results(out: Path, results: Results, failures: Mapping[str, str]) -> None:
    write_document(out / "ablation.json", {"arms": results, "failures": failures})
    write_whole(out / "ablation.csv", _csv(results))
    first, *others = results
    leads = {name: lead for name in others if (lead := results[name]["vs_first"])}
    write_whole(out / "ablation.svg", interval_chart(f"Final score, against {first}", leads))


def table(results: Results) -> str:
    first, *others = results
    rows = [("arm", "seeds", "score [95% interval]", f"against {first}", "detectable", "verdict")]
    for name, result in results.items():
        detectable = "unknown" if result["detectable"] is None else f"{result['detectable']:.3f}"
        verdict = result["verdict"] if result["paired_seeds"] else "not compared"
        compared = (_shown(result["vs_first"]), detectable, verdict)
        rest = compared if name != first else ("", "", "")
        rows.append((name, str(result["paired_seeds"]), _shown(result["score"]), *rest))
    metrics = [("metric", first, *(f"{name}: difference" for name in others))]
    for metric, baseline in results[first]["metrics"].items():
        leads = [results[name]["metrics"].get(metric) for name in others]
        shown = (_shown(lead["vs_first"] if lead else None) for lead in leads)
        metrics.append((metric, _shown(baseline["score"]), *shown))
    return "\n".join([*aligned(rows), "", *aligned(metrics), "", *_notes(results)])


def _notes(results: Results) -> list[str]:
    most = max(result["paired_seeds"] for result in list(results.values())[1:])
    if not most:
        return ["No arm has finished the same seed as the first arm, so none can be compared."]
    if most < (fewest := fewest_seeds(len(results))):
        return [
            f"A verdict on {len(results)} arms takes {fewest} seeds.",
            "The seed alone can change a score as much as an arm does. With fewer seeds,",
            "nothing can be concluded about the arms, however large the gap.",
            f"The same command with --seeds {fewest} trains only the missing seeds.",
        ]
    return [
        f"Differences are paired by seed, and the intervals are corrected for {len(results)} arms.",
        "`detectable` is the smallest true difference that these seeds would detect",
        f"{POWER:.0%} of the time. The verdict no_evidence does not rule out a smaller one.",
        "The metrics' intervals are not corrected for the number of metrics.",
    ]


def _shown(span: Interval | None) -> str:
    return show_interval(span) if span else "none"


def _csv(results: Results) -> str:
    text = io.StringIO()
    rows = csv.writer(text, lineterminator="\n")
    rows.writerow(_COLUMNS.split())
    for name, result in results.items():
        count = len(result["seeds"])
        rows.writerow(
            [name, "score", count, *_cells(result), result["verdict"], result["detectable"]]
        )
        for metric, values in result["metrics"].items():
            # A spreadsheet would read a name that starts with = or + as a formula.
            label = metric if metric[:1].isalnum() else f"'{metric}"
            rows.writerow([name, label, count, *_cells(values), None, None])
    return text.getvalue()


def _cells(values: Comparison) -> list[float | None]:
    spans = values["score"], values["vs_first"]
    return [n for s in spans for n in ((s["mean"], s["lo"], s["hi"]) if s else (None,) * 3)]
