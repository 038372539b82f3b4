"""The types that define a game. Games are seeded, and take and return text."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict

Split = Literal["train", "validation", "final"]
Messages = list[dict[str, str]]
Opponent = Callable[[Any, int, random.Random], str]
"""A scripted player. It takes the match, its seat and a random generator, and returns a move."""
Picture = Mapping[str, Mapping[str, float]]
"""A table of shares from 0 to 1, by row and then column."""
SELF = "self"
RANDOM, EXPERT = "random", "expert"  # playtune gives these opponents a special meaning
MOST_SEATS = 16
MOST_TURNS = 1000  # of one seat in a match
MOST_CHOICES = 4096
PROMPT, ENVIRONMENT = "prompt", "environments"  # keys in `Outcome.columns`


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The result of a finished match for one seat."""

    score: float
    """The game's own fixed measure of success. Higher is better, and evaluation uses only this."""
    valid: bool = True
    facts: Mapping[str, Any] = field(default_factory=dict)
    action: str = ""
    """The move as the game understood it, or the reason why it was invalid."""
    unit: str | None = None
    """A key for related matches, such as those that share a headline or a secret.

    Evaluation counts matches with the same unit as one piece of evidence.
    """
    columns: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """The keyword arguments for a TRL-style reward. They are not stored."""
    game: str | None = None
    """The name of the game in a mixture that the match belongs to."""


@dataclass(frozen=True)
class Step:
    """The observations of the seats that move next, or the outcomes once the match is over."""

    observations: Mapping[int, Messages] = field(default_factory=dict)
    outcomes: Mapping[int, Outcome] = field(default_factory=dict)
    payoffs: Mapping[int, float] = field(default_factory=dict)
    """Points by seat, which end a round. A move can be credited with the payoffs that follow it."""
    choices: Mapping[int, Sequence[str]] = field(default_factory=dict)
    """The legal moves of each seat that moves next, if the game can list them."""


@dataclass(frozen=True)
class LegalMoves:
    """The legal moves that a model chose from, with their tokens and log-probabilities."""

    texts: tuple[str, ...]
    context_ids: tuple[int, ...]
    """The prompt, and any reasoning that the model wrote before it chose."""
    answer_ids: tuple[tuple[int, ...], ...]
    logprobs: tuple[float, ...]
    """The log-probability of each whole answer and its end token, before renormalisation."""
    chosen: int


@dataclass(frozen=True)
class Turn:
    """One prompt and its answer. The ids are the model's tokens, so a script's turn has none."""

    messages: Messages
    text: str
    prompt_ids: tuple[int, ...] = ()
    answer_ids: tuple[int, ...] = ()
    truncated: bool = False
    sampler_logprobs: tuple[float, ...] = ()
    round: int = 0
    conclusion: str | None = None
    """The text after the reasoning, if the model is in thinking mode."""
    step: int = 0
    """The number of steps that the match had taken. Simultaneous moves have the same number."""
    legal: LegalMoves | None = field(default=None, repr=False)
    """The legal moves that the model chose from, or None if it generated the answer freely."""

    @property
    def move(self) -> str:
        """Return the text that the game receives: the answer without its reasoning."""
        return self.text if self.conclusion is None else self.conclusion


@dataclass(frozen=True, kw_only=True)
class Episode(Outcome):
    """One seat's whole match."""

    split: Split
    seed: int
    seat: int
    turns: tuple[Turn, ...]
    payoffs: tuple[float, ...] = ()
    """The seat's payoff in each round, if the game has rounds."""
    opponent: str | None = None
    outgrown: bool = False
    """Whether the match was ended because a prompt no longer fitted the context."""

    @property
    def text(self) -> str:
        """Return the last answer."""
        return self.turns[-1].text if self.turns else ""

    @property
    def move(self) -> str:
        """Return the last answer without its reasoning, or "" if the reasoning never ended."""
        return self.turns[-1].move if self.turns else ""

    @property
    def cut_off(self) -> bool:
        """Tell whether an answer reached `max_answer_tokens` without ending."""
        return any(turn.truncated for turn in self.turns)


def episode_copy(episode: Episode) -> Episode:
    """Return a copy that users' code may change. Token ids are immutable, so they are shared."""
    turns = tuple(
        replace(turn, messages=[dict(message) for message in turn.messages])
        for turn in episode.turns
    )
    facts, columns = deepcopy((episode.facts, episode.columns))
    return replace(episode, facts=facts, columns=columns, turns=turns)


class Match(ABC):
    """A single play of a game, from its first move to its end.

    `begin` and `step` may be `async`, so that matches that wait for a server do so concurrently.
    """

    @abstractmethod
    def begin(self) -> Step: ...

    @abstractmethod
    def step(self, moves: Mapping[int, str]) -> Step:
        """Apply one move from each seat that the last step gave an observation."""

    def abandon(self, seat: int) -> Step | None:
        """Return the final step of a match that has grown too long for this seat.

        If this returns None, the match is invalid and every seat scores 0.
        """
        return None

    def copy(self, rng: random.Random) -> "Match | None":
        """Return a copy for a playout. The copy must take all later randomness from `rng`.

        If this returns None, a playout recreates the match from its seed and replays its moves.
        """
        return None


@dataclass(frozen=True)
class Control:
    """A baseline to beat on the final games: a script, or the model on an altered game."""

    name: str
    script: Callable[[Messages], str] | None = None
    game: "Game | None" = None
    required: bool = True
    """Whether the verdict `improved` needs the gain over it to have an interval above zero."""


class Game(BaseModel, ABC):
    """A game's rules.

    The fields of a subclass are its options, which `--set game.NAME=VALUE` changes.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")
    seats: ClassVar[int] = 1
    closed: ClassVar[bool] = False
    """Whether training may cover every situation, so that memorising them is the skill."""
    perfect_information: ClassVar[bool | None] = None
    """Whether the seats move in turn and see everything. If None, random play decides this."""

    @abstractmethod
    def match(self, split: Split, seed: int) -> Match:
        """Return a new match.

        The same split and seed must always give the same match, and splits must share no match.
        """

    def demonstration(self, seed: int) -> Messages | None:
        """Return a teacher's conversation on a training match, for SFT without a trace file."""
        return None

    def opponents(self) -> Mapping[str, Opponent]:
        """Return the scripted opponents by name.

        The one called `random` is also the teacher, if `demonstration` returns None.
        """
        return {}

    def evaluation_opponents(self) -> Sequence[str]:
        """Name the opponents for evaluation. `self` means that the model takes the other seats."""
        return list(self.opponents())

    def metric_opponents(self) -> Sequence[str]:
        """Name further opponents for the final games. Only `metrics` gets those episodes."""
        return ()

    def best_score(self) -> float | None:
        """Return the highest possible score, if any. It tells a solved game from a stuck run."""
        return None

    def files(self) -> Sequence[Path]:
        """Return the data files that the game reads. A run cannot resume if one has changed."""
        return ()

    def remarks(self) -> Sequence[str]:
        """Return lines to print when a run starts."""
        return ()

    def controls(self) -> Sequence[Control]:
        return ()

    def metrics(self, episodes: Sequence[Episode]) -> Mapping[str, float]:
        """Return the game's own evaluation metrics. The default is the mean score by opponent."""
        scores: dict[str, list[float]] = {}
        for episode in episodes:
            if episode.opponent:
                name = "self_play" if episode.opponent == SELF else f"vs_{episode.opponent}"
                scores.setdefault(name, []).append(episode.score)
        return {name: fmean(values) for name, values in scores.items()}

    def situations(self) -> Mapping[str, Messages]:
        """Return named prompts on which each evaluation measures the probabilities of answers."""
        return {}

    def policy_metrics(self, probs: Mapping[str, Mapping[str, float]]) -> Mapping[str, float]:
        """Return further metrics from `probs`, the answers' probabilities in each situation."""
        return {}

    def pictures(self, episodes: Sequence[Episode]) -> Mapping[str, Picture]:
        """Return pictures by title.

        The report shows each one for the final games, before and after training.
        """
        return {}

    def pose(self, text: str) -> Messages:
        """Return the prompt for the `ask` command.

        By default, it is a match's first prompt with `text` as its last message.
        """
        opening = next(iter(self.match("final", 0).begin().observations.values()))
        return [*opening[:-1], {"role": "user", "content": text}]

    def interpret(self, answer: str) -> str:
        """Describe in words the action in an answer to a prompt from `pose`."""
        return ""


@dataclass
class Dialogue:
    """The messages that one seat is shown: a growing conversation, or each observation alone.

    With `growing=False`, equal observations give equal prompts, which are computed only once.
    """

    rules: str
    growing: bool = True
    _history: Messages = field(default_factory=list, init=False)

    def ask(self, observation: str) -> Messages:
        """Return the messages for this seat's next move."""
        earlier = self._history if self.growing else []
        self._history = [*earlier, {"role": "user", "content": inert(observation)}]
        return [{"role": "system", "content": self.rules}, *self._history]

    def answered(self, move: str) -> None:
        self._history = [*self._history, {"role": "assistant", "content": inert(move)}]


def inert(text: str) -> str:
    """Escape `<|`, so that a player who writes `<|im_start|>` cannot open a turn in a prompt."""
    return text.replace("<|", "< |")
