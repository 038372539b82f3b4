"""The loop that plays every game, in training and evaluation, and the seating of its players."""

import random
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Protocol

from playtune.games.side_by_side import Wait, finish
from playtune.games.trl_style import RewardLog
from playtune.games.types import (
    RANDOM,
    SELF,
    Episode,
    Game,
    Match,
    Messages,
    Opponent,
    Outcome,
    Split,
    Step,
    Turn,
)
from playtune.utils.errors import unknown
from playtune.utils.seeds import derive_seed


class Scoring(Game):
    """A loaded game, which may score its episodes in a batch after they are played."""

    @abstractmethod
    def scored(self, episodes: Sequence[Episode], log: RewardLog) -> list[Episode]: ...


class Waiting(Match):
    """A match whose step may have to wait, for example for a tool. The waits run concurrently."""

    @abstractmethod
    def wait_for(self, moves: Mapping[int, str]) -> Wait | None:
        """Return what `step` would wait for, given these moves. No moves stand for `begin`."""


def wait_of(match: Match, moves: Mapping[int, str]) -> Wait | None:
    return match.wait_for(moves) if isinstance(match, Waiting) else None


def with_scores(game: Game, episodes: list[Episode], log: RewardLog | None = None) -> list[Episode]:
    return game.scored(episodes, log or RewardLog()) if isinstance(game, Scoring) else episodes


@dataclass(frozen=True)
class Decision:
    messages: Messages
    seed: int
    table: "Table | None" = None
    seat: int = 0

    @property
    def choices(self) -> Sequence[str]:
        """Return the legal moves, if the game lists them."""
        return self.table.step.choices.get(self.seat, ()) if self.table else ()


class Player(Protocol):
    def answer(self, decisions: Sequence[Decision]) -> Sequence[Turn | None]:
        """Return a turn for each decision, or None where the match is too long for the player."""


class Exchanging(ABC):
    """A player that can answer some decisions early, so that their matches need not wait."""

    @abstractmethod
    def exchange(self, decisions: Sequence[Decision]) -> Sequence[tuple[Decision, Turn | None]]:
        """Accept more decisions, and answer at least one of those that are still open."""


@dataclass(frozen=True)
class ScriptedPlayer:
    script: Callable[[Messages], str]

    def answer(self, decisions: Sequence[Decision]) -> list[Turn]:
        return [Turn(decision.messages, self.script(decision.messages)) for decision in decisions]


@dataclass(frozen=True)
class OpponentPlayer:
    opponent: Opponent

    def answer(self, decisions: Sequence[Decision]) -> list[Turn]:
        return [Turn(decision.messages, self._move(decision)) for decision in decisions]

    def _move(self, decision: Decision) -> str:
        assert decision.table
        return self.opponent(decision.table.match, decision.seat, random.Random(decision.seed))


class Table:
    """A match in progress, with each seat's turns and payoffs so far."""

    def __init__(self, index: int, match: Match, seats: int) -> None:
        self.index, self.match = index, match
        """The index identifies the match among those played, and seeds its players' randomness."""
        self.step = match.begin()
        self.turns: list[list[Turn]] = [[] for _ in range(seats)]
        self.payoffs: list[list[float]] = [[] for _ in range(seats)]
        self.steps, self.has_outgrown = 0, False

    @property
    def round(self) -> int:
        return len(self.payoffs[0])

    def copy(self, rng: random.Random) -> "Table | None":
        """Return a copy of the table, or None if its match cannot be copied."""
        if (match := self.match.copy(rng)) is None:
            return None
        table = copy(self)
        table.match, table.turns = match, [list(turns) for turns in self.turns]
        table.payoffs = [list(payoffs) for payoffs in self.payoffs]
        return table

    def episode(self, seat: int, split: Split, seed: int) -> Episode:
        return Episode(
            **vars(self.step.outcomes[seat]),
            split=split,
            seed=seed,
            seat=seat,
            turns=tuple(self.turns[seat]),
            payoffs=tuple(self.payoffs[seat]),
            outgrown=self.has_outgrown,
        )

    def wait_for(self, answers: dict[int, Turn | None]) -> Wait | None:
        moves = {seat: turn.move for seat, turn in sorted(answers.items()) if turn is not None}
        return wait_of(self.match, moves) if len(moves) == len(answers) else None

    def advance(self, answers: dict[int, Turn | None]) -> None:
        turns = {seat: turn for seat, turn in sorted(answers.items()) if turn is not None}
        if silent := sorted(answers.keys() - turns.keys()):
            self.step, self.has_outgrown = abandoned(self.match, silent[0], len(self.turns)), True
        else:
            for seat, turn in turns.items():
                is_stamped = (turn.round, turn.step) == (self.round, self.steps)
                stamped = turn if is_stamped else replace(turn, round=self.round, step=self.steps)
                self.turns[seat].append(stamped)
            self.steps += 1
            self.step = self.match.step({seat: turn.move for seat, turn in turns.items()})
        # The end of a match closes a round that is still open.
        is_open = any(taken and taken[-1].round == self.round for taken in self.turns)
        if silent and self.round and not is_open:  # charge the abandonment to the last round
            for seat, payoffs in enumerate(self.payoffs):
                payoffs[-1] += self.step.payoffs.get(seat, 0.0)
        elif self.step.payoffs or (self.step.outcomes and self.round and is_open):
            for seat, payoffs in enumerate(self.payoffs):
                payoffs.append(self.step.payoffs.get(seat, 0.0))


def abandoned(match: Match, seat: int, seats: int) -> Step:
    """Return the final step of a match that has grown too long for a seat."""
    ended = Outcome(score=0.0, valid=False, action="the match grew too long")
    return match.abandon(seat) or Step({}, dict.fromkeys(range(seats), ended))


def play(
    game: Game, split: Split, seeds: Sequence[int], players: Sequence[Player], sampling_seed: int
) -> list[Episode]:
    """Play every match with the same players. Return the episodes by match, then by seat."""
    played = play_seated(game, split, seeds, [players] * len(seeds), sampling_seed)
    return with_scores(game, [episode for match in played for episode in match])


def play_seated(
    game: Game,
    split: Split,
    seeds: Sequence[int],
    seating: Sequence[Sequence[Player]],
    sampling_seed: int,
    indexes: Sequence[int] | None = None,
) -> list[list[Episode]]:
    """Play one match for each seed, concurrently, and return the episodes of each match.

    A match advances as soon as its own seats have answered. A repeated seed repeats the match, with
    fresh randomness for the players. The caller must still apply `with_scores`.
    """
    seated = dict(zip(indexes or range(len(seeds)), seating, strict=True))
    matches = {index: game.match(split, seed) for index, seed in zip(seated, seeds, strict=True)}
    finish([wait for match in matches.values() if (wait := wait_of(match, {}))])
    tables = {index: Table(index, match, game.seats) for index, match in matches.items()}
    ready = list(tables.values())
    players = {id(player): player for seats in seating for player in seats}
    answers: dict[int, dict[int, Turn | None]] = defaultdict(dict)
    owed: Counter[int] = Counter()
    while (asked := _asked(ready, seated, sampling_seed)) or +owed:
        for key in [*asked] or [*+owed]:  # wait for owed answers only if nothing is new
            answered = _exchange(players[key], asked[key])
            owed[key] += len(asked[key]) - len(answered)
            for decision, turn in answered:
                assert decision.table
                answers[decision.table.index][decision.seat] = turn
        begun = (tables[index] for index in sorted(answers))
        ready = [
            table for table in begun if len(answers[table.index]) == len(table.step.observations)
        ]
        finish([wait for table in ready if (wait := table.wait_for(answers[table.index]))])
        for table in ready:
            table.advance(answers.pop(table.index))
    return [
        [table.episode(seat, split, seed) for seat in range(game.seats)]
        for table, seed in zip(tables.values(), seeds, strict=True)
    ]


def _asked(
    tables: Sequence[Table], seated: Mapping[int, Sequence[Player]], sampling_seed: int
) -> dict[int, list[Decision]]:
    """Group the open decisions by the `id` of their player, so that each player is called once."""
    asked = defaultdict(list)
    for table in tables:
        for seat in sorted(table.step.observations):
            asked[id(seated[table.index][seat])].append(_decision(table, seat, sampling_seed))
    return asked


def _exchange(player: Player, decisions: list[Decision]) -> Sequence[tuple[Decision, Turn | None]]:
    if isinstance(player, Exchanging):
        return player.exchange(decisions)
    return list(zip(decisions, player.answer(decisions), strict=True))


def _decision(table: Table, seat: int, sampling_seed: int) -> Decision:
    # The messages are copied, because a game may keep appending to its conversation.
    messages = [dict(message) for message in table.step.observations[seat]]
    seed = derive_seed(sampling_seed, table.index, seat, len(table.turns[seat]))
    return Decision(messages, seed, table, seat)


def matchup(game: Game, opponents: Sequence[str], seed: int) -> tuple[int, str | None]:
    """Return the learner's seat, and the opponent that takes all the other seats.

    Consecutive seeds cycle through the seats and the opponents.
    """
    if game.seats == 1:
        return 0, None
    lap, seat = divmod(seed, game.seats)
    return seat, opponents[lap % len(opponents)]


def scripted_players(game: Game, names: Sequence[str]) -> dict[str, Player]:
    scripts = game.opponents()
    for name in names:
        if name not in scripts:
            raise unknown("opponent", name, [*scripts, SELF])
    return {name: OpponentPlayer(scripts[name]) for name in names}


def play_fixed(
    game: Game,
    split: Split,
    seeds: Sequence[int],
    ours: Sequence[Player],
    sampling_seed: int,
    against: Mapping[str, Player] | None = None,
) -> list[Episode]:
    """Play a match for each seed against fixed opponents, and return our episode of each.

    The opponents are `against`, or else the game's evaluation opponents. `ours` is one player, or
    one for each seat. A match's result does not depend on which other matches are played.
    """
    ours = [ours[seat] if seat < len(ours) else ours[0] for seat in range(game.seats)]
    names = list(against or (game.evaluation_opponents() if game.seats > 1 else ()))
    others = against or scripted_players(game, [name for name in names if name != SELF])
    matchups = [matchup(game, names, seed) for seed in seeds]
    seating = [
        [
            player if seat == our_seat else others.get(name or "", player)
            for seat, player in enumerate(ours)
        ]
        for our_seat, name in matchups
    ]
    played = play_seated(game, split, seeds, seating, sampling_seed, indexes=seeds)
    pairs = zip(played, matchups, strict=True)
    return with_scores(game, [replace(match[seat], opponent=name) for match, (seat, name) in pairs])


def scripted_demonstration(game: Game, seed: int, teacher: str = RANDOM) -> Messages | None:
    """Return one turn from a match of a scripted opponent against itself, as a conversation.

    The `random` opponent teaches the answer format, but no strategy.
    """
    if teacher not in game.opponents():
        return None
    players = [*scripted_players(game, [teacher]).values()] * game.seats
    turns = [
        turn for episode in play(game, "train", [seed], players, seed) for turn in episode.turns
    ]
    turn = random.Random(seed).choice(turns)
    return [*turn.messages, {"role": "assistant", "content": turn.text}]
