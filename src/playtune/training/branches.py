"""Alternative moves: copies of a match in which one seat chooses afresh at one round."""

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
    """A copy is made by dealing the same seed and repeating the moves, which suits any game."""
    branches = [
        Branch(match, seat, number)
        for match, seats in enumerate(learners)
        for seat in seats
        for number in sorted({turn.round for turn in played[match][seat].turns})
    ]
    players = {id(each): _Forking(each, played, branches) for own in seating for each in own}
    copies = play_seated(
        game,
        "train",
        [played[each.match][0].seed for each in branches],
        [[players[id(player)] for player in seating[each.match]] for each in branches],
        sampling_seed,
    )
    return {each: copy[each.seat] for each, copy in zip(branches, copies, strict=True)}


@dataclass(frozen=True)
class _Forking:
    player: Player
    played: Sequence[Sequence[Episode]]
    branches: Sequence[Branch]

    def answer(self, decisions: Sequence[Decision]) -> list[Turn | None]:
        kept = [self._kept(each) for each in decisions]
        open_ones = [each for each, turn in zip(decisions, kept, strict=True) if turn is None]
        fresh = iter(self.player.answer(open_ones) if open_ones else ())
        return [turn or next(fresh) for turn in kept]

    def _kept(self, decision: Decision) -> Turn | None:
        """Within the fork's round, the other seat keeps a move unless it has seen something new."""
        table = decision.table
        assert table
        branch, number = self.branches[table.index], len(table.turns[decision.seat])
        turns = self.played[branch.match][decision.seat].turns
        is_early = table.round < branch.round + (decision.seat != branch.seat)
        is_same = number < len(turns) and turns[number].messages == decision.messages
        return turns[number] if is_early and is_same else None
