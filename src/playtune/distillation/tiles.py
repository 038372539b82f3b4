"""Keeps predictions as hidden states, and computes losses on one tile of positions at a time.

The logits over the whole vocabulary are therefore never in memory for all positions at once.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from playtune.models.backends.base import Backend
from playtune.models.prefix_tree.head import LOGITS_AT_ONCE
from playtune.models.prefix_tree.projections import product
from playtune.models.samples import Sample
from playtune.models.weights import Weights

_TABLES = 2  # A loss holds several tensors of a tile's size, so the tiles are made smaller.

TileLoss = Callable[[slice, torch.Tensor], torch.Tensor]
"""A function from a tile's positions and log-probabilities to its summed loss."""


@dataclass(frozen=True)
class Predictions:
    """A model's predictions at some positions: a hidden state for each, and the LM head."""

    states: torch.Tensor
    head: torch.Tensor

    def tiles(self) -> Iterator[slice]:
        size = max(LOGITS_AT_ONCE[self.head.device.type] // _TABLES // len(self.head), 1)
        return (slice(first, first + size) for first in range(0, len(self.states), size))

    @torch.no_grad()
    def logits(self, tile: slice) -> torch.Tensor:
        return product(self.states[tile].to(self.head.dtype), self.head).float()

    def logprobs(self, tile: slice) -> torch.Tensor:
        return self.logits(tile).log_softmax(dim=-1)


def tiled_loss(student: Predictions, tile_loss: TileLoss) -> torch.Tensor:
    apply: Callable[..., torch.Tensor] = _TiledLoss.apply
    return apply(student.states, student.head, tile_loss)


class _TiledLoss(torch.autograd.Function):
    """A loss that computes each tile's gradient in the forward pass, while its logits exist."""

    @staticmethod
    def forward(
        context: Any, states: torch.Tensor, head: torch.Tensor, tile_loss: TileLoss
    ) -> torch.Tensor:
        student, total = Predictions(states, head), torch.zeros((), device=states.device)
        states_grad = torch.empty_like(states, dtype=torch.float32)
        head_grad = torch.zeros_like(head, dtype=torch.float32) if head.requires_grad else None
        for tile in student.tiles():
            logits = student.logits(tile).requires_grad_()
            with torch.enable_grad():
                loss = tile_loss(tile, logits.log_softmax(dim=-1))
            [logits_grad] = torch.autograd.grad(loss, logits)
            total += loss
            states_grad[tile] = product(logits_grad.to(head.dtype), head.T)
            if head_grad is not None:
                head_grad.addmm_(logits_grad.T, states[tile].float())
        context.save_for_backward(states_grad, head_grad)
        return total

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        states_grad, head_grad = context.saved_tensors
        return states_grad * gradient, None if head_grad is None else head_grad * gradient, None


@dataclass(frozen=True)
class Reading:
    """A model's hidden states on the answers of some samples, and its LM head."""

    states: dict[int, torch.Tensor]
    """The hidden states of each sample's answer, by the sample's index."""
    head: torch.Tensor

    def of(self, indices: Sequence[int], vocabulary: int | None = None) -> Predictions:
        return Predictions(torch.cat([self.states[i] for i in indices]), self.head[:vocabulary])


@torch.no_grad()
def read(backend: Backend, weights: Weights | None, samples: Sequence[Sample]) -> Reading:
    backend.train_mode()
    with backend.using(weights):
        states = backend.reader.states_by_sample(samples)
        # In full training the head is among the weights that are about to be restored, so copy it.
        head = backend.head.detach().clone() if backend.head.requires_grad else backend.head
    return Reading(states, head)
