"""From played games to the figures and the verdict of summary.json."""

from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from typing import Literal, NotRequired, TypedDict

from playtune.evaluation.intervals import (
    Interval,
    above_zero,
    below_zero,
    paired_difference,
    score_interval,
    unit_of,
)
from playtune.evaluation.odds import Odds
from playtune.games.types import Episode, Game

Verdict = Literal["improved", "no_evidence", "worse"]


class Result(TypedDict):
    n: int
    units: int
    valid_rate: float
    outgrown: int
    score: Interval
    metrics: dict[str, float]


class BothValid(Interval):
    n: int


class Closeness(TypedDict):
    """How much nearer a student is to its teacher than at the start, paired by game."""

    fall: Interval
    share: Interval | None


class FinalResult(Result):
    vs: dict[str, Interval]
    vs_both_valid: dict[str, BothValid]
    """On the games where both answers were valid, so that formatting is not taken for play."""
    required: list[str]
    reverse_kl: NotRequired[Closeness]


def summarise(game: Game, episodes: Sequence[Episode], odds: Odds | None = None) -> Result:
    return {
        "n": len(episodes),
        "units": len({unit_of(episode) for episode in episodes}),
        "valid_rate": fmean(episode.valid for episode in episodes),
        "outgrown": sum(episode.outgrown for episode in episodes),
        "score": score_interval(episodes),
        "metrics": {**game.metrics(episodes), **(game.policy_metrics(odds) if odds else {})},
    }


def compare(
    game: Game,
    episodes: Sequence[Episode],
    rivals: Mapping[str, Sequence[Episode]],
    required: Collection[str],
    odds: Odds | None = None,
) -> FinalResult:
    final: FinalResult = {
        **summarise(game, episodes, odds),  # type: ignore[typeddict-item]
        "vs": {},
        "vs_both_valid": {},
        "required": ["start", *required],
    }
    for name, theirs in rivals.items():
        pairs = list(zip(episodes, theirs, strict=True))
        final["vs"][name] = paired_difference(pairs)
        if valid := [(ours, other) for ours, other in pairs if ours.valid and other.valid]:
            final["vs_both_valid"][name] = {**paired_difference(valid), "n": len(valid)}
    return final


def unbeaten(final: FinalResult) -> list[str]:
    return [name for name in final["required"] if not above_zero(final["vs"][name])]


def verdict(final: FinalResult) -> Verdict:
    if below_zero(final["vs"]["start"]):
        return "worse"
    return "no_evidence" if unbeaten(final) else "improved"
