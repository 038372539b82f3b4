"""A small Wordle with digits. It lists no moves and has no teacher, like many users' games."""

import random
from collections.abc import Mapping, Sequence

from pydantic import Field

from playtune import Dialogue, Episode, Game, Match, Opponent, Outcome, Split, Step


class Attempt(Match):
    def __init__(self, game: "Lock", secret: list[str]) -> None:
        self.game, self.secret, self.tries = game, secret, list[list[str]]()
        self.digits = list("123456789"[: game.digits])
        self.talk = Dialogue(
            f"Guess {game.dials} digits from 1 to {game.digits}, separated by spaces. "
            "Keep the right digits and change the wrong ones."
        )

    def begin(self) -> Step:
        return Step({0: self.talk.ask("Your guess?")})

    def step(self, moves: Mapping[int, str]) -> Step:
        self.talk.answered(moves[0])
        guess = moves[0].split()
        if len(guess) != len(self.secret) or any(digit not in self.digits for digit in guess):
            return Step(outcomes={0: Outcome(score=-0.25, valid=False)})
        self.tries.append(guess)
        right = [digit == wanted for digit, wanted in zip(guess, self.secret, strict=True)]
        if all(right) or len(self.tries) == self.game.tries:
            return Step(outcomes={0: Outcome(score=sum(right) / len(right))})
        news = (f"{d} {'right' if r else 'wrong'}" for d, r in zip(guess, right, strict=True))
        return Step({0: self.talk.ask(", ".join(news))})


def at_random(match: Attempt, seat: int, rng: random.Random) -> str:
    return " ".join(rng.choice(match.digits) for _ in match.secret)


def expert(match: Attempt, seat: int, rng: random.Random) -> str:
    guess = []
    for dial, wanted in enumerate(match.secret):
        seen = [earlier[dial] for earlier in match.tries]
        untried = [digit for digit in match.digits if digit not in seen]
        guess.append(wanted if wanted in seen else rng.choice(untried))
    return " ".join(guess)


class Lock(Game):
    closed = True
    dials: int = Field(default=3, ge=1, le=20)
    digits: int = Field(default=4, ge=2, le=9)
    tries: int = Field(default=4, ge=1, le=100)

    def match(self, split: Split, seed: int) -> Attempt:
        rng = random.Random(f"{split} {seed}")
        return Attempt(self, [str(rng.randint(1, self.digits)) for _ in range(self.dials)])

    def opponents(self) -> dict[str, Opponent]:
        return {"random": at_random, "expert": expert}

    def best_score(self) -> float:
        return 1.0

    def metrics(self, episodes: Sequence[Episode]) -> dict[str, float]:
        return {"won": sum(episode.score == 1 for episode in episodes) / len(episodes)}
