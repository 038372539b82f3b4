"""How a stage has its rows scored."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from playtune.model.rows import Row
from playtune.training.loss import Objective

ByRow = dict[int, torch.Tensor]
"""The log-probabilities of answers, by the index of their row."""


class Part(NamedTuple):
    """What one forward pass adds to the step's loss."""

    loss: torch.Tensor
    logprobs: ByRow
    """Without a gradient. SFT may leave it empty."""


class Scorer(ABC):
    @abstractmethod
    def parts(self, objective: Objective, rows: Sequence[Row]) -> Iterator[Part]:
        """Backpropagate each before asking for the next, so that one is in memory at a time."""

    @abstractmethod
    def logprobs(self, objective: Objective, rows: Sequence[Row]) -> ByRow:
        """Without a gradient."""

    def carried(self) -> bool | None:
        """Whether it chose prefix trees, if it had to choose."""
        return None

    def take_up(self, passed: bool | None) -> None:  # noqa: B027
        """What `carried` gave, when a stage resumes."""


class TreeScorer(Scorer):
    """Takes playtune's own loss. Subclasses run the model on the rows' prefix tree."""

    @abstractmethod
    def passes(self, rows: Sequence[Row], temperature: float) -> Iterator[ByRow]: ...

    def parts(self, objective: Objective, rows: Sequence[Row]) -> Iterator[Part]:
        for scored in self.passes(rows, objective.temperature):
            loss = objective.loss([rows[index] for index in scored], list(scored.values()))
            yield Part(loss, {index: values.detach() for index, values in scored.items()})

    @torch.no_grad()
    def logprobs(self, objective: Objective, rows: Sequence[Row]) -> ByRow:
        passes = self.passes(rows, objective.temperature)
        return {index: values for scored in passes for index, values in scored.items()}
