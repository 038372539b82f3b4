"""Defines `LoadedGame`, the type of every loaded game. A single game is a mixture of one."""

import bisect
import itertools
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Self

from pydantic import InstanceOf

from playtune.games.guarded import GuardedGame
from playtune.games.loop import Scoring, Waiting, abandoned, wait_of
from playtune.games.side_by_side import Wait
from playtune.games.trl_style import RewardLog
from playtune.games.types import SELF, Episode, Match, Messages, Opponent, Split, Step

# Multiples of the golden ratio spread seeds evenly, with no period that could line up with seats.
_GOLDEN = 0x9E3779B97F4A7C15


class LoadedGame(Scoring):
    members: dict[str | None, InstanceOf[GuardedGame]]
    """A mixture's games by name. A single game has the name None."""
    weights: dict[str | None, float]
    """The weights of the members that are trained on."""

    @property
    def single(self) -> GuardedGame | None:
        return self.members.get(None)

    @property
    def trained(self) -> list[GuardedGame]:
        return [self.members[name] for name in self.weights]

    @property
    def seats(self) -> int:  # type: ignore[override]
        return self.trained[0].seats

    @property
    def closed(self) -> bool:  # type: ignore[override]
        return all(member.closed for member in self.trained)

    @property
    def holds_out_draws(self) -> bool:
        return all(member.holds_out_draws for member in self.trained)

    @property
    def perfect_information(self) -> bool | None:  # type: ignore[override]
        declared = {member.perfect_information for member in self.trained}
        if False in declared:
            return False
        return None if None in declared else True

    def _dealt(self, seed: int) -> str | None:
        """Return the name of the member that plays this seed, chosen in proportion to weight."""
        ends = list(itertools.accumulate(self.weights.values()))
        position = (seed * _GOLDEN % 2**64 >> 11) / 2**53 * ends[-1]
        return list(self.weights)[bisect.bisect(ends[:-1], position)]

    def match(self, split: Split, seed: int) -> Match:
        name = self._dealt(seed)
        return _Labelled(name, self.members[name].match(split, seed), self.seats)

    def scored(self, episodes: Sequence[Episode], log: RewardLog) -> list[Episode]:
        scored = dict(enumerate(episodes))
        for name, member in self.members.items():
            if played := {i: episode for i, episode in scored.items() if episode.game == name}:
                scored |= zip(played, member.scored(list(played.values()), log), strict=True)
        return list(scored.values())

    def demonstration(self, seed: int) -> Messages | None:
        return self.members[self._dealt(seed)].demonstration(seed)

    def opponents(self) -> dict[str, Opponent]:
        """Return the opponents that all trained members have."""
        scripts = {name: self.members[name].opponents() for name in self.weights}

        def by_member(name: str) -> Opponent:
            return lambda match, seat, rng: scripts[match.name][name](match.match, seat, rng)

        first, *others = scripts.values()
        return {name: by_member(name) for name in first if all(name in other for other in others)}

    def evaluation_opponents(self) -> list[str]:
        """Return the opponents for validation. In the final games, each member has its own."""
        shared = [SELF, *self.opponents()]
        return [name for name in self.trained[0].evaluation_opponents() if name in shared] or [SELF]

    def best_score(self) -> float | None:
        scores = {member.best_score() for member in self.trained}
        return scores.pop() if len(scores) == 1 else None

    def files(self) -> list[Path]:
        return [file for member in self.members.values() for file in member.files()]

    def remarks(self) -> list[str]:
        return [
            f"{name}: {text}" if name else text
            for name, member in self.members.items()
            for text in member.remarks()
        ]

    def metrics(self, episodes: Sequence[Episode]) -> dict[str, float]:
        if self.single:
            return self.single.metrics(episodes)
        scores = {
            name: [episode.score for episode in episodes if episode.game == name]
            for name in self.members
        }
        return {f"score_{name}": fmean(values) for name, values in scores.items() if values}

    def situations(self) -> dict[str, Messages]:
        return self.single.situations() if self.single else {}

    def policy_metrics(self, probs: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
        return self.single.policy_metrics(probs) if self.single else {}

    def pose(self, text: str) -> Messages:
        return self.trained[0].pose(text)

    def interpret(self, answer: str) -> str:
        return self.trained[0].interpret(answer)

    @property
    def is_scored_by_rewards(self) -> bool:
        return not all(member.has_own_score for member in self.members.values())

    def columns(self) -> set[str] | None:
        """Return the columns that rewards get in training, or None if they are not known yet.

        They are known in advance only if every trained member is a dataset.
        """
        known = [member.dataset.columns for member in self.trained if member.dataset]
        return set().union(*known) if len(known) == len(self.trained) else None

    def fingerprints(self) -> dict[str | None, str]:
        """Return the fingerprint of each dataset's rows."""
        datasets = {name: member.dataset for name, member in self.members.items()}
        return {name: dataset.rows.fingerprint for name, dataset in datasets.items() if dataset}

    def longest_prompts(self) -> Iterator[tuple[str, Messages]]:
        for member in self.members.values():
            yield from member.dataset.longest_prompts() if member.dataset else ()

    def held_out(self, counts: Mapping[Split, int]) -> set[int]:
        """Return the hashes of the prompts that evaluation uses."""
        return {key for member in self.members.values() for key in member.held_out(counts)}

    def training_rows(self) -> int:
        return sum(len(member.dataset.rows) for member in self.members.values() if member.dataset)

    def without(self, keys: Collection[int]) -> Self:
        """Return a copy whose datasets do not train on the prompts with these hashes."""
        members = {
            name: member.model_copy(update={"game": member.dataset.without(keys)})
            for name, member in self.members.items()
            if member.dataset
        }
        return self.model_copy(update={"members": self.members | members})


@dataclass
class _Labelled(Waiting):
    """A match that labels its outcomes with the name of its game in the mixture."""

    name: str | None
    match: Match
    seats: int

    def begin(self) -> Step:
        return self.match.begin()

    def wait_for(self, moves: Mapping[int, str]) -> Wait | None:
        return wait_of(self.match, moves)

    def step(self, moves: Mapping[int, str]) -> Step:
        return self._labelled(self.match.step(moves))

    def abandon(self, seat: int) -> Step:
        return self._labelled(abandoned(self.match, seat, self.seats))

    def copy(self, rng: random.Random) -> Match | None:
        match = self.match.copy(rng)
        return None if match is None else _Labelled(self.name, match, self.seats)

    def _labelled(self, step: Step) -> Step:
        if self.name is None:
            return step
        outcomes = {seat: replace(end, game=self.name) for seat, end in step.outcomes.items()}
        return replace(step, outcomes=outcomes)
