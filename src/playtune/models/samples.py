"""The types that samplers and losses exchange. They hold token ids, never text."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, count
from operator import ne
from typing import NamedTuple

Ids = tuple[int, ...]
Logprobs = tuple[float, ...]


@dataclass(frozen=True)
class Request:
    prompt: Ids
    seed: int


class Completion(NamedTuple):
    """A sampled answer. It is never empty, and it includes its stop token unless it was cut off."""

    ids: Ids
    logprobs: Logprobs
    """The sampler's log-probability of each token, at the sampling temperature."""


@dataclass(frozen=True)
class Sample:
    """A prompt and an answer to train on. The loss covers only the answer's tokens."""

    prompt: Ids
    answer: Ids
    advantage: float = 1.0
    sampler_logprobs: Logprobs = ()
    old_logprobs: Logprobs = ()
    """The trainer's log-probabilities before its first update on this rollout.

    Only later updates on the same rollout need them.
    """
    reference_logprobs: Logprobs = ()
    copies: int = 1
    """The number of identical samples merged into this one. `advantage` is their mean advantage."""

    @property
    def ids(self) -> Ids:
        return self.prompt + self.answer

    @property
    def inputs(self) -> Ids:
        """The tokens that the model must read to score the answer: all but the last."""
        return self.prompt + self.answer[:-1]


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))
