"""Scores samples on a CPU, a pass at a time, with each trunk computed once."""

from collections.abc import Iterator, Sequence

import torch

from playtune.models.prefix_tree.attention import Stretch, attend, plan_blocks
from playtune.models.prefix_tree.head import answer_logprobs
from playtune.models.prefix_tree.network import Network
from playtune.models.prefix_tree.tree import Leaves, PrefixTree, Trunk, plan_passes
from playtune.models.samples import Sample

_Pass = tuple[Leaves, PrefixTree, torch.Tensor]
_Entries = Sequence[torch.Tensor]
"""Each layer's keys and values, by node."""


def score(
    network: Network, samples: Sequence[Sample], temperature: float, budget: int
) -> Iterator[dict[int, torch.Tensor]]:
    """For each pass, its answers' log-probabilities by the index of their sample."""
    for indices, tree, hidden in run_passes(network, samples, budget):
        own = [samples[index] for index in indices]
        logprobs = answer_logprobs(network.head, hidden, tree, own, temperature)
        yield dict(zip(indices, logprobs, strict=True))


def run_passes(network: Network, samples: Sequence[Sample], budget: int) -> Iterator[_Pass]:
    """For each pass: the indices of its samples, their tree, and its last nodes' hidden states.

    Backpropagate through each before asking for the next. A trunk collects the gradients of its
    passes, and takes its own backward pass after the last.
    """

    def visit(part: Trunk | Leaves, earlier: _Entries) -> Iterator[_Pass]:
        if not isinstance(part, Trunk):
            tree = PrefixTree([samples[index].inputs for index in part])
            yield part, tree, _run_tree(network, tree, earlier)[0]
            return
        computed = _run_tree(network, PrefixTree([part.ids]), earlier)[1]
        detached = [_detach(each) for each in computed]
        for inner in part.passes:
            yield from visit(inner, detached)
        if computed[0].requires_grad:
            torch.autograd.backward(computed, [each.grad for each in detached])

    for part in plan_passes(samples, budget):
        yield from visit(part, ())


def _run_tree(
    network: Network, tree: PrefixTree, earlier: _Entries
) -> tuple[torch.Tensor, _Entries]:
    """The hidden states of the nodes that follow the `earlier` ones, and the entries of all."""
    first = done = len(earlier[0]) if earlier else 0
    stretches, so_far = [], []
    for path in sorted(tree.paths):
        if (new := path[-1] + 1 - done) > 0:
            stretches.append(Stretch(path, len(path) - new))
            done += new
    blocks = plan_blocks(network, stretches)

    def attention(layer: int, queries: torch.Tensor, entries: torch.Tensor) -> torch.Tensor:
        so_far.append(torch.cat([earlier[layer], entries]) if earlier else entries)
        return attend(queries, so_far[-1], blocks)

    return network.as_it_is()(tree.tokens[first:], tree.depths[first:], attention), so_far


def _detach(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)
