"""The vocabulary of games: seeded, text in and text out."""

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
"""A scripted player: from the game's own match, its seat and a generator to a move."""
Picture = Mapping[str, Mapping[str, float]]
"""A table of shares from 0 to 1, by row and then column."""
SELF = "self"
RANDOM, EXPERT = "random", "expert"  # opponents that playtune has a use for
MOST_SEATS = 16
MOST_TURNS = 1000  # of one seat in a match
MOST_CHOICES = 4096
PROMPT, ENVIRONMENT = "prompt", "environments"  # among an outcome's columns


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How a finished match went for one seat."""

    score: float
    """The game's own fixed measure, higher being better. Evaluation uses only this."""
    valid: bool = True
    facts: Mapping[str, Any] = field(default_factory=dict)
    action: str = ""
    """The move as the game understood it, or why it was refused."""
    unit: str | None = None
    """Matches with one unit are the same game, as when they share a headline or a secret."""
    columns: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """What a reward in TRL's style gets by keyword. They are not stored."""
    game: str | None = None
    """Which of a mixture's games it was."""


@dataclass(frozen=True)
class Step:
    """What the seats that must move now see or, when the match is over, how each one did."""

    observations: Mapping[int, Messages] = field(default_factory=dict)
    outcomes: Mapping[int, Outcome] = field(default_factory=dict)
    payoffs: Mapping[int, float] = field(default_factory=dict)
    """Points by seat, which end a round. A move can then be credited with what follows it."""
    choices: Mapping[int, Sequence[str]] = field(default_factory=dict)
    """The legal answers of each seat that moves now, if the game can list them."""


@dataclass(frozen=True)
class LegalMoves:
    """The answers that a model chose among, and how it read each one."""

    texts: tuple[str, ...]
    context_ids: tuple[int, ...]
    """The prompt, and any reasoning that the model wrote before it chose."""
    answer_ids: tuple[tuple[int, ...], ...]
    logprobs: tuple[float, ...]
    """Of each whole answer with its end token, before they are renormalised."""
    chosen: int


@dataclass(frozen=True)
class Turn:
    """One decision. The ids are those that the model saw and sampled; a script has none."""

    messages: Messages
    text: str
    prompt_ids: tuple[int, ...] = ()
    answer_ids: tuple[int, ...] = ()
    truncated: bool = False
    sampler_logprobs: tuple[float, ...] = ()
    round: int = 0
    conclusion: str | None = None
    """Where the model thinks, the part of the text that follows the reasoning."""
    step: int = 0
    """How many steps its match had taken. Seats that move at once share the number."""
    legal: LegalMoves | None = field(default=None, repr=False)
    """It is None for an answer that was decoded freely."""

    @property
    def move(self) -> str:
        """What the game gets."""
        return self.text if self.conclusion is None else self.conclusion


@dataclass(frozen=True, kw_only=True)
class Episode(Outcome):
    """One seat's whole match."""

    split: Split
    seed: int
    seat: int
    turns: tuple[Turn, ...]
    payoffs: tuple[float, ...] = ()
    """One for each round, if the game has rounds."""
    opponent: str | None = None
    outgrown: bool = False
    """Whether the match was ended because a prompt no longer fitted the context."""

    @property
    def text(self) -> str:
        """The last answer."""
        return self.turns[-1].text if self.turns else ""

    @property
    def move(self) -> str:
        """The last answer without its reasoning. It is empty if the reasoning never ended."""
        return self.turns[-1].move if self.turns else ""

    @property
    def cut_off(self) -> bool:
        """Whether an answer ran to `max_answer_tokens` without ending."""
        return any(turn.truncated for turn in self.turns)


def episode_copy(episode: Episode) -> Episode:
    """One that users' code may alter at will. Token ids cannot be altered, so they are shared."""
    turns = tuple(
        replace(turn, messages=[dict(each) for each in turn.messages]) for turn in episode.turns
    )
    facts, columns = deepcopy((episode.facts, episode.columns))
    return replace(episode, facts=facts, columns=columns, turns=turns)


class Match(ABC):
    """One playing of a game."""

    @abstractmethod
    def begin(self) -> Step: ...

    @abstractmethod
    def step(self, moves: Mapping[int, str]) -> Step:
        """Takes a move from each seat that the last step gave an observation."""

    def abandon(self, seat: int) -> Step | None:
        """Return the end of a match that has grown too long for this seat.

        None means that it is invalid, at 0 for all.
        """
        return None

    def copy(self, rng: random.Random) -> "Match | None":
        """Return a copy for a playout, which draws any later luck from `rng`.

        Without one, a playout deals the match's seed again and repeats its moves.
        """
        return None


@dataclass(frozen=True)
class Control:
    """Something to beat on the final games: a script, or the model on an altered game."""

    name: str
    script: Callable[[Messages], str] | None = None
    game: "Game | None" = None
    required: bool = True
    """Whether the verdict `improved` needs an interval above zero against it."""


class Game(BaseModel, ABC):
    """The rules. Fields of a subclass are its options, which `--set game.NAME=VALUE` changes."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    seats: ClassVar[int] = 1
    closed: ClassVar[bool] = False
    """Whether training may meet all of its situations, so that knowing them is the skill."""
    perfect_information: ClassVar[bool | None] = None
    """Whether the seats move in turn and see everything. By default, random play is to show it."""

    @abstractmethod
    def match(self, split: Split, seed: int) -> Match:
        """The same split and seed always give the same match; splits share none."""

    def demonstration(self, seed: int) -> Messages | None:
        """A teacher's conversation on a training match, for SFT without a trace file."""
        return None

    def opponents(self) -> Mapping[str, Opponent]:
        """By name. The one called `random` is also the teacher, if `demonstration` gives none."""
        return {}

    def evaluation_opponents(self) -> Sequence[str]:
        """Who the model meets in evaluation. `self` is the model in the other seats."""
        return list(self.opponents())

    def metric_opponents(self) -> Sequence[str]:
        """Name further opponents for the final games. Only `metrics` gets those episodes."""
        return ()

    def best_score(self) -> float | None:
        """The score that nothing can beat, if there is one. It tells solved from stuck."""
        return None

    def files(self) -> Sequence[Path]:
        """Data that the game reads. A run cannot be resumed once one has changed."""
        return ()

    def remarks(self) -> Sequence[str]:
        """Lines to print when a run starts."""
        return ()

    def controls(self) -> Sequence[Control]:
        return ()

    def metrics(self, episodes: Sequence[Episode]) -> Mapping[str, float]:
        """The game's own numbers about an evaluation. By default, the score by opponent."""
        scores: dict[str, list[float]] = {}
        for each in episodes:
            if each.opponent:
                name = "self_play" if each.opponent == SELF else f"vs_{each.opponent}"
                scores.setdefault(name, []).append(each.score)
        return {name: fmean(own) for name, own in scores.items()}

    def situations(self) -> Mapping[str, Messages]:
        """Prompts in which each evaluation measures the probabilities of the model's answers."""
        return {}

    def policy_metrics(self, odds: Mapping[str, Mapping[str, float]]) -> Mapping[str, float]:
        """Further numbers, from the probability of each answer in each of the `situations`."""
        return {}

    def pictures(self, episodes: Sequence[Episode]) -> Mapping[str, Picture]:
        """By title. The report shows each for the final games before and after training."""
        return {}

    def pose(self, text: str) -> Messages:
        """A prompt for `ask`. By default, a match's first one with `text` as its last message."""
        opening = next(iter(self.match("final", 0).begin().observations.values()))
        return [*opening[:-1], {"role": "user", "content": text}]

    def interpret(self, answer: str) -> str:
        """The action in an answer to `pose`, in words."""
        return ""


@dataclass
class Dialogue:
    """What one seat is shown: a conversation that grows, or each observation by itself.

    Without `growing`, equal observations make equal prompts, which are computed only once.
    """

    rules: str
    growing: bool = True
    _history: Messages = field(default_factory=list, init=False)

    def ask(self, observation: str) -> Messages:
        """The messages for this seat's next move."""
        earlier = self._history if self.growing else []
        self._history = [*earlier, {"role": "user", "content": inert(observation)}]
        return [{"role": "system", "content": self.rules}, *self._history]

    def answered(self, move: str) -> None:
        self._history = [*self._history, {"role": "assistant", "content": inert(move)}]


def inert(text: str) -> str:
    """A player who writes `<|im_start|>` must not open a turn in anyone's prompt."""
    return text.replace("<|", "< |")
