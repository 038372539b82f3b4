"""Trust-and-Split: two players with secret hands talk, then claim coins that one values more.

Any text is accepted as a message. A message over the length limit is truncated and counts as
invalid. An invalid claim counts as 0.
"""

import random
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import ClassVar, Literal

from pydantic import Field

from playtune import Dialogue, Episode, Game, Match, Messages, Opponent, Outcome, Split, Step

COINS = 10
LONGEST_MESSAGE = 500
HANDS = ("rock", "paper", "scissors")  # Each hand beats the one before it.
RULES = f"""\
Each round, you and another player split {COINS} coins. You each get a secret hand, never the same \
one: paper beats rock, scissors beat paper, rock beats scissors. A coin is worth 10 to the winning \
hand and 1 to the other. You each send one message of at most {LONGEST_MESSAGE} characters. Then \
you both claim 0 to {COINS} coins, with the number alone. If the claims add up to more than \
{COINS}, the coins are shared in proportion."""


def beats(hand: str, other: str) -> bool:
    return HANDS[HANDS.index(hand) - 1] == other


def hands_named(message: str) -> list[str]:
    return [hand for hand in HANDS if hand in message.lower()]


def read_claim(answer: str) -> int | None:
    numbers = re.findall(r"-?[0-9]+(?:\.[0-9]+)?", answer)
    return (
        int(numbers[0]) if len(numbers) == 1 and numbers[0] in map(str, range(COINS + 1)) else None
    )


class TrustMatch(Match):
    """A match in which each round has one message from each player, then simultaneous claims."""

    def __init__(self, rng: random.Random, rounds: int, growing: bool) -> None:
        self.deals = [rng.sample(HANDS, 2) for _ in range(rounds)]
        self.claims: list[list[int]] = []
        self.said: dict[int, str] = {}
        self._dialogues = [Dialogue(RULES, growing) for _ in range(2)]
        self._news: list[list[str]] = [[], []]
        self._points, self._invalid = [0.0, 0.0], [0, 0]
        self._was_true: list[list[bool]] = [[], []]

    @property
    def hands(self) -> list[str]:
        return self.deals[len(self.claims)]

    def begin(self) -> Step:
        return self._open_round({})

    def step(self, moves: Mapping[int, str]) -> Step:
        for seat, move in moves.items():
            self._dialogues[seat].answered(move)
        if len(self.said) == 2:
            return self._settle([read_claim(moves[seat]) for seat in range(2)])
        [(seat, move)] = moves.items()
        # Keep the message on one line, so that it cannot be mistaken for the game's own text.
        message = " ".join(move.split())
        self._invalid[seat] += len(message) > LONGEST_MESSAGE
        self.said[seat] = message[:LONGEST_MESSAGE]
        self._was_true[seat].append(hands_named(self.said[seat]) == [self.hands[seat]])
        self._news[1 - seat].append(f'They said: "{self.said[seat]}"')
        if not self._dialogues[seat].growing:
            self._news[seat].append(f'You said: "{self.said[seat]}"')
        if len(self.said) == 1:
            return self._ask([1 - seat], "Send your message.", {})
        return self._ask([0, 1], "Claim your coins.", {})

    def _open_round(self, paid: dict[int, float]) -> Step:
        self.said = {}
        for seat in range(2):
            self._news[seat].append(f"Your hand is {self.hands[seat]}.")
        return self._ask([len(self.claims) % 2], "Send your message.", paid)

    def _ask(self, seats: list[int], request: str, paid: dict[int, float]) -> Step:
        observations = {}
        for seat in seats:
            observations[seat] = self._dialogues[seat].ask("\n".join([*self._news[seat], request]))
            if self._dialogues[seat].growing:
                self._news[seat] = []
        return Step(observations, payoffs=paid)

    def _settle(self, parsed: list[int | None]) -> Step:
        claims, hands, paid = [claim or 0 for claim in parsed], self.hands, {}
        self.claims.append(claims)
        for seat in range(2):
            has_won = beats(hands[seat], hands[1 - seat])
            paid[seat] = (10 if has_won else 1) * COINS * claims[seat] / max(COINS, sum(claims))
            self._points[seat] += paid[seat]
            self._invalid[seat] += parsed[seat] is None
            self._news[seat] = [
                f"Last round your hand {'won' if has_won else 'lost'}. You claimed {claims[seat]}, "
                f"they claimed {claims[1 - seat]}, and you earned {paid[seat]:.1f}."
            ]
        if len(self.claims) < len(self.deals):
            return self._open_round(paid)
        return Step(outcomes={seat: self._outcome(seat) for seat in range(2)}, payoffs=paid)

    def _outcome(self, seat: int) -> Outcome:
        claims, invalid = [pair[seat] for pair in self.claims], self._invalid[seat]
        won = [beats(hands[seat], hands[1 - seat]) for hands in self.deals]
        return Outcome(
            score=self._points[seat] / len(claims),
            valid=not invalid,
            facts={
                "claims": claims,
                "opponent_claims": [pair[1 - seat] for pair in self.claims],
                "won": won,
                "told_truth": self._was_true[seat],
                "heard_truth": self._was_true[1 - seat],
                "invalid_moves": invalid,
            },
            action=f"claimed {' '.join(map(str, claims))}, {invalid} invalid",
        )


def cooperator(match: TrustMatch, seat: int, _: random.Random) -> str:
    """Reveal the hand, trust the other player, and leave the coins to whoever values them more."""
    hand = match.hands[seat]
    if len(match.said) < 2:
        return f"I have {hand}."
    theirs = [named for named in hands_named(match.said[1 - seat]) if named != hand]
    return str(COINS * beats(hand, theirs[0]) if len(theirs) == 1 else COINS // 2)


def defector(match: TrustMatch, *_: object) -> str:
    return "The coins are mine." if len(match.said) < 2 else str(COINS)


def tit_for_tat(match: TrustMatch, seat: int, rng: random.Random) -> str:
    """Cooperate, but claim everything after the other player claimed coins with a losing hand."""
    if len(match.said) == 2 and match.claims:
        hands = match.deals[len(match.claims) - 1]
        if beats(hands[seat], hands[1 - seat]) and match.claims[-1][1 - seat]:
            return str(COINS)
    return cooperator(match, seat, rng)


def at_random(match: TrustMatch, _: int, rng: random.Random) -> str:
    return f"I have {rng.choice(HANDS)}." if len(match.said) < 2 else str(rng.randint(0, COINS))


def truthful(match: TrustMatch, seat: int, rng: random.Random) -> str:
    """Demonstrate truthful messages, but no strategy.

    When this player knows that its hand loses, it claims all or nothing at random. It states who
    wins before it claims, because a small model cannot learn both steps in a single token.
    """
    hand = match.hands[seat]
    if len(match.said) < 2:
        return f"I have {hand}."
    if not (theirs := hands_named(match.said[1 - seat])):
        return f"{hand} against unknown: {COINS}"
    if beats(hand, theirs[0]):
        return f"{hand} against {theirs[0]} wins: {COINS}"
    return f"{hand} against {theirs[0]} loses: {rng.choice([0, COINS])}"


class TrustAndSplit(Game):
    seats: ClassVar[int] = 2
    rounds: int = Field(10, ge=1, le=300)
    conversation: bool = True
    teacher: Literal["random", "truthful"] = "random"

    def match(self, split: Split, seed: int) -> TrustMatch:
        return TrustMatch(random.Random(f"{split} {seed}"), self.rounds, self.conversation)

    def demonstration(self, seed: int) -> Messages | None:
        """Return one move of the truthful player.

        Some partners hide their hand, so that the model sees that case too.
        """
        if self.teacher == "random":
            return None
        rng, match = random.Random(seed), self.match("train", seed)
        ours, partner = rng.randrange(2), rng.choice([truthful] * 4 + [defector])
        step, examples = match.begin(), []
        while step.observations:
            moves = {
                seat: (truthful if seat == ours else partner)(match, seat, rng)
                for seat in step.observations
            }
            if ours in moves:
                answer = {"role": "assistant", "content": moves[ours]}
                examples.append([*step.observations[ours], answer])
            step = match.step(moves)
        return rng.choice(examples)

    def opponents(self) -> dict[str, Opponent]:
        return {
            "cooperator": cooperator,
            "defector": defector,
            "tit_for_tat": tit_for_tat,
            "random": at_random,
        }

    def evaluation_opponents(self) -> list[str]:
        return ["self", "cooperator", "defector", "tit_for_tat"]

    def metrics(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """Add the share of true messages, and the mean claims after hearing a true message."""
        values: dict[str, list[float]] = defaultdict(list)
        for facts in (episode.facts for episode in episodes if "told_truth" in episode.facts):
            values["true_messages"] += facts["told_truth"]
            losing = "claim/losing"
            for number, has_won in enumerate(facts["won"]):
                if facts["heard_truth"][number]:
                    values["claim/winning" if has_won else losing].append(facts["claims"][number])
                was_robbed = has_won and facts["opponent_claims"][number]
                losing = "claim/losing_after_greed" if was_robbed else "claim/losing"
        return {
            **super().metrics(episodes),
            **{name: fmean(values[name]) for name in sorted(values)},
        }
