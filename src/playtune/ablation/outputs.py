"""An ablation's result as a table, a CSV file and a plot."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path

from playtune.ablation.statistics import POWER, ArmResult, Comparison
from playtune.evaluation.intervals import Interval
from playtune.evaluation.table import aligned, show_interval
from playtune.report.charts import interval_chart
from playtune.runs.directory import write_document, write_whole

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
    for name, own in results.items():
        detectable = "unknown" if own["detectable"] is None else f"{own['detectable']:.3f}"
        verdict = own["verdict"] if own["paired_seeds"] else "not compared"
        compared = (_shown(own["vs_first"]), detectable, verdict)
        rest = compared if name != first else ("", "", "")
        rows.append((name, str(own["paired_seeds"]), _shown(own["score"]), *rest))
    metrics = [("metric", first, *(f"{name}, against it" for name in others))]
    for metric, own_value in results[first]["metrics"].items():
        leads = [results[name]["metrics"].get(metric) for name in others]
        shown = (_shown(each["vs_first"] if each else None) for each in leads)
        metrics.append((metric, _shown(own_value["score"]), *shown))
    return "\n".join([*aligned(rows), "", *aligned(metrics), "", *_notes(results)])


def _notes(results: Results) -> list[str]:
    most = max(own["paired_seeds"] for own in list(results.values())[1:])
    if not most:
        return ["No arm has finished a seed that the first one has, so none can be compared."]
    if most == 1:
        return [
            "With one seed there is no interval. Another seed alone may move a score as much as an",
            "arm does, so nothing can be concluded about the arms, however large the gap.",
            "The same command with --seeds 3 trains only the other two.",
        ]
    return [
        f"Differences are paired by seed, and allow for {len(results)} arms. `detectable` is the",
        f"smallest true difference that these seeds would show {POWER:.0%} of the time.",
        "The verdict no_evidence does not rule out a smaller one.",
        "The metrics' intervals do not allow for the number of metrics.",
    ]


def _shown(span: Interval | None) -> str:
    return show_interval(span) if span else "none"


def _csv(results: Results) -> str:
    text = io.StringIO()
    rows = csv.writer(text, lineterminator="\n")
    rows.writerow(_COLUMNS.split())
    for name, own in results.items():
        count = len(own["seeds"])
        rows.writerow([name, "score", count, *_cells(own), own["verdict"], own["detectable"]])
        for metric, values in own["metrics"].items():
            # A spreadsheet would take a name that starts with = or + for a formula.
            label = metric if metric[:1].isalnum() else f"'{metric}"
            rows.writerow([name, label, count, *_cells(values), None, None])
    return text.getvalue()


def _cells(values: Comparison) -> list[float | None]:
    spans = values["score"], values["vs_first"]
    return [n for s in spans for n in ((s["mean"], s["lo"], s["hi"]) if s else (None,) * 3)]
