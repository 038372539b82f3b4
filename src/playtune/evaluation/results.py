"""Computes the figures of summary.json from the played games."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Literal, NotRequired, TypedDict

from playtune.config.settings import LOADED
from playtune.evaluation.intervals import Interval, above_zero, miss_at
from playtune.evaluation.played import Played, Yardstick, played
from playtune.games.types import Episode, Game

Verdict = Literal["improved", "no_evidence", "worse"]
EARLIER_MODELS = ("start", LOADED, "base")
GREEDY_START = "start_greedy"
_TOLERATED_RISE = 0.05

Probs = dict[str, dict[str, float]]
"""Probabilities, keyed by situation and then by answer."""


class Result(TypedDict):
    n: int
    units: int
    valid_rate: float
    cut_off: NotRequired[float]
    outgrown: int
    score: Interval
    metrics: dict[str, float]


class BothValid(Interval):
    n: int


class Faults(TypedDict):
    """The rise in the share of games with each fault, compared with an earlier model."""

    cut_off: Interval
    invalid: Interval


class Closeness(TypedDict):
    """The fall in a student's reverse KL to its teacher since the start, paired by game."""

    fall: Interval
    share: Interval | None


class Accuracy(TypedDict):
    """The share of a dataset's rows that the model got right, and its lead over each baseline."""

    right: float
    vs: dict[str, Interval]


class Common(TypedDict):
    text: str
    share: float


class FinalResult(Result):
    """The result of the final evaluation.

    docs/runs.md describes each entry. A stored run may lack the entries that are not required.
    """

    vs: dict[str, Interval]
    vs_both_valid: dict[str, BothValid]
    required: list[str]
    looks: NotRequired[int]
    closed: NotRequired[bool]
    held_out: NotRequired[Literal["draws"]]
    range: NotRequired[list[float]]
    seen: NotRequired[float | None]
    prompts_met: NotRequired[int | None]
    counted: NotRequired[int]
    vs_all: NotRequired[dict[str, Interval]]
    faults: NotRequired[dict[str, Faults]]
    accuracy: NotRequired[Accuracy]
    no_legal_move: NotRequired[dict[str, int]]
    reverse_kl: NotRequired[Closeness]
    scored_by: NotRequired[list[str]]
    verdict: NotRequired[Verdict]
    reason: NotRequired[str]
    commonest: NotRequired[list[Common]]
    causes: NotRequired[list[str]]
    diagnosis: NotRequired[list[str]]
    games: NotRequired[dict[str, "FinalResult"]]
    trained: NotRequired[bool]


def summarise(game: Game, episodes: Sequence[Episode], probs: Probs | None = None) -> Result:
    games = played(episodes)
    yardstick = Yardstick.of([games], game.closed)
    return {
        "n": len(games),
        "units": yardstick.units(games),
        "valid_rate": fmean(match.valid for match in games),
        "cut_off": fmean(match.cut_off for match in games),
        "outgrown": sum(episode.outgrown for episode in episodes),
        "score": yardstick.score(games),
        "metrics": {**game.metrics(episodes), **(game.policy_metrics(probs) if probs else {})},
    }


def compare(
    game: Game,
    players: Mapping[str, Sequence[Episode]],
    optional: Collection[str] = (),
    probs: Probs | None = None,
    met: Sequence[bool] | None = None,
    looks: int = 1,
    right: Mapping[str, Sequence[bool | None]] | None = None,
    earlier_scores: Collection[float] = (),
) -> FinalResult:
    """Compare the player called `model` with each of the other players.

    `met` marks the games that the model saw in training, and `right` marks each player's right
    answers. `earlier_scores` are the scores of the run's other games, which show how low a score
    can be.
    """
    games = {name: played(episodes) for name, episodes in players.items()}
    everywhere = Yardstick.of(games.values(), game.closed, earlier_scores=earlier_scores)
    yardstick, ours = replace(everywhere, miss=miss_at(looks)), games.pop("model")
    new = [index for index in range(len(ours)) if game.closed or not (met and met[index])]
    counted = [ours[index] for index in new or range(len(ours))]
    final: FinalResult = {
        **summarise(game, players["model"], probs),  # type: ignore[typeddict-item]
        "score": everywhere.score(ours),
        "units": yardstick.units(counted) if new else 0,
        "counted": len(new),
        "seen": None if met is None else fmean(met),
        "range": [everywhere.lowest, everywhere.highest],
        "closed": game.closed,
        "looks": looks,
        "required": [name for name in games if name not in optional],
        "vs": {},
        "vs_both_valid": {},
        "faults": {},
    }
    for name, theirs in games.items():
        paired = [theirs[index] for index in new or range(len(ours))]
        final["vs"][name] = yardstick.lead(counted, paired)
        if len(new) < len(ours):
            final.setdefault("vs_all", {})[name] = yardstick.lead(ours, theirs)
        if lead := lead_where_valid(counted, paired, yardstick):
            final["vs_both_valid"][name] = lead
        if name in EARLIER_MODELS:
            final["faults"][name] = faults(ours, theirs, yardstick)
    if right and (graded := [index for index in new if right["model"][index] is not None]):
        marked = {
            name: [
                matches[index]._replace(score=float(bool(right[name][index]))) for index in graded
            ]
            for name, matches in {"model": ours, **games}.items()
        }
        final["accuracy"] = _accuracy(marked, replace(yardstick, lowest=0, highest=1))
    return final


def _accuracy(marked: dict[str, list[Played]], yardstick: Yardstick) -> Accuracy:
    ours = marked.pop("model")
    leads = {name: yardstick.lead(ours, theirs) for name, theirs in marked.items()}
    return {"right": yardstick.score(ours)["mean"], "vs": leads}


def lead_where_valid(
    ours: Sequence[Played], theirs: Sequence[Played], yardstick: Yardstick
) -> BothValid | None:
    """Return the lead on the games where both players' answers were valid and not cut off."""
    pairs = zip(ours, theirs, strict=True)
    valid = [pair for pair in pairs if all(game.valid and not game.cut_off for game in pair)]
    if not valid:
        return None
    sides = [a for a, _ in valid], [b for _, b in valid]
    lead = Yardstick.of(sides, yardstick.closed, yardstick.miss).lead(*sides)
    return {**lead, "n": len(valid)}


def faults(ours: Sequence[Played], earlier: Sequence[Played], yardstick: Yardstick) -> Faults:
    return {
        "cut_off": yardstick.rise(ours, earlier, lambda game: game.cut_off),
        "invalid": yardstick.rise(ours, earlier, lambda game: not game.valid),
    }


def clear_faults(changes: Faults) -> dict[str, Interval]:
    """Return the faults that have clearly become more common.

    A rise of 5 points counts if its interval is above zero. A rise of 25 points always counts, even
    if the games are too few to prove it.
    """
    rises = {"cut_off": changes["cut_off"], "invalid": changes["invalid"]}
    return {
        name: rise
        for name, rise in rises.items()
        if rise["mean"] >= (_TOLERATED_RISE if above_zero(rise) else 0.25)
    }
