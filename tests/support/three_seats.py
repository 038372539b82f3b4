"""Three seats see the same prompt, and each is paid for a word of its own."""

from typing import ClassVar

from playtune import Game, Match, Outcome, Step

WORDS = ("red", "green", "blue")


class Round(Match):
    def begin(self):
        return Step({seat: [{"role": "user", "content": "Name a colour."}] for seat in range(3)})

    def step(self, moves):
        return Step(
            outcomes={
                seat: Outcome(score=float(move == WORDS[seat]), valid=move in WORDS, action=move)
                for seat, move in moves.items()
            }
        )


class OwnWords(Game):
    seats: ClassVar[int] = 3

    def match(self, split, seed):
        return Round()

    def opponents(self):
        return {"random": lambda match, seat, rng: rng.choice(WORDS)}
