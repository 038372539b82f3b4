"""Small games that list their legal moves, with values that can be worked out by hand."""

import random
from typing import ClassVar

from playtune import Dialogue, Game, Match, Outcome, Step

# One answer is the start of another, and they differ in their numbers of tokens.
MENU = {"the": 0.0, "the lazy dog": 1.0, "fox": -2.0, "quick brown": 0.5}


class Pick(Match):
    def __init__(self, prompt, scores):
        self.prompt, self.scores = prompt, scores

    def begin(self):
        return Step({0: Dialogue("Pick.").ask(self.prompt)}, choices={0: list(self.scores)})

    def step(self, moves):
        score = self.scores.get(moves[0])
        return Step(
            outcomes={0: Outcome(score=-3 if score is None else score, valid=score is not None)}
        )


class Menu(Game):
    closed: ClassVar[bool] = True

    def match(self, split, seed):
        if seed % 2:
            return Pick("Say the colour.", {text: -score for text, score in MENU.items()})
        return Pick("The quick fox.", MENU)


class Gamble(Game):
    """A player who saw the hidden card would mostly gamble. On average, that loses 0.6."""

    closed: ClassVar[bool] = True

    def match(self, split, seed):
        is_lucky = random.Random(f"{split} {seed}").random() < 0.6
        return Pick("Gamble?", {"yes": 1.0 if is_lucky else -3.0, "no": 0.0})


class Race(Match):
    """The seats add 1 or 2 in turn, and whoever reaches 6 wins."""

    def __init__(self, total):
        self.total, self.seat = total, 0

    def begin(self):
        shown = Dialogue("Add 1 or 2.").ask(f"The total is {self.total}.")
        return Step({self.seat: shown}, choices={self.seat: ["1", "2"]})

    def step(self, moves):
        ours, theirs = self.seat, 1 - self.seat
        if moves[ours] not in ("1", "2"):
            return Step(outcomes={ours: Outcome(score=-1, valid=False), theirs: Outcome(score=1)})
        self.total, self.seat = self.total + int(moves[ours]), theirs
        if self.total >= 6:
            return Step(outcomes={ours: Outcome(score=1), theirs: Outcome(score=-1)})
        return self.begin()


class RaceToSix(Game):
    seats: ClassVar[int] = 2
    closed: ClassVar[bool] = True

    def match(self, split, seed):
        return Race(random.Random(f"{split} {seed}").randrange(3))


def write_game(folder, name):
    """Return the path of a file that holds only this game."""
    (path := folder / f"{name.lower()}.py").write_text(f"from listing_games import {name}\n")
    return path
