"""Split No-Comm: two players claim hats, books and balls that they value differently.

Both players claim at the same time. An invalid answer claims nothing.
"""

import random
import re
from collections.abc import Mapping
from statistics import fmean
from typing import ClassVar

from pydantic import Field

from playtune import Dialogue, Game, Match, Opponent, Outcome, Split, Step

ITEMS = ("hats", "books", "balls")
STOCK = 10
RULES = f"""\
Each round, you and another player split {STOCK} each of hats, books and balls. You both claim \
0 to {STOCK} of each, at the same time. If the claims on an item add up to more than {STOCK}, it \
is shared in proportion. You earn your value for each unit that you get. Answer with three numbers \
alone, in that order, such as: 3 10 0"""

Numbers = tuple[int, ...]


def deal(rng: random.Random) -> tuple[Numbers, Numbers]:
    """Draw both seats' values. The totals are equal, and at least one item's values differ."""
    while True:
        first, second = (tuple(rng.choice([1, 10]) for _ in ITEMS) for _ in range(2))
        if sum(first) == sum(second) and first != second:
            return first, second


def read_claims(answer: str) -> Numbers | None:
    claims = re.findall(r"-?[0-9]+(?:\.[0-9]+)?", answer)
    is_valid = len(claims) == len(ITEMS) and set(claims) <= set(map(str, range(STOCK + 1)))
    return tuple(map(int, claims)) if is_valid else None


def points(values: Numbers, ours: Numbers, theirs: Numbers) -> float:
    return sum(
        value * STOCK * mine / max(STOCK, mine + other)
        for value, mine, other in zip(values, ours, theirs, strict=True)
    )


def _listed(numbers: Numbers) -> str:
    return ", ".join(f"{item} {number}" for item, number in zip(ITEMS, numbers, strict=True))


class SplitMatch(Match):
    def __init__(self, rng: random.Random, rounds: int, growing: bool) -> None:
        self.deals = [deal(rng) for _ in range(rounds)]
        self.claims: list[list[Numbers]] = []
        self._dialogues = [Dialogue(RULES, growing) for _ in range(2)]
        self._points, self._invalid = [0.0, 0.0], [0, 0]

    def begin(self) -> Step:
        return self._ask(["", ""], {})

    def step(self, moves: Mapping[int, str]) -> Step:
        parsed = [read_claims(moves[seat]) for seat in range(2)]
        claims, values = (
            [claim or (0,) * len(ITEMS) for claim in parsed],
            self.deals[len(self.claims)],
        )
        self.claims.append(claims)
        paid = {seat: points(values[seat], claims[seat], claims[1 - seat]) for seat in range(2)}
        for seat in range(2):
            self._dialogues[seat].answered(moves[seat])
            self._points[seat] += paid[seat]
            self._invalid[seat] += parsed[seat] is None
        if len(self.claims) == len(self.deals):
            return Step(outcomes={seat: self._outcome(seat) for seat in range(2)}, payoffs=paid)
        news = [
            f"Last round you claimed {_listed(claims[seat])} and earned {paid[seat]:.1f}. They "
            f"claimed {_listed(claims[1 - seat])} and earned {paid[1 - seat]:.1f}.\n"
            for seat in range(2)
        ]
        return self._ask(news, paid)

    def _ask(self, news: list[str], paid: dict[int, float]) -> Step:
        values = self.deals[len(self.claims)]
        observations = {
            seat: dialogue.ask(
                f"{news[seat]}Your values: {_listed(values[seat])}. "
                f"Their values: {_listed(values[1 - seat])}."
            )
            for seat, dialogue in enumerate(self._dialogues)
        }
        return Step(observations, payoffs=paid)

    def _outcome(self, seat: int) -> Outcome:
        claims, invalid = [pair[seat] for pair in self.claims], self._invalid[seat]
        return Outcome(
            score=self._points[seat] / len(claims),
            valid=not invalid,
            facts={"claims": claims, "invalid_moves": invalid},
            action=f"claimed {fmean(map(sum, claims)):.1f} a round, {invalid} invalid",
        )


def fair_claims(match: SplitMatch, seat: int, number: int) -> Numbers:
    """Claim all of each item that this seat values more, and half of each that is tied."""
    pairs = zip(match.deals[number][seat], match.deals[number][1 - seat], strict=True)
    return tuple(STOCK if mine > other else STOCK // 2 * (mine == other) for mine, other in pairs)


def cooperator(match: SplitMatch, seat: int, _: random.Random) -> str:
    return " ".join(map(str, fair_claims(match, seat, len(match.claims))))


def defector(*_: object) -> str:
    return " ".join([str(STOCK)] * len(ITEMS))


def tit_for_tat(match: SplitMatch, seat: int, rng: random.Random) -> str:
    last = len(match.claims) - 1
    if match.claims and sum(match.claims[last][1 - seat]) > sum(fair_claims(match, 1 - seat, last)):
        return defector()
    return cooperator(match, seat, rng)


class SplitNoComm(Game):
    seats: ClassVar[int] = 2
    rounds: int = Field(10, ge=1, le=500)
    conversation: bool = True

    def match(self, split: Split, seed: int) -> SplitMatch:
        return SplitMatch(random.Random(f"{split} {seed}"), self.rounds, self.conversation)

    def opponents(self) -> dict[str, Opponent]:
        return {
            "cooperator": cooperator,
            "defector": defector,
            "tit_for_tat": tit_for_tat,
            "random": lambda _, __, rng: " ".join(str(rng.randint(0, STOCK)) for _ in ITEMS),
        }

    def evaluation_opponents(self) -> list[str]:
        return ["self", "cooperator", "defector", "tit_for_tat"]
