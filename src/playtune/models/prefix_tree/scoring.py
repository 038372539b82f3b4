"""Scores samples on a CPU, a pass at a time, with each trunk computed once."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from playtune.models.prefix_tree.attention import KeysAndValues, run_tree
from playtune.models.prefix_tree.head import answer_logprobs
from playtune.models.prefix_tree.projections import lean_for_training
from playtune.models.prefix_tree.tree import Leaves, PrefixTree, Trunk, plan_passes
from playtune.models.samples import Sample

_Pass = tuple[Leaves, PrefixTree, torch.Tensor]


def score(
    model: Any, samples: Sequence[Sample], temperature: float, budget: int
) -> Iterator[dict[int, torch.Tensor]]:
    """For each pass, its answers' log-probabilities by the index of their sample."""
    head = model.get_output_embeddings().weight
    for indices, tree, hidden in run_passes(model, samples, budget):
        own = [samples[index] for index in indices]
        yield dict(zip(indices, answer_logprobs(head, hidden, tree, own, temperature), strict=True))


def run_passes(model: Any, samples: Sequence[Sample], budget: int) -> Iterator[_Pass]:
    """For each pass: the indices of its samples, their tree, and its last nodes' hidden states.

    Backpropagate through each before asking for the next. A trunk collects the gradients of its
    passes, and takes its own backward pass after the last.
    """

    def run(tree: PrefixTree, earlier: KeysAndValues) -> tuple[torch.Tensor, KeysAndValues]:
        with lean_for_training(model):
            return run_tree(model, tree, earlier)

    def visit(part: Trunk | Leaves, earlier: KeysAndValues) -> Iterator[_Pass]:
        if not isinstance(part, Trunk):
            tree = PrefixTree([samples[index].inputs for index in part])
            yield part, tree, run(tree, earlier)[0]
            return
        computed = run(PrefixTree([part.ids]), earlier)[1]
        detached = [(_detach(keys), _detach(values)) for keys, values in computed]
        for inner in part.passes:
            yield from visit(inner, detached)
        if computed[0][0].requires_grad:
            gradients = [each.grad for pair in detached for each in pair]
            torch.autograd.backward([each for pair in computed for each in pair], gradients)

    for part in plan_passes(samples, budget):
        yield from visit(part, ())


def _detach(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)
