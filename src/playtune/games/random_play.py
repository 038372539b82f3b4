"""Random play, which costs the model nothing, and the moves that it finds in a game."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from playtune.games.loop import Decision, Table
from playtune.games.types import RANDOM, Game, Opponent, Turn

MOST_DRAWN = 64
# Drawing ends after so many repeats in a row, for each move found. One more move that is as likely
# as the others is then missed with a chance of e^-8.
_REPEATS = 8


@dataclass(frozen=True)
class RandomPlay:
    """Plays one of the listed moves, or else as the opponent `random` does."""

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
        seen = table.step.observations
        return {seat: Turn(seen[seat], self.move(table, seat, rng)) for seat in seen}

    def answer(self, decisions: Sequence[Decision]) -> list[Turn]:
        return [
            Turn(each.messages, self.move(each.table, each.seat, random.Random(each.seed)))
            for each in decisions
            if each.table
        ]

    def moves(self, decision: Decision) -> Sequence[str]:
        """Return the listed moves, or else all that `random` makes there, unless they are too many.

        A prompt is drawn for once, so the legal moves must follow from what the seat is shown.
        """
        if decision.choices or not decision.table:
            return decision.choices
        if (key := repr(decision.messages)) not in self._drawn:
            found, repeats, rng = set[str](), 0, random.Random(key)
            while repeats < _REPEATS * (len(found) + 1) and len(found) <= MOST_DRAWN:
                move = self.script(decision.table.match, decision.seat, rng)
                repeats = repeats + 1 if move in found else 0
                found.add(move)
            self._drawn[key] = sorted(found) if len(found) <= MOST_DRAWN else []
        return self._drawn[key]
