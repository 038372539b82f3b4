"""Several games as one."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

from pydantic import Field, PrivateAttr, ValidationError

from playtune.games.guarded import GuardedGame
from playtune.games.loop import Scoring, abandoned
from playtune.games.trl_style import RewardLog
from playtune.games.types import SELF, Episode, Match, Messages, Opponent, Split, Step
from playtune.utils.errors import ConfigError, invalid_value, unknown

_GOLDEN = 0x9E3779B97F4A7C15  # its multiples fall evenly, and in no period that seats could have


class Mixture(Scoring):
    games: dict[Annotated[str, Field(pattern=r"^[\w-]{1,60}$")], Any] = Field(
        min_length=1, max_length=64, repr=False
    )
    """By a name of your choice: a game, its name or path, or a pair of that and its options."""
    weights: dict[str, Annotated[float, Field(ge=0, le=1e9)]] = Field(default_factory=dict)
    """1 unless given. A game of weight 0 is only evaluated."""
    _members: dict[str, GuardedGame] = PrivateAttr(default_factory=dict)

    def __init__(self, games: Any = None, **options: Any) -> None:
        try:
            super().__init__(**({} if games is None else {"games": games}), **options)
        except ValidationError as error:
            raise invalid_value(error, "game.") from None
        for name in self.weights.keys() - self.games.keys():
            raise unknown("game in weights", name, self.games)
        if not self.played:
            raise ConfigError("Every game of the mixture has weight 0. Give one more.")

    def loaded(self, members: dict[str, GuardedGame]) -> "Mixture":
        if len({members[name].seats for name in self.played}) > 1:
            seats = ", ".join(f"{name} has {members[name].seats}" for name in self.played)
            raise ConfigError(
                f"Games that are trained together need as many seats, and {seats}. With weight 0, "
                "any game is evaluated beside them."
            )
        copy = self.model_copy()
        copy._members = members
        return copy

    @property
    def members(self) -> dict[str, GuardedGame]:
        return self._members

    @property
    def played(self) -> list[str]:
        return [name for name in self.games if self.weights.get(name, 1)]

    @property
    def _first(self) -> GuardedGame:
        return self._members[self.played[0]]

    @property
    def seats(self) -> int:  # type: ignore[override]
        return self._first.seats

    def _dealt(self, seed: int) -> str:
        ends = list(itertools.accumulate(self.weights.get(name, 1) for name in self.played))
        place = (seed * _GOLDEN % 2**64 >> 11) / 2**53 * ends[-1]
        return self.played[bisect.bisect(ends[:-1], place)]

    def match(self, split: Split, seed: int) -> Match:
        name = self._dealt(seed)
        return _Labelled(name, self._members[name].match(split, seed), self.seats)

    def scored(self, episodes: Sequence[Episode], log: RewardLog) -> list[Episode]:
        scored = list(episodes)
        for name, member in self._members.items():
            if own := [index for index, each in enumerate(episodes) if each.game == name]:
                results = member.scored([episodes[index] for index in own], log)
                for index, each in zip(own, results, strict=True):
                    scored[index] = each
        return scored

    def demonstration(self, seed: int) -> Messages | None:
        return self._members[self._dealt(seed)].demonstration(seed)

    def opponents(self) -> dict[str, Opponent]:
        """Those that all of its games have."""
        own = {name: self._members[name].opponents() for name in self.played}

        def by_game(name: str) -> Opponent:
            return lambda match, seat, rng: own[match.name][name](match.match, seat, rng)

        shared = (name for name in self._first.opponents() if all(name in e for e in own.values()))
        return {name: by_game(name) for name in shared}

    def evaluation_opponents(self) -> list[str]:
        """For validation. In the final games, each game has its own."""
        shared = [SELF, *self.opponents()]
        return [name for name in self._first.evaluation_opponents() if name in shared] or [SELF]

    def best_score(self) -> float | None:
        scores = {self._members[name].best_score() for name in self.played}
        return scores.pop() if len(scores) == 1 else None

    def files(self) -> list[Path]:
        return [file for each in self._members.values() for file in each.files()]

    def remarks(self) -> list[str]:
        return [f"{name}: {text}" for name, e in self._members.items() for text in e.remarks()]

    def metrics(self, episodes: Sequence[Episode]) -> dict[str, float]:
        scores = {name: [e.score for e in episodes if e.game == name] for name in self.games}
        return {f"score_{name}": fmean(own) for name, own in scores.items() if own}

    def pose(self, text: str) -> Messages:
        return self._first.pose(text)

    def interpret(self, answer: str) -> str:
        return self._first.interpret(answer)


def members_of(game: object) -> Mapping[str | None, GuardedGame]:
    """A mixture's games by name, or any other game alone."""
    if isinstance(game, Mixture):
        return {name: each for name, each in game.members.items()}
    return {None: game} if isinstance(game, GuardedGame) else {}


@dataclass
class _Labelled(Match):
    name: str
    match: Match
    seats: int

    def begin(self) -> Step:
        return self.match.begin()

    def step(self, moves: Mapping[int, str]) -> Step:
        return self._labelled(self.match.step(moves))

    def abandon(self, seat: int) -> Step:
        return self._labelled(abandoned(self.match, seat, self.seats))

    def _labelled(self, step: Step) -> Step:
        outcomes = {seat: replace(each, game=self.name) for seat, each in step.outcomes.items()}
        return replace(step, outcomes=outcomes)
