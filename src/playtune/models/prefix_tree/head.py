"""From hidden states to the log-probabilities of answers, without ever holding all the logits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from playtune.models.prefix_tree.projections import product
from playtune.models.prefix_tree.tree import PrefixTree
from playtune.models.samples import Sample

LOGITS_AT_ONCE = {"cpu": 2**23, "cuda": 2**27}
# Relative to the largest logit. Lower ones would give denormal numbers, which slow a CPU down.
_LOWEST_LOGIT = -60.0


def answer_logprobs(
    head: torch.Tensor,
    hidden: torch.Tensor,
    tree: PrefixTree,
    samples: Sequence[Sample],
    temperature: float,
) -> list[torch.Tensor]:
    """For each sample. `tree` is that of their inputs, and `hidden` belongs to its last nodes."""
    needed, positions = predictors(hidden, tree, samples).unique(return_inverse=True)
    targets = torch.tensor(
        [token for sample in samples for token in sample.answer], device=hidden.device
    )
    logprobs = token_logprobs(head, hidden[needed], positions, targets, temperature)
    return list(logprobs.split([len(sample.answer) for sample in samples]))


def predictors(hidden: torch.Tensor, tree: PrefixTree, samples: Sequence[Sample]) -> torch.Tensor:
    """For each answer token in turn, the index of the hidden state that predicts it."""
    paths = zip(samples, tree.paths, strict=True)
    nodes = torch.tensor(
        [node for sample, path in paths for node in path[len(sample.prompt) - 1 :]]
    )
    return nodes.to(hidden.device) - (len(tree) - len(hidden))


def token_logprobs(
    head: torch.Tensor,
    states: torch.Tensor,
    positions: torch.Tensor,
    targets: torch.Tensor,
    temperature: float,
) -> torch.Tensor:
    """Of each target, after the state at its position. The head must be frozen."""
    apply: Callable[..., torch.Tensor] = _TokenLogprobs.apply
    return apply(states.to(head.dtype), head, positions, targets, temperature, states.requires_grad)


class _TokenLogprobs(torch.autograd.Function):
    """A log-probability's gradient is its token's row of the head, less the expected row.

    The forward pass keeps only that expectation, so logits are neither stored nor computed twice.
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
            logits.sub_(largest).div_(temperature)
            [inside] = torch.where((first <= positions) & (positions < first + len(tile)))
            own = positions[inside] - first
            chosen = logits[own, targets[inside]]
            probs = logits.clamp_(min=_LOWEST_LOGIT).exp_().scatter_(1, favourite, 0)
            others = probs.sum(dim=1, keepdim=True)
            logprobs[inside] = chosen - others.log1p()[own, 0]
            first += len(tile)
            if needs_gradient:
                # Measured from the favourite's row, or 16 bits would lose a sure token's gradient.
                weights = probs.scatter_(1, favourite, -others).div_(1 + others)
                offsets.append(product(weights.to(head.dtype), head.T))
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
