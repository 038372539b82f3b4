"""A one-turn game on a generated question. It scores 1 for full credit, and otherwise 0."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from pydantic import Field

from playtune import ConfigError, Game, Match, Messages, Outcome, Split, Step
from playtune.toolkit import OwnRandomness, TimedOut, derive_seed, time_limit, unknown

from .working import BY_EXACT_MATCH, CHOICES, RUN_THE_ANSWER, SIZES

_SIZE = 1_000_000
# Nearby seeds give the same questions, so a question's hash decides its split.
_SPLITS: tuple[Split, ...] = ("train", "train", "validation", "final")
_MOST_DRAWS = 200
_LONGEST, _SECONDS = 20_000, 5


@dataclass(frozen=True)
class Task(Match):
    game: "ReasoningGym"
    entry: Mapping[str, Any]

    def begin(self) -> Step:
        rules = [{"role": "system", "content": self.game.instruction}] * bool(self.game.instruction)
        return Step({0: [*rules, {"role": "user", "content": self.entry["question"]}]})

    def step(self, moves: Mapping[int, str]) -> Step:
        given = self.game.interpret(moves[0])
        credit = self._credit(given) if given else 0.0
        outcome = Outcome(
            score=float(credit >= 1),
            valid=bool(given),
            facts={"answer": given, "reference": self.entry["answer"], "partial_credit": credit},
            action=given[:200] or "invalid: no answer",
            unit=self.entry["question"],
            columns=self.entry,
        )
        return Step(outcomes={0: outcome})

    def _credit(self, given: str) -> float:
        if self.game.task in BY_EXACT_MATCH:
            return float(given.casefold().split() == self.entry["answer"].casefold().split())
        # Some scorers raise an error or hang on a malformed answer.
        with suppress(Exception, TimedOut), time_limit(_SECONDS):
            return float(_dataset(*self.game.key).score_answer(given, self.entry))
        return 0.0


class ReasoningGym(Game):
    task: str = "chain_sum"
    options: dict[str, Any] = Field(default_factory=dict)
    """The options of the reasoning-gym task, such as {"max_terms": 3}."""
    instruction: str = (
        "Work it out, then give the final answer alone between <answer> and </answer>."
    )

    def model_post_init(self, _: Any) -> None:
        if self.task in RUN_THE_ANSWER:
            raise ConfigError(
                f"reasoning-gym would run the model's answers to {self.task} as Python. Choose "
                "another task from `list`."
            )
        if self.task not in CHOICES:
            raise unknown("or unusable reasoning-gym task", self.task, CHOICES)
        _dataset(*self.key)

    @property
    def key(self) -> tuple[str, str]:
        return self.task, json.dumps(self.options)

    def match(self, split: Split, seed: int) -> Task:
        return Task(self, _entry(self.key, split, seed))

    def demonstration(self, seed: int) -> Messages | None:
        task = self.match("train", seed)
        if (answer := task.entry["answer"]) is None:
            return None
        reply = {"role": "assistant", "content": f"<answer>{answer}</answer>"}
        return [*task.begin().observations[0], reply]

    def interpret(self, answer: str) -> str:
        """Return the text in the last pair of `<answer>` tags, or else the whole answer."""
        before, closing, _ = answer.rpartition("</answer>")
        return (before if closing else answer).rpartition("<answer>")[2].strip()[:_LONGEST]

    def best_score(self) -> float:
        return 1.0


@lru_cache
def _dataset(task: str, options: str) -> Any:
    try:
        import reasoning_gym
    except ImportError:
        raise ImportError('reasoning-gym is missing. Run: pip install ".[reasoning-gym]"') from None
    try:
        return reasoning_gym.create_dataset(
            task, size=SIZES.get(task, _SIZE), seed=0, **json.loads(options)
        )
    except (AssertionError, TypeError, ValueError) as error:
        known = vars(reasoning_gym.factory.DATASETS[task][1]()).keys() - {"seed", "size"}
        raise ConfigError(
            f"game.options are invalid for {task}: {error}. "
            f"It has these options: {', '.join(sorted(known))}."
        ) from None


@lru_cache(maxsize=8192)
def _entry(key: tuple[str, str], split: Split, seed: int) -> Mapping[str, Any]:
    dataset = _dataset(*key)
    for draw in range(_MOST_DRAWS):
        with OwnRandomness(split, seed, draw).in_use():
            entry: Mapping[str, Any] = dataset[derive_seed(split, seed, draw) % len(dataset)]
        if _SPLITS[derive_seed(entry["question"]) % len(_SPLITS)] == split:
            return entry
    raise ConfigError(
        f"{key[0]} has too few different questions to hold some out. "
        "Set game.options so that it generates more"
    )
