"""Writes compare.html, which shows models side by side. The page needs no network."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from playtune.evaluation.between import Standings
from playtune.evaluation.table import show_interval, show_share
from playtune.report.charts import COLOURS, Curves, curves_together, render
from playtune.report.page import Exhibit, distinct, exchanges, public_and_private
from playtune.report.public import without_folders
from playtune.storage.documents import flat, read_summary, require_config
from playtune.utils.files import write_whole

# The page shows this many games where a model is ahead of the first, and as many where it trails.
_EACH_WAY = 3


def write_comparison(
    out: Path,
    names: Sequence[str],
    trained_in: Sequence[Path | None],
    results: Mapping[str | None, Standings],
) -> Path:
    """Write the page. `trained_in` has the run that each model comes from, or None."""
    labels = [
        f"{n}. {_short(*model)}" for n, model in enumerate(zip(names, trained_in, strict=True), 1)
    ]
    configs = {run: require_config(run) for run in trained_in if run}
    shown = {run: public_and_private(run, config) for run, config in configs.items()}
    stored = [dict(flat(config["settings"])) for config in configs.values()]
    # The settings of a stage that some run lacks are skipped, since the row `stages` shows that.
    keys = dict.fromkeys(
        key
        for settings in stored
        for key in settings
        if "game" in key.split(".") or all(key in other for other in stored)
    )
    differing = {
        key: [shown[run][0].get(key, "") if run else "" for run in trained_in]
        for key in keys
        if any(settings.get(key) != stored[0].get(key) for settings in stored)
    }
    curves = [
        Curves(run, read_summary(run).get("validation", ())) if run else Curves(out)
        for run in trained_in
    ]
    private = [text for _, texts in shown.values() for text in texts]
    page = render(
        "compare.html",
        name="Comparison",
        labels=labels,
        colours=COLOURS,
        results=results,
        differing=differing,
        charts=curves_together(curves),
        disagreements={
            game: _disagreements(labels, standings) for game, standings in results.items()
        },
        without_folders=partial(without_folders, known=private),
        exchanges=exchanges,
        show_interval=show_interval,
        show_share=show_share,
    )
    write_whole(out / "compare.html", page)
    return out / "compare.html"


def _short(name: str, run: Path | None) -> str:
    """Return a model's name without its parent folders, since the page may be shared."""
    path = Path(name).expanduser().resolve()
    if run:
        return str(path.relative_to(run.resolve().parent))
    return path.name if path.exists() else name


def _disagreements(labels: Sequence[str], standings: Standings) -> list[tuple[str, list[Exhibit]]]:
    """Count the games where each model's score differs from the first's, and pick the extremes."""
    first, *others = standings.models
    sections = []
    for label, model in zip(labels[1:], others, strict=True):
        pairs: list[Any] = sorted(
            zip(first.games, model.games, strict=True), key=lambda pair: -abs(_gap(pair))
        )
        sides = {
            "ahead": [pair for pair in pairs if _gap(pair) > 0],
            "behind": [pair for pair in pairs if _gap(pair) < 0],
        }
        exhibits = [
            Exhibit(
                f"{label} is {side} by {abs(_gap(pair)):.3f}",
                dict(zip((labels[0], label), pair, strict=True)),
            )
            for side, side_pairs in sides.items()
            for pair in distinct(side_pairs)[:_EACH_WAY]
        ]
        counts = (
            f"{label} is ahead of {labels[0]} in {len(sides['ahead'])} of {len(pairs)} games, and "
            f"behind in {len(sides['behind'])}."
        )
        sections.append((counts, exhibits))
    return sections


def _gap(pair: Any) -> float:
    return float(pair[1]["score"] - pair[0]["score"])
