"""What a model predicts along given answers, kept as hidden states until a loss needs them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from playtune.backends.base import Backend, Weights
from playtune.distilling.tiles import Predictions
from playtune.model.rows import Row


@dataclass(frozen=True)
class Reading:
    states: dict[int, torch.Tensor]
    """By the index of the row."""
    head: torch.Tensor

    def of(self, indices: Sequence[int], vocabulary: int | None = None) -> Predictions:
        return Predictions(torch.cat([self.states[i] for i in indices]), self.head[:vocabulary])


@torch.no_grad()
def read(backend: Backend, weights: Weights | None, rows: Sequence[Row]) -> Reading:
    backend.train_mode()
    states: dict[int, torch.Tensor] = {}
    with backend.using(weights):
        for indices, joined in backend.answer_states(rows):
            lengths = [len(rows[index].answer) for index in indices]
            states |= dict(zip(indices, joined.split(lengths), strict=True))
        # In full training the head is among the weights that are about to be swapped back.
        head = backend.head.detach().clone() if backend.head.requires_grad else backend.head
    return Reading(states, head)
