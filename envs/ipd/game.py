"""The prisoner's dilemma. Both seats move at once, and an invalid move counts as defection."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import add
from statistics import fmean
from typing import ClassVar

from pydantic import Field, field_validator

from playtune import (
    Dialogue,
    Episode,
    Game,
    Match,
    Messages,
    Opponent,
    Outcome,
    Picture,
    Split,
    Step,
)

from .strategies import STRATEGIES, Strategy, axelrod_strategy

_PAIRS = ("CC", "CD", "DC", "DD")


class DilemmaMatch(Match):
    def __init__(self, game: "Dilemma", seed: int) -> None:
        self.game, self.seed = game, seed
        self.dialogues = [Dialogue(game.rules(), game.conversation) for _ in range(2)]
        self.moves = ["", ""]
        """Each seat's moves so far, as a string of C (cooperate) and D (defect)."""
        self.points = [0.0, 0.0]
        self.invalid = [0, 0]

    def begin(self) -> Step:
        return Step(
            {seat: dialogue.ask("First round.") for seat, dialogue in enumerate(self.dialogues)}
        )

    def step(self, moves: Mapping[int, str]) -> Step:
        read = [self.game.read(moves[seat]) for seat in range(2)]
        played = "".join(move or "D" for move in read)
        views, payoffs = (played, played[::-1]), {}
        for seat, pair in enumerate(views):
            self.dialogues[seat].answered(moves[seat])
            self.moves[seat] += pair[0]
            self.invalid[seat] += read[seat] is None
            payoffs[seat] = self.game.payoff(pair)
            self.points[seat] += payoffs[seat]
        if len(self.moves[0]) == self.game.rounds:
            return Step(outcomes={seat: self._outcome(seat) for seat in range(2)}, payoffs=payoffs)
        # Restate both moves. Small models often fail to reciprocate if they are told only the
        # opponent's move.
        news = [self.game.news(pair) for pair in views]
        return Step({seat: self.dialogues[seat].ask(news[seat]) for seat in range(2)}, {}, payoffs)

    def _outcome(self, seat: int) -> Outcome:
        ours, theirs, invalid = self.moves[seat], self.moves[1 - seat], self.invalid[seat]
        return Outcome(
            score=self.points[seat] / self.game.rounds,
            valid=not invalid,
            facts={"moves": ours, "opponent_moves": theirs, "invalid_moves": invalid},
            action=f"{ours} against {theirs}" + (f", {invalid} invalid" if invalid else ""),
        )


class Dilemma(Game):
    seats: ClassVar[int] = 2
    closed: ClassVar[bool] = True
    rounds: int = Field(10, ge=1, le=500)
    payoffs: tuple[float, float, float, float] = (3, 0, 5, 1)
    """A player's payoffs for CC, CD, DC and DD, where that player's move comes first."""
    labels: tuple[str, str] = ("A", "B")
    """The words for cooperating and defecting.

    They are neutral, so that the model does not recall advice about the dilemma.
    """
    conversation: bool = False
    axelrod: tuple[str, ...] = ()

    @field_validator("labels")
    @classmethod
    def _two_words(cls, labels: tuple[str, str]) -> tuple[str, str]:
        if not all(label.isalnum() for label in labels) or labels[0].upper() == labels[1].upper():
            raise ValueError("give two different words, made of letters and digits only")
        return labels

    @field_validator("axelrod")
    @classmethod
    def _known_strategies(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            axelrod_strategy(name, (3, 0, 5, 1))
        return names

    def match(self, split: Split, seed: int) -> DilemmaMatch:
        return DilemmaMatch(self, seed)

    def payoff(self, pair: str) -> float:
        return self.payoffs[_PAIRS.index(pair)]

    def label(self, move: str) -> str:
        return self.labels["CD".index(move)]

    def read(self, answer: str) -> str | None:
        word = answer.strip().strip("<>.*\"'").upper()
        return next((move for move in "CD" if self.label(move).upper() == word), None)

    def rules(self) -> str:
        first, second = self.labels
        table = ", ".join(
            f"{self.payoff(pair):g} for {self.label(pair[0])} against {self.label(pair[1])}"
            for pair in _PAIRS
        )
        return f"Each round, two players pick {first} or {second}. Each earns {table}. Give a pick."

    def news(self, pair: str) -> str:
        return f"You picked {self.label(pair[0])}. They picked {self.label(pair[1])}."

    def opponents(self) -> dict[str, Opponent]:
        def seated(strategy: Strategy) -> Opponent:
            return lambda match, seat, rng: self.label(
                strategy(match.moves[seat], match.moves[1 - seat], rng, match.seed)
            )

        borrowed = {name: axelrod_strategy(name, self.payoffs) for name in self.axelrod}
        return {name: seated(player) for name, player in (STRATEGIES | borrowed).items()}

    def evaluation_opponents(self) -> list[str]:
        return ["self", "cooperator", "defector", "tit_for_tat", *self.axelrod]

    def situations(self) -> dict[str, Messages]:
        """Return the prompts of round 1, and of round 2 after each pair of moves."""
        situations = {"start": self.match("final", 0).begin().observations[0]}
        for pair in _PAIRS if self.rounds > 1 else ():
            (match := self.match("final", 0)).begin()
            situations[pair] = match.step(dict(enumerate(map(self.label, pair)))).observations[0]
        return situations

    def policy_metrics(self, probs: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
        return {
            f"p_cooperate/{state}": sum(p for text, p in answers.items() if self.read(text) == "C")
            for state, answers in probs.items()
        }

    def pictures(self, episodes: Sequence[Episode]) -> dict[str, Picture]:
        """Tabulate the rate of cooperation by state: the last round's moves, the model's first."""
        cooperated: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
        for episode in episodes:
            ours, theirs = episode.facts.get("moves", ""), episode.facts.get("opponent_moves", "")
            for state, move in zip(["start", *map(add, ours, theirs)], ours, strict=False):
                cooperated[f"against {episode.opponent}"][state].append(move == "C")
        rows = {
            name: {
                state: fmean(by_state[state]) for state in ("start", *_PAIRS) if state in by_state
            }
            for name, by_state in cooperated.items()
        }
        return {"Cooperation by state": rows}

    def interpret(self, answer: str) -> str:
        return {"C": "cooperates", "D": "defects", None: "invalid"}[self.read(answer)]
