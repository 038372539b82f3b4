"""Adapts TextArena's games to playtune.

Each match has its own random state. The game receives only the move, and not the whole answer.
"""

import copy
import io
import math
import random
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cache
from typing import Any

from pydantic import Field

from playtune import ConfigError, Episode, Game, Match, Opponent, Outcome, Split, Step
from playtune.toolkit import MOST_SEATS, OwnRandomness, inert, unknown

from .working import CHOICES, WITH_CHOICES, WITH_RANDOM

_BRACKETED = re.compile(r"\[[^\[\]\n]{1,200}\]")
_LIST = re.compile(r"(?:available|valid|possible) (?:moves|actions)(?: are)?:(.*)", re.IGNORECASE)
_FORM = re.compile(r"<|[a-z] [XN]\]")
_LONGEST_TALK, _LONGEST_MOVE = 1000, 200
_MOST_TRIES = 3000
# This matches the variable parts of moves such as [b2b3], [play X] and [<number>].
_PARTS = re.compile(
    r"\d+|<\w+>|(?P<column>(?<![A-Za-z])[A-Za-z](?=\d))|(?P<letter>(?<!['\w])[A-Za-z]\b)"
)


@cache
def registry() -> dict[str, Any]:
    try:
        from textarena.envs.registration import ENV_REGISTRY
    except ImportError:
        raise ImportError('TextArena is missing. Run: pip install ".[textarena]"') from None
    return dict(ENV_REGISTRY)


def _is_among(name: str, listed: Sequence[str]) -> bool:
    """Tell whether a game is listed, or is a variant of a listed game, such as a larger board."""
    known = registry()
    return any(known[name].entry_point == known[other].entry_point for other in listed)


def make(name: str) -> Any:
    """Create a game with TextArena's `-train` wrappers.

    The default wrappers would reveal hidden moves to the opponent.
    """
    import textarena

    return textarena.make(f"{name}-train")


@contextmanager
def _alone(randomness: OwnRandomness) -> Iterator[None]:
    """Isolate TextArena, which uses the global random generators and prints in some games."""
    with randomness.in_use(), redirect_stdout(io.StringIO()):
        yield


@cache
def fewest_seats(name: str) -> int:
    from textarena import SinglePlayerState

    for seats in range(1, MOST_SEATS + 1):
        with suppress(AssertionError, ValueError), _alone(OwnRandomness()):
            (env := make(name)).reset(num_players=seats, seed=0)
            if seats > 1 or isinstance(env.state, SinglePlayerState):
                return seats
    raise ConfigError(f"{name} cannot start with any number of players up to {MOST_SEATS}.")


class Arena(Match):
    def __init__(self, game: "TextArena", randomness: OwnRandomness) -> None:
        self._game, self._randomness = game, randomness
        wrappers = registry()[f"{game.name}-train"].default_wrappers
        self._is_talk = any(wrapper.__name__.startswith("Clip") for wrapper in wrappers)
        self._moves: list[list[str]] = [[] for _ in range(game.seats)]
        self._lists_moves = _is_among(game.name, WITH_CHOICES)
        self.shown, self.choices = "", list[str]()

    def begin(self) -> Step:
        with _alone(self._randomness):
            self._env = make(self._game.name)
            self._env.reset(num_players=self._game.seats, seed=self._randomness.seed)
            return self._ask()

    def _ask(self) -> Step:
        seat, self.shown = self._env.get_observation()
        self.choices = listed_moves(self.shown) if self._lists_moves else []
        messages = [{"role": "user", "content": inert(self.shown.strip())}]
        return Step({seat: messages}, choices={seat: self.choices} if self.choices else {})

    def step(self, moves: Mapping[int, str]) -> Step:
        [(seat, answer)] = moves.items()
        self._moves[seat].append(move := self.move_in(answer))
        with _alone(self._randomness):
            try:
                is_over, _ = self._env.step(move)
            # For example, a number may be too large for the game's parser.
            except Exception as error:
                return self._forfeit(seat, f"the game cannot read {move!r:.100}: {error!r:.100}")
            return self._ended() if is_over else self._ask()

    def move_in(self, answer: str) -> str:
        """Return the last bracketed move in an answer, or else its last line in brackets.

        TextArena itself would take the first bracketed move. In a game of talk, the whole answer is
        the move, up to a length limit.
        """
        if self._is_talk:
            return answer[:_LONGEST_TALK]
        last = answer.strip().rpartition("\n")[2][:_LONGEST_MOVE]
        return str([f"[{last}]", *_BRACKETED.findall(answer)][-1])

    def abandon(self, seat: int) -> Step:
        return self._forfeit(seat, "let the match grow too long")

    def _forfeit(self, loser: int, why: str) -> Step:
        won, lost = Outcome(score=1), Outcome(score=-1, valid=False, action=why)
        return Step(
            outcomes={seat: lost if seat == loser else won for seat in range(self._game.seats)}
        )

    def _ended(self) -> Step:
        scores, info = self._env.close()
        return Step(
            outcomes={
                seat: Outcome(
                    # When some games reject a move, they return the reason in place of the score.
                    score=0 if isinstance(scores[seat], str) else scores[seat],
                    valid=not info[seat]["invalid_move"],
                    facts={"moves": moves},
                    action=f"{' '.join(moves):.300}: {info[seat].get('reason', '')}",
                )
                for seat, moves in enumerate(self._moves)
            }
        )

    def first_legal(self, seat: int, moves: Iterable[str]) -> str | None:
        """Return the first of `moves` that is legal, for a game that does not list its moves.

        The moves are tried on a copy of the game without its history.
        """
        env, state = self._env, self._env.state
        while "env" in vars(env):
            env = env.env
        emptied = {
            id(state.logs): [],
            id(state.observations): {player: [] for player in state.observations},
        }
        env = copy.deepcopy(env, emptied)
        env.state.error_allowance = math.inf
        with _alone(OwnRandomness()):
            for move in moves:
                env.state.error_count = 0
                with suppress(Exception):
                    env.step(move)
                    if not (env.state.error_count or env.state.game_info[seat]["invalid_move"]):
                        return move
        return None


def listed_moves(shown: str) -> list[str]:
    """Return the moves of the observation's last list, unless one is a template like [bet X]."""
    moves: list[str] = _BRACKETED.findall(["", *_LIST.findall(shown)][-1])
    return [] if any(map(_FORM.search, moves)) else moves


def at_random(match: Arena, seat: int, rng: random.Random) -> str:
    if match.choices:
        return rng.choice(match.choices)
    return match.first_legal(seat, _candidates(match.shown, rng)) or "[pass]"


def _candidates(shown: str, rng: random.Random) -> Iterator[str]:
    """Yield the moves that the game quotes, unchanged and with other numbers and letters."""
    bracketed = (
        text for text in _BRACKETED.findall(shown) if not re.match(r"\[(GAME|Player)", text)
    )
    quoted = list(dict.fromkeys(bracketed))
    numbers = [*dict.fromkeys([*map(str, range(10)), *re.findall(r"\d{1,4}", shown)])]
    tried = set()

    def other(part: re.Match[str]) -> str:
        if part["column"] or (part["letter"] and rng.random() < 0.3):
            letters = "ABCDEFGH"[: rng.choice([3, 8])]
            return rng.choice(letters if part[0].isupper() else letters.lower())
        return rng.choice(rng.choice([numbers[:4], numbers[:10], numbers]))

    for number in range(_MOST_TRIES if quoted else 0):
        move = rng.choice(quoted)
        if (move := _PARTS.sub(other, move) if number % 2 else move) not in tried:
            tried.add(move)
            yield move


class TextArena(Game):
    id: str = "TicTacToe-v0"
    players: int | None = Field(default=None, ge=1, le=MOST_SEATS)
    """The number of players. The default is the fewest that the game accepts."""
    unlisted: bool = False
    """Whether to allow a game that is not known to work, such as one that needs a download."""

    def model_post_init(self, _: Any) -> None:
        if f"{self.name}-train" not in registry():
            raise unknown("TextArena game", self.id, CHOICES)
        if not (self.unlisted or _is_among(self.name, CHOICES)):
            raise ConfigError(
                f"{self.id} needs the network, fails the conformance check or is too slow in it. "
                "`list` shows the games that work. To try this one anyway, "
                "pass --set game.unlisted=true."
            )

    @property
    def name(self) -> str:
        return self.id.removesuffix("-train").removesuffix("-raw")

    @property
    def seats(self) -> int:  # type: ignore[override]
        return self.players or fewest_seats(self.name)

    def match(self, split: Split, seed: int) -> Arena:
        return Arena(self, OwnRandomness(split, seed))

    def opponents(self) -> dict[str, Opponent]:
        has_random = self.seats > 1 or _is_among(self.name, [*WITH_CHOICES, *WITH_RANDOM])
        return {"random": at_random} if has_random else {}

    def metrics(self, episodes: Sequence[Episode]) -> dict[str, float]:
        return {"wins": sum(episode.score >= 1 for episode in episodes) / len(episodes)}
