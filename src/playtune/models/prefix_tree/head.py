"""Computes answers' log-probabilities from hidden states, without holding all logits at once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from playtune.models.prefix_tree.projections import product
from playtune.models.samples import Sample

LOGITS_AT_ONCE = {"cpu": 2**23, "cuda": 2**27}
# This floor is relative to the largest logit. Lower logits would give denormal numbers, which slow
# a CPU down.
_LOWEST_LOGIT = -60.0


class Pass(NamedTuple):
    """The result of one forward pass."""

    indices: list[int]
    """The indices of the samples in this pass."""
    states: torch.Tensor
    """The hidden states that predict those samples' answers."""
    positions: torch.Tensor
    """The index into `states` for each answer token, in order."""

    def logprobs(
        self, head: torch.Tensor, samples: Sequence[Sample], temperature: float
    ) -> dict[int, torch.Tensor]:
        """Return the log-probabilities of the answers' tokens, by the index of their sample."""
        answers = [samples[index].answer for index in self.indices]
        targets = self.positions.new_tensor([token for answer in answers for token in answer])
        joined = token_logprobs(head, self.states, self.positions, targets, temperature)
        return dict(zip(self.indices, joined.split(list(map(len, answers))), strict=True))


def token_logprobs(
    head: torch.Tensor,
    states: torch.Tensor,
    positions: torch.Tensor,
    targets: torch.Tensor,
    temperature: float,
) -> torch.Tensor:
    """Return each target's log-probability, given the state at its position.

    The head must be frozen, because it gets no gradient.
    """
    apply: Callable[..., torch.Tensor] = _TokenLogprobs.apply
    return apply(states.to(head.dtype), head, positions, targets, temperature, states.requires_grad)


class _TokenLogprobs(torch.autograd.Function):
    """Token log-probabilities with a backward pass that needs no logits.

    The gradient of a log-probability is its token's row of the head, minus the expected row under
    the model's distribution. The forward pass keeps only that expectation, so logits are neither
    stored nor computed twice.
    """

    @staticmethod
    def forward(
        context: Any,
        states: torch.Tensor,
        head: torch.Tensor,
        positions: torch.Tensor,
        targets: torch.Tensor,
        temperature: float,
        needs_gradient: bool,
    ) -> torch.Tensor:
        logprobs = torch.empty(len(targets), device=states.device)
        favourites, offsets = [], []
        tiles = -(-len(states) * len(head) // LOGITS_AT_ONCE[states.device.type])
        first = 0
        for tile in states.tensor_split(min(tiles, len(states))):
            logits = product(tile, head).float()
            largest, favourite = logits.max(dim=1, keepdim=True)
            logits.sub_(largest)
            if temperature != 1:
                logits.div_(temperature)
            [inside] = torch.where((first <= positions) & (positions < first + len(tile)))
            tile_rows = positions[inside] - first
            chosen = logits[tile_rows, targets[inside]]
            probs = logits.clamp_(min=_LOWEST_LOGIT).exp_().scatter_(1, favourite, 0)
            others = probs.sum(dim=1, keepdim=True)
            logprobs[inside] = chosen - others.log1p()[tile_rows, 0]
            first += len(tile)
            if needs_gradient:
                # The expectation is stored as an offset from the likeliest token's row. Otherwise,
                # 16 bits would lose the gradient of a near-certain token.
                weights = probs.scatter_(1, favourite, -others).to(head.dtype)
                offsets.append(product(weights, head.T) / (1 + others))
                favourites.append(favourite[:, 0])
        if needs_gradient:
            saved = torch.cat(favourites), torch.cat(offsets)
            context.save_for_backward(head, positions, targets, *saved)
            context.temperature = temperature
        return logprobs

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        head, positions, targets, favourites, offsets = context.saved_tensors
        slopes = head[targets].float() - head[favourites[positions]] - offsets[positions]
        slopes *= gradient[:, None] / context.temperature
        total = slopes.new_zeros(offsets.shape).index_add_(0, positions, slopes)
        return total.to(head.dtype), None, None, None, None, None
