"""Plays a game at random, without the model, and finds its legal moves by sampling."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from playtune.games.loop import Decision, Table
from playtune.games.types import RANDOM, Game, Opponent, Turn

MOST_DRAWN = 64
# Sampling stops after this many repeats in a row for each move found. A further move that is as
# likely as the others is then missed with a probability of about e^-8.
_REPEATS = 8


@dataclass(frozen=True)
class RandomPlay:
    """A player that picks a listed move at random, or else plays as the `random` opponent does."""

    script: Opponent
    _drawn: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, game: Game) -> "RandomPlay":
        return cls(game.opponents()[RANDOM])

    def move(self, table: Table, seat: int, rng: random.Random) -> str:
        if choices := table.step.choices.get(seat):
            return rng.choice(choices)
        return self.script(table.match, seat, rng)

    def turns(self, table: Table, rng: random.Random) -> dict[int, Turn | None]:
        """Return a move for each seat that must make one."""
        return {
            seat: Turn(seen, self.move(table, seat, rng), round=table.round, step=table.steps)
            for seat, seen in table.step.observations.items()
        }

    def answer(self, decisions: Sequence[Decision]) -> list[Turn]:
        return [
            Turn(
                decision.messages,
                self.move(decision.table, decision.seat, random.Random(decision.seed)),
            )
            for decision in decisions
            if decision.table
        ]

    def moves(self, decision: Decision) -> Sequence[str]:
        """Return the listed moves, or else the moves that sampling the `random` opponent finds.

        Return no moves if sampling finds too many. The result is cached by prompt, so the legal
        moves must follow from what the seat is shown.
        """
        if decision.choices or not decision.table:
            return decision.choices
        if (key := repr(decision.messages)) not in self._drawn:
            moves, repeats, rng = set[str](), 0, random.Random(key)
            while repeats < _REPEATS * (len(moves) + 1) and len(moves) <= MOST_DRAWN:
                move = self.script(decision.table.match, decision.seat, rng)
                repeats = repeats + 1 if move in moves else 0
                moves.add(move)
            self._drawn[key] = sorted(moves) if len(moves) <= MOST_DRAWN else []
        return self._drawn[key]
