"""Compares several models with the first of them, on the same final games."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from playtune.evaluation.intervals import MISS, Interval, above_zero, below_zero
from playtune.evaluation.played import Record, Yardstick, stored_game
from playtune.evaluation.results import EARLIER_MODELS, FinalResult, faults
from playtune.evaluation.seen import met_in_training
from playtune.evaluation.stored import final_records
from playtune.evaluation.table import describe_faults
from playtune.evaluation.verdict import unbeaten
from playtune.storage.documents import read_summary
from playtune.utils.errors import ConfigError


class Standing(NamedTuple):
    games: list[Record]
    final: FinalResult
    score: Interval
    lead: Interval | None = None
    verdict: str = ""


class Standings(NamedTuple):
    models: list[Standing]
    description: str


def standings(runs: Sequence[Path]) -> dict[str | None, Standings]:
    """Return the standings for each game of a mixture. A single game has the key None."""
    finals: list[Any] = [read_summary(run)["final"] for run in runs]
    records = [final_records(run, final["n"]) for run, final in zip(runs, finals, strict=True)]
    return {
        name: _in_one_game(
            runs,
            [
                [game for game in run_records if not name or game["game"] == name]
                for run_records in records
            ],
            [final["games"][name] if name else final for final in finals],
        )
        for name in finals[0].get("games") or [None]
    }


def _in_one_game(
    runs: Sequence[Path], records: list[list[Record]], finals: list[FinalResult]
) -> Standings:
    games = [list(map(stored_game, run_records)) for run_records in records]
    if len({tuple(game.unit for game in run_games) for run_games in games}) > 1:
        raise ConfigError(
            "The runs played different final games. Make each match depend only on its split and "
            "seed."
        )
    closed, count = any(final.get("closed") for final in finals), len(games[0])
    met = [] if closed else list(filter(None, map(met_in_training, runs, records)))
    new = [index for index in range(count) if not any(was_met[index] for was_met in met)]
    first, *others = ([run_games[index] for index in new] or run_games for run_games in games)
    ranges = [score for final in finals for score in final.get("range", ())]
    scores = Yardstick.of(games, closed, earlier_scores=ranges)
    leads = replace(scores, miss=MISS / len(others))
    models = [Standing(records[0], finals[0], scores.score(games[0]))]
    for number, counted in enumerate(others, 1):
        lead = leads.lead(counted, first)
        verdict = "improved" if above_zero(lead) else "worse" if below_zero(lead) else "no_evidence"
        controls = [name for name in unbeaten(finals[number]) if name not in EARLIER_MODELS]
        if verdict == "improved" and not new:
            verdict = "no_evidence: it leads only on games that were met in training"
        elif verdict == "improved" and (rises := describe_faults(faults(counted, first, leads))):
            verdict = f"no_evidence: {rises}"
        elif verdict == "improved" and controls:
            verdict += f", but not shown to beat {controls[0]}"
        score = scores.score(games[number])
        models.append(Standing(records[number], finals[number], score, lead, verdict))
    description = f"On the same {count} games, {min(map(scores.units, others))} independent"
    if 0 < len(new) < count:
        description += f". The leads use only the {len(new)} that no model met in training"
    return Standings(models, description)
