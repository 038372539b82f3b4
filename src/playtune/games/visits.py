"""The positions of a finished match, from which other moves can be played out."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from playtune.games.loop import Table
from playtune.games.random_play import RandomPlay
from playtune.games.types import Episode, Game, Turn
from playtune.games.user_code import in_a_burst


@dataclass(frozen=True)
class Visit:
    """A position in which a seat had to move."""

    game: Game
    episode: Episode
    turn: Turn
    history: Sequence[dict[int, Turn | None]]
    """The moves of all seats that led to the position."""

    def replayed(self) -> Table:
        table = Table(0, self.game.match(self.episode.split, self.episode.seed), self.game.seats)
        for answers in self.history:
            table.advance(answers)
        return table

    @cached_property
    def table(self) -> Table:
        return self.replayed()

    def play_out(self, play: RandomPlay, move: str, seed: int) -> Episode:
        """Make this move, and let all seats play at random from there."""
        rng, seat = random.Random(seed), self.episode.seat
        with in_a_burst():
            table = self.table.copy(rng) or self.replayed()
            first = Turn(table.step.observations[seat], move)
            table.advance(play.turns(table, rng) | {seat: first})
            while table.step.observations:
                table.advance(play.turns(table, rng))
        return table.episode(seat, self.episode.split, self.episode.seed)


def visits_in(game: Game, match: Sequence[Episode], seats: Sequence[int]) -> Iterator[Visit]:
    by_step: dict[int, dict[int, Turn | None]] = defaultdict(dict)
    for episode in match:
        for turn in episode.turns:
            by_step[turn.step][episode.seat] = turn
    history = [by_step[step] for step in range(len(by_step))]
    for episode in (match[seat] for seat in seats):
        yield from (Visit(game, episode, turn, history[: turn.step]) for turn in episode.turns)
