"""report.html: one file that needs no network, made only from what a run has stored."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from playtune.evaluation.table import in_words, ordered_rivals, show_interval
from playtune.report.charts import interval_chart
from playtune.report.curves import Curves
from playtune.report.templates import render
from playtune.report.transcripts import exchanges, exhibits
from playtune.runs.directory import write_whole
from playtune.runs.progress import duration
from playtune.runs.resume import flat, read_stored, require_config

_PARTS = {
    "sampling": "Sampling",
    "games": "Games",
    "rewards": "Rewards",
    "reference": "Reference and teacher",
    "gradient": "Gradients",
    "optimizer": "Optimizer",
}


def write_report(run: Path) -> Path:
    config, summary = require_config(run), read_stored(run, "summary.json") or {}
    final, curves = summary.get("final"), Curves(run, summary.get("validation", ()))
    page = render(
        "page.html",
        name=run.resolve().name,
        settings=dict(flat(config["settings"])),
        summary=summary,
        final=final,
        verdict=in_words(final).partition(". ")[2] if final else "",
        rivals=interval_chart("Score, against each of these", ordered_rivals(final))
        if final
        else "",
        curves=curves,
        times=_times(curves.seconds, summary),
        exhibits=exhibits(run),
        exchanges=exchanges,
        show_interval=show_interval,
        duration=duration,
    )
    write_whole(run / "report.html", page)
    return run / "report.html"


def _times(in_steps: Mapping[str, float], summary: Mapping[str, Any]) -> dict[str, float]:
    times = {title: in_steps.get(part, 0) for part, title in _PARTS.items()}
    times["Checks and checkpoints"] = sum(summary.get("check_seconds", {}).values())
    # After a resume, the summary's time leaves out the earlier steps.
    times["Loading, evaluation and all else"] = summary.get("seconds", 0) - sum(times.values())
    return {title: seconds for title, seconds in times.items() if seconds > 0}
