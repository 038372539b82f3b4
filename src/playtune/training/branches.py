"""Plays branches: copies of a match in which one seat samples a new move at one round."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from playtune.games.loop import Decision, Player, play_seated
from playtune.games.types import Episode, Game, Turn


class Branch(NamedTuple):
    match: int
    seat: int
    round: int


def play_branches(
    game: Game,
    played: Sequence[Sequence[Episode]],
    seating: Sequence[Sequence[Player]],
    learners: Sequence[Sequence[int]],
    sampling_seed: int,
) -> dict[Branch, Episode]:
    """Play a branch for every round in which a learning seat moved.

    A match is copied by starting from the same seed and repeating its moves, which works for any
    game.
    """
    branches = [
        Branch(match, seat, number)
        for match, seats in enumerate(learners)
        for seat in seats
        for number in sorted({turn.round for turn in played[match][seat].turns})
    ]
    players = {
        id(player): _Forking(player, played, branches) for seated in seating for player in seated
    }
    copies = play_seated(
        game,
        "train",
        [played[branch.match][0].seed for branch in branches],
        [[players[id(player)] for player in seating[branch.match]] for branch in branches],
        sampling_seed,
    )
    return {branch: copy[branch.seat] for branch, copy in zip(branches, copies, strict=True)}


@dataclass(frozen=True)
class _Forking:
    player: Player
    played: Sequence[Sequence[Episode]]
    branches: Sequence[Branch]

    def answer(self, decisions: Sequence[Decision]) -> list[Turn | None]:
        kept = [self._kept(decision) for decision in decisions]
        undecided = [
            decision for decision, turn in zip(decisions, kept, strict=True) if turn is None
        ]
        fresh = iter(self.player.answer(undecided) if undecided else ())
        return [turn or next(fresh) for turn in kept]

    def _kept(self, decision: Decision) -> Turn | None:
        """Return the original turn to repeat, or None if the player must answer again.

        In the round of the fork, the other seat repeats its move unless its prompt has changed.
        """
        table = decision.table
        assert table
        branch, number = self.branches[table.index], len(table.turns[decision.seat])
        turns = self.played[branch.match][decision.seat].turns
        is_early = table.round < branch.round + (decision.seat != branch.seat)
        is_same = number < len(turns) and turns[number].messages == decision.messages
        return turns[number] if is_early and is_same else None
