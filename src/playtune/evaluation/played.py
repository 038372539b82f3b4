"""Turns played games into independent units, and compares two players on them."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from statistics import fmean
from typing import Any, NamedTuple, Self

from playtune.evaluation.intervals import MISS, Interval, interval
from playtune.evaluation.seen import digest
from playtune.games.sameness import key_of
from playtune.games.types import Episode
from playtune.storage.directory import episode_record
from playtune.utils.files import as_json

Record = Mapping[str, Any]
"""An episode in the form in which it is stored."""


class Played(NamedTuple):
    """The parts of a played game that the statistics need."""

    unit: Hashable
    """The unit that the game declares, or else the seed."""
    course: Hashable
    """The seating and the hashes of the player's prompts. Identical games count once."""
    score: float
    valid: bool
    cut_off: bool
    seating: Hashable = None
    answers: Hashable = None


def played(episodes: Iterable[Episode]) -> list[Played]:
    return [stored_game(as_record(episode)) for episode in episodes]


def as_record(episode: Episode) -> Record:
    record: Record = json.loads(as_json(episode_record(episode)))
    return record


def stored_game(record: Record) -> Played:
    turns, seating = record["turns"], (record.get("game"), record["seat"], record.get("opponent"))
    unit = None if record["unit"] is None else f"{key_of(record['unit']):x}"
    return Played(
        unit=(record.get("game"), record["seed"] if unit is None else unit),
        course=(seating, *(digest(turn["messages"]) for turn in turns)),
        score=record["score"],
        valid=record["valid"],
        cut_off=any(turn["truncated"] for turn in turns),
        seating=seating,
        answers=tuple(turn["text"] for turn in turns),
    )


def unit_of(episode: Episode) -> Hashable:
    return episode.seed if episode.unit is None else episode.unit


def mean_by_unit(values: Iterable[tuple[Hashable, float]]) -> dict[Hashable, float]:
    by_unit = defaultdict(list)
    for unit, value in values:
        by_unit[unit].append(value)
    return {unit: fmean(unit_values) for unit, unit_values in by_unit.items()}


@dataclass(frozen=True)
class Yardstick:
    """Computes the intervals of one evaluation, from its score range and its error rate."""

    lowest: float
    highest: float
    """The top of the range of all players' scores. One rare blunder may cost the whole range."""
    closed: bool = False
    miss: float = MISS

    @classmethod
    def of(
        cls,
        players: Iterable[Sequence[Played]],
        closed: bool,
        miss: float = MISS,
        earlier_scores: Iterable[float] = (),
    ) -> Self:
        scores = [*earlier_scores, *(game.score for games in players for game in games)]
        return cls(min(scores), max(scores), closed, miss)

    def units(self, *players: Sequence[Played]) -> int:
        return len(self._samples(players, [0.0] * len(players[0]))[0])

    def score(self, games: Sequence[Played]) -> Interval:
        values, weights = self._samples([games], [game.score for game in games])
        span = interval(values, self.lowest, self.highest, self.miss, weights)
        return span if self.lowest < self.highest else {**span, "lo": None, "hi": None}

    def lead(self, ours: Sequence[Played], theirs: Sequence[Played]) -> Interval:
        """Return the paired difference in score, which is positive where ours is higher."""
        return self._difference(ours, theirs, attrgetter("score"), self.highest - self.lowest)

    def rise(
        self, ours: Sequence[Played], theirs: Sequence[Played], has: Callable[[Played], bool]
    ) -> Interval:
        """Return the paired difference in the share of games for which `has` is true."""
        return self._difference(ours, theirs, has, 1.0)

    def _difference(
        self,
        ours: Sequence[Played],
        theirs: Sequence[Played],
        measure: Callable[[Played], float],
        spread: float,
    ) -> Interval:
        gaps = [measure(a) - measure(b) for a, b in zip(ours, theirs, strict=True)]
        values, weights = self._samples([ours, theirs], gaps)
        # Equal games mean that a model is being compared with itself.
        spread = 0.0 if ours == theirs else spread
        return interval(values, -spread, spread, self.miss, weights)

    def _samples(
        self, players: Sequence[Sequence[Played]], values: Sequence[float]
    ) -> tuple[list[float], list[int]]:
        """Return one value for each independent unit, and how many declared units it holds."""
        if self.closed:
            return _within_seatings(players[0], values), [1] * len(values)
        courses = defaultdict(set)
        for games in zip(*players, strict=True):
            courses[games[0].unit].add(tuple(game.course for game in games))
        units = (game.unit for game in players[0])
        alike = defaultdict(list)
        for unit, mean in mean_by_unit(zip(units, values, strict=True)).items():
            alike[frozenset(courses[unit])].append(mean)
        return [fmean(means) for means in alike.values()], list(map(len, alike.values()))


def _within_seatings(games: Sequence[Played], values: Sequence[float]) -> list[float]:
    """Remove the variance between opponents and seats, since each has a fixed share of games."""
    by_seating = defaultdict(list)
    for game, value in zip(games, values, strict=True):
        by_seating[game.seating].append(value)
    if len(by_seating) == 1 or min(map(len, by_seating.values())) < 2:
        return list(values)
    mean, pooled = fmean(values), list[float]()
    for stratum in by_seating.values():
        centre, bessel = fmean(stratum), math.sqrt(len(stratum) / (len(stratum) - 1))
        pooled += [mean + bessel * (value - centre) for value in stratum]
    return pooled
