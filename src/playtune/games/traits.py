"""What random play shows of a game, for choosing how to train on it."""

import random
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from os.path import commonprefix
from statistics import fmean
from typing import Literal

from playtune.games.loop import Decision, Player, play_seated, scripted_players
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
    """In bytes, which no tokenizer exceeds."""
    moves_a_turn: float
    turns_a_match: float
    """Of all seats."""
    is_zero_sum: bool
    """Whether one seat's gain is the others' loss."""
    hides_something: bool
    """Whether a prompt and a move may leave open what follows, as cards and dice do."""
    luck: float
    """The share of a playout's variance between moves that is noise."""
    tokens: list[float]
    """Roughly what a model would read of the first match, of the first two, and so on."""

    @property
    def is_small(self) -> bool:
        """Whether the later half of many matches brought nothing new."""
        return len(self.tokens) >= _MANY and self.tokens[len(self.tokens) // 2] == self.tokens[-1]


@dataclass(frozen=True)
class _Noting:
    """Plays at random, and notes the legal moves of each prompt."""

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
        """Return no moves if another opponent knows one that `random` does not."""
        moves = self.play.moves(decision)
        others = (turn for script in self.scripts for turn in script.answer([decision]))
        return moves if all(turn and turn.text in moves for turn in others) else ()


def traits_of(game: Game) -> Traits | None:
    """Return None if the game cannot be played at random."""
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
    )


def lists_moves(game: Game) -> bool:
    traits = traits_of(game)
    return traits is not None and traits.legal_moves in ("listed", "partly listed")


def _hides_something(matches: Sequence[Sequence[Episode]]) -> bool:
    """Where deals are too many to recur, nothing shows that they are open."""
    sequels, openings = defaultdict(set), set()
    for match in matches:
        turns = sorted(((t.step, e.seat, t) for e in match for t in e.turns), key=lambda t: t[:2])
        if len({step for step, _, _ in turns}) < len(turns):  # seats moved at once
            return True
        openings.add(repr(turns[0][2].messages))
        later = [repr(turn.messages) for _, _, turn in turns[1:]]
        for (_, seat, turn), sequel in zip(turns, [*later, None], strict=True):
            sequels[repr(turn.messages), turn.text].add(sequel or match[seat].score)
    has_many_deals = len(openings) > max(len(matches) / 2, 1)
    return has_many_deals or any(len(own) > 1 for own in sequels.values())


def _luck(
    game: Game, matches: Sequence[Sequence[Episode]], offers: Mapping[str, Sequence[str]]
) -> float:
    """Play a few moves out twice, and see how far the two verdicts differ."""
    play, rng = RandomPlay.of(game), random.Random(0)
    visits = (visit for match in matches for visit in visits_in(game, match, range(game.seats)))
    known = [(each, own) for each in visits if (own := offers.get(repr(each.turn.messages)))]
    noise = total = 0.0
    for visit, moves in rng.sample(known, min(len(known), _TURNS_TO_DRAW_FOR)):
        pair, seed = (rng.choice(moves), rng.choice(moves)), rng.randrange(2**32)
        scores = [[visit.play_out(play, move, seed + n).score for move in pair] for n in (0, 1)]
        first, second = (one - other for one, other in scores)
        noise, total = noise + (first - second) ** 2, total + first**2 + second**2
    return min(noise / total, 1) if total else 1


def _tokens(matches: Sequence[Sequence[Episode]], of_a_turn: float) -> Iterator[float]:
    """Each distinct prompt is read once, from where it parts from all earlier ones."""
    total, met = 0.0, list[str]()
    for match in matches:
        for turn in (turn for episode in match for turn in episode.turns):
            prompt = "\n".join(message["content"] for message in turn.messages)
            place = bisect_left(met, prompt)
            if prompt not in (neighbours := met[max(place - 1, 0) : place + 1]):
                starts = [commonprefix([prompt, each]) for each in neighbours]  # noqa: RUF071
                new = prompt.removeprefix(max(["", *starts], key=len))
                total += len(new.encode()) / _BYTES_A_TOKEN + of_a_turn
                met.insert(place, prompt)
        yield total
