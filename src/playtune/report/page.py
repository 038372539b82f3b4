"""Writes report.html from what a run has stored. The page needs no network."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from playtune.evaluation.played import stored_game
from playtune.evaluation.stages import describe_comparison, describe_place
from playtune.evaluation.table import (
    describe_games,
    final_remarks,
    game_title,
    ordered_baselines,
    show_interval,
    show_level,
    show_share,
)
from playtune.report.charts import Curves, interval_chart, render
from playtune.report.public import public_settings, without_folders
from playtune.storage.documents import flat, read_summary, require_config
from playtune.utils.files import read_lines, write_whole
from playtune.utils.terminal import duration

_PARTS = {
    "sampling": "Sampling",
    "games": "Games",
    "rewards": "Rewards",
    "reference": "Reference and teacher",
    "gradient": "Gradients",
    "optimizer": "Optimizer",
}
Record = dict[str, Any]

_LAST_BYTES = 2**23
_MOST_TURNS = 12


def write_report(run: Path) -> Path:
    config, summary = require_config(run), read_summary(run)
    final, curves = summary.get("final"), Curves(run, summary.get("validation", ()))
    settings, paths = public_and_private(run, config)
    page = render(
        "page.html",
        name=run.resolve().name,
        settings=settings,
        without_folders=partial(without_folders, known=paths),
        summary=summary,
        final=final,
        show_level=show_level,
        baselines=lambda result: interval_chart(
            "Difference in score from each baseline", ordered_baselines(result)
        ),
        game_title=game_title,
        curves=curves,
        times=_times(curves.seconds, summary),
        exhibits=exhibits(run),
        exchanges=exchanges,
        show_interval=show_interval,
        show_share=show_share,
        describe_games=describe_games,
        final_remarks=final_remarks,
        describe_comparison=describe_comparison,
        describe_place=describe_place,
        duration=duration,
    )
    write_whole(run / "report.html", page)
    return run / "report.html"


def public_and_private(run: Path, config: Mapping[str, Any]) -> tuple[Record, list[Any]]:
    """Return the settings that a page may show, and the paths and texts that it must not."""
    stored = dict(flat(config["settings"]))
    settings = public_settings(config["settings"], config["fingerprints"])
    withheld = [stored[key] for key, value in settings.items() if value != stored[key]]
    return settings, [str(run), str(run.resolve()), *config["fingerprints"], *withheld]


def _times(in_steps: Mapping[str, float], summary: Mapping[str, Any]) -> dict[str, float]:
    times = {title: in_steps.get(part, 0) for part, title in _PARTS.items()}
    times["Checks and checkpoints"] = sum(summary.get("check_seconds", {}).values())
    # After a resume, the summary's time leaves out the earlier steps.
    times["Loading, evaluation and the rest"] = summary.get("seconds", 0) - sum(times.values())
    return {title: seconds for title, seconds in times.items() if seconds > 0}


@dataclass(frozen=True)
class Exhibit:
    title: str
    sides: dict[str, Record]
    """The records to show side by side, by their label, such as Before and After."""


def exhibits(run: Path) -> list[Exhibit]:
    """Choose the transcripts to show: final games, or else the last games that the run played."""
    after, before = (
        list(read_lines(run / f"episodes/final_{n}.jsonl")) for n in ("model", "start")
    )
    if after and len(after) == len(before):
        return _paired(before, after, ("Before", "After"), "final game")
    chosen = []
    validation = list(read_lines(run / "episodes/validation.jsonl"))
    if validation and (steps := (validation[0]["step"], validation[-1]["step"]))[0] < steps[1]:
        before, after = ([game for game in validation if game["step"] == step] for step in steps)
        chosen = _paired(before, after, (f"Step {steps[0]}", f"Step {steps[1]}"), "validation game")
    logs = [list(read_lines(path, _LAST_BYTES)) for path in run.glob("episodes/train_*.jsonl")]
    if latest := max(filter(None, logs), key=lambda log: log[-1]["step"], default=None):
        group = [game for game in latest if game["step"] == latest[-1]["step"]]
        sides = {"Best": max(group, key=_score), "Worst": min(reversed(group), key=_score)}
        chosen.insert(0, Exhibit(f"Answers in training, at step {latest[-1]['step']}", sides))
    return chosen


def _paired(
    before: list[Record], after: list[Record], names: tuple[str, str], what: str
) -> list[Exhibit]:
    pairs = list(zip(before, after, strict=False))
    by_gain = sorted(pairs, key=lambda pair: _score(pair[1]) - _score(pair[0]))
    by_score = sorted(pairs, key=lambda pair: _score(pair[1]))
    chosen = {
        f"The {what} with the median gain": by_gain[len(pairs) // 2],
        f"The {what} with the largest gain": by_gain[-1],
        f"The best {what}": by_score[-1],
        f"The worst {what}": by_score[0],
    }
    if _score(by_gain[0][1]) < _score(by_gain[0][0]):
        chosen[f"The {what} with the largest loss"] = by_gain[0]
    poor = (pair for pair in by_score if _score(pair[1]) < _score(by_score[-1][1]))
    others = distinct([by_score[0], *poor])[1:]
    chosen |= zip((f"The {nth} worst {what}" for nth in ("second", "third")), others, strict=False)
    return [Exhibit(title, dict(zip(names, pair, strict=True))) for title, pair in chosen.items()]


def distinct(pairs: Sequence[Any]) -> list[Any]:
    """Drop each pair of games that has the same prompts and answers as an earlier pair."""
    firsts: dict[Hashable, Any] = {}
    for pair in pairs:
        games = map(stored_game, pair)
        firsts.setdefault(tuple((game.course, game.answers) for game in games), pair)
    return list(firsts.values())


def _score(record: Record) -> float:
    return float(record["score"])


def exchanges(record: Record) -> list[Record | None]:
    """Return the turns to show. None stands for the omitted middle of a long match."""
    turns: list[Record | None] = record["turns"]
    half = _MOST_TURNS // 2
    return turns if len(turns) <= _MOST_TURNS else [*turns[:half], None, *turns[-half:]]
