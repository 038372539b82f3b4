"""A game with nothing to learn but its format: three picks, each worth a secret random amount."""

import random
from collections.abc import Mapping

from playtune import Dialogue, Game, Match, Messages, Outcome, Split, Step

PICKS, ROUNDS = ("left", "middle", "right"), 3


class Draw(Match):
    def __init__(self, rng: random.Random) -> None:
        self.ticket = rng.randrange(1000)
        self.prizes = [{pick: rng.random() for pick in PICKS} for _ in range(ROUNDS)]
        self.won: list[float] = []
        self.talk = Dialogue(f"Answer {', '.join(PICKS)}.", growing=True)

    def begin(self) -> Step:
        return Step({0: self.talk.ask(f"Ticket {self.ticket}")})

    def step(self, moves: Mapping[int, str]) -> Step:
        if (pick := moves[0].strip()) not in PICKS:
            return Step(outcomes={0: Outcome(score=sum(self.won), valid=False)})
        self.talk.answered(moves[0])
        self.won.append(self.prizes[len(self.won)][pick])
        if len(self.won) == ROUNDS:
            return Step(outcomes={0: Outcome(score=sum(self.won))})
        return Step({0: self.talk.ask(f"You won {self.won[-1]:.1f}")})


class Lottery(Game):
    draw: int = 0

    def match(self, split: Split, seed: int) -> Draw:
        return Draw(random.Random(f"{self.draw} {split} {seed}"))

    def demonstration(self, seed: int) -> Messages:
        match, rng = self.match("train", seed), random.Random(seed)
        step = match.begin()
        while step.observations:
            pick = rng.choice(PICKS)
            talk = [*step.observations[0], {"role": "assistant", "content": pick}]
            step = match.step({0: pick})
        return talk
