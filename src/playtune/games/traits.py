"""Measures a game by playing it at random, so that playtune can choose how to train on it."""

import random
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from os.path import commonprefix
from statistics import fmean
from typing import Literal

from playtune.games.loop import Decision, Player, play_seated, scripted_players, wait_of
from playtune.games.random_play import RandomPlay
from playtune.games.types import RANDOM, Episode, Game, Turn
from playtune.games.visits import visits_in

_MOST_MATCHES, _MOST_TURNS = 512, 1500
_TURNS_TO_DRAW_FOR, _MANY = 24, 64
_BYTES_A_TOKEN, _TEMPLATE_TOKENS = 4, 8


@dataclass(frozen=True)
class Traits:
    legal_moves: Literal["listed", "partly listed", "drawn", "off"]
    longest_move: int
    """The length of the longest move in bytes, which is an upper bound on its length in tokens."""
    moves_a_turn: float
    turns_a_match: float
    """The mean number of turns in a match, summed over all seats."""
    is_zero_sum: bool
    """Whether one seat's gain is the others' loss."""
    hides_something: bool
    """Whether hidden information or chance, such as cards or dice, affects what follows a move."""
    luck: float
    """The share of the variance between the playouts of different moves that is noise."""
    tokens: list[float]
    """Estimates of the tokens that a model would read in the first match, the first two, etc."""
    waits: bool = False
    """Whether a match is async, as one that calls a server is. Its steps are then costly."""

    @property
    def is_small(self) -> bool:
        """Tell whether many matches were played, and the later half had no new prompt."""
        return len(self.tokens) >= _MANY and self.tokens[len(self.tokens) // 2] == self.tokens[-1]


@dataclass(frozen=True)
class _Noting:
    """A random player that records the legal moves of each prompt."""

    play: RandomPlay
    scripts: Collection[Player]
    listed: dict[str, Sequence[str]] = field(default_factory=dict)
    drawn: dict[str, Sequence[str]] = field(default_factory=dict)

    def answer(self, decisions: Sequence[Decision]) -> list[Turn]:
        for decision in decisions:
            if decision.choices:
                self.listed[repr(decision.messages)] = decision.choices
            elif len(self.drawn) < _TURNS_TO_DRAW_FOR and all(self.drawn.values()):
                self.drawn[repr(decision.messages)] = self._drawn(decision)
        return self.play.answer(decisions)

    def _drawn(self, decision: Decision) -> Sequence[str]:
        """Return the sampled moves, or none if another opponent plays a move outside them."""
        moves = self.play.moves(decision)
        others = (turn for script in self.scripts for turn in script.answer([decision]))
        return moves if all(turn and turn.text in moves for turn in others) else ()


def traits_of(game: Game) -> Traits | None:
    """Measure a game by random play. Return None if it has no `random` opponent."""
    if RANDOM not in game.opponents():
        return None
    player = _Noting(RandomPlay.of(game), scripted_players(game, list(game.opponents())).values())
    matches, turns = list[list[Episode]](), list[Turn]()
    while len(matches) < _MOST_MATCHES and len(turns) < _MOST_TURNS:
        seeds = [len(matches)]
        matches += play_seated(game, "train", seeds, [[player] * game.seats], 0, indexes=seeds)
        turns += [turn for episode in matches[-1] for turn in episode.turns]
    is_drawn = not player.listed and all(len(moves) > 0 for moves in player.drawn.values())
    offers = list((player.drawn if is_drawn else player.listed).values())
    moves = [move for offer in offers for move in offer] + [turn.text for turn in turns]
    move_tokens = fmean(len(move.encode()) / _BYTES_A_TOKEN + 1 for move in moves)
    moves_a_turn = fmean(map(len, offers)) if offers else 1
    sums = [sum(episode.score for episode in match) for match in matches]
    listed: Literal["listed", "partly listed"] = "partly listed" if player.drawn else "listed"
    is_open = game.perfect_information
    return Traits(
        listed if player.listed else "drawn" if is_drawn else "off",
        max(len(move.encode()) for move in moves),
        moves_a_turn,
        len(turns) / len(matches),
        game.seats > 1 and max(sums) - min(sums) < 1e-9,
        _hides_something(matches) if is_open is None else not is_open,
        _luck(game, matches, player.drawn if is_drawn else player.listed),
        list(_tokens(matches, _TEMPLATE_TOKENS + moves_a_turn * move_tokens)),
        wait_of(game.match("train", 0), {}) is not None,
    )


def lists_moves(game: Game) -> bool:
    traits = traits_of(game)
    return traits is not None and traits.legal_moves in ("listed", "partly listed")


def _hides_something(matches: Sequence[Sequence[Episode]]) -> bool:
    """Tell whether the matches show hidden information, chance or simultaneous moves.

    If openings are too varied to repeat, perfect information cannot be confirmed, so return True.
    """
    sequels, openings = defaultdict(set), set()
    for match in matches:
        turns = sorted(
            ((turn.step, episode.seat, turn) for episode in match for turn in episode.turns),
            key=lambda entry: entry[:2],
        )
        if len({step for step, _, _ in turns}) < len(turns):  # some seats moved simultaneously
            return True
        openings.add(repr(turns[0][2].messages))
        later = [repr(turn.messages) for _, _, turn in turns[1:]]
        for (_, seat, turn), sequel in zip(turns, [*later, None], strict=True):
            sequels[repr(turn.messages), turn.text].add(sequel or match[seat].score)
    has_many_deals = len(openings) > max(len(matches) / 2, 1)
    return has_many_deals or any(len(results) > 1 for results in sequels.values())


def _luck(
    game: Game, matches: Sequence[Sequence[Episode]], offers: Mapping[str, Sequence[str]]
) -> float:
    """Estimate the share of noise by comparing pairs of moves twice, with different playouts."""
    play, rng = RandomPlay.of(game), random.Random(0)
    visits = (visit for match in matches for visit in visits_in(game, match, range(game.seats)))
    known = [(visit, legal) for visit in visits if (legal := offers.get(repr(visit.turn.messages)))]
    noise = total = 0.0
    for visit, moves in rng.sample(known, min(len(known), _TURNS_TO_DRAW_FOR)):
        pair, seed = (rng.choice(moves), rng.choice(moves)), rng.randrange(2**32)
        scores = [[visit.play_out(play, move, seed + n).score for move in pair] for n in (0, 1)]
        first, second = (one - other for one, other in scores)
        noise, total = noise + (first - second) ** 2, total + first**2 + second**2
    return min(noise / total, 1) if total else 1


def _tokens(matches: Sequence[Sequence[Episode]], tokens_per_turn: float) -> Iterator[float]:
    """Yield a running estimate of the tokens read, after each match.

    Each distinct prompt counts once, without the prefix that it shares with an earlier prompt.
    """
    total, seen = 0.0, list[str]()
    for match in matches:
        for turn in (turn for episode in match for turn in episode.turns):
            prompt = "\n".join(message["content"] for message in turn.messages)
            place = bisect_left(seen, prompt)
            if prompt not in (neighbours := seen[max(place - 1, 0) : place + 1]):
                starts = [commonprefix([prompt, other]) for other in neighbours]  # noqa: RUF071
                new = prompt.removeprefix(max(["", *starts], key=len))
                total += len(new.encode()) / _BYTES_A_TOKEN + tokens_per_turn
                seen.insert(place, prompt)
        yield total
