"""Scores samples on a CPU, one pass at a time. Each trunk (shared prefix) is computed once."""

from collections.abc import Iterator, Sequence

import torch

from playtune.models.prefix_tree.activations import Activations, Memo
from playtune.models.prefix_tree.attention import Stretch, attend, plan_blocks
from playtune.models.prefix_tree.head import Pass
from playtune.models.prefix_tree.network import Network
from playtune.models.prefix_tree.tree import Leaves, PrefixTree, Trunk, plan_passes, predictors
from playtune.models.samples import Sample

_Entries = Sequence[torch.Tensor]
"""Each layer's keys and values, by node."""


def run_passes(
    network: Network, samples: Sequence[Sample], budget: int, activations: Activations
) -> Iterator[Pass]:
    """Yield the samples' forward passes. Backpropagate through each before asking for the next.

    A trunk accumulates the gradients of the passes that share it. Its own backward pass runs after
    the last of them.
    """

    def visit(part: Trunk | Leaves, earlier: _Entries) -> Iterator[Pass]:
        if not isinstance(part, Trunk):
            batch = [samples[index] for index in part]
            tree = PrefixTree([sample.inputs for sample in batch])
            wanted, positions = predictors(tree, batch)
            yield Pass(part, _run_tree(network, tree, earlier, wanted, activations)[0], positions)
            return
        computed = _run_tree(
            network, PrefixTree([part.ids]), earlier, torch.arange(0), activations
        )[1]
        detached = [_detach(entries) for entries in computed]
        for inner in part.passes:
            yield from visit(inner, detached)
        if computed[0].requires_grad:
            torch.autograd.backward(computed, [entries.grad for entries in detached])

    for part in plan_passes(samples, budget):
        yield from visit(part, ())


def _run_tree(
    network: Network,
    tree: PrefixTree,
    earlier: _Entries,
    wanted: torch.Tensor,
    activations: Activations,
) -> tuple[torch.Tensor, _Entries]:
    """Run the nodes after the `earlier` ones. Return the `wanted` states and all the entries."""
    first = done = len(earlier[0]) if earlier else 0
    stretches, so_far = [], []
    for path in sorted(tree.paths):
        if (new := path[-1] + 1 - done) > 0:
            stretches.append(Stretch(path, len(path) - new))
            done += new
    blocks = plan_blocks(network, stretches)

    def attention(
        layer: int, queries: torch.Tensor, entries: torch.Tensor, memo: Memo
    ) -> torch.Tensor:
        so_far.append(torch.cat([earlier[layer], entries]) if earlier else entries)
        return attend(queries, so_far[-1], blocks, memo)

    tokens, depths = tree.tokens[first:], tree.depths[first:]
    memo = activations.reader(activations.rows_of(tree)[first:])
    return network.with_current_weights()(tokens, depths, attention, memo, wanted - first), so_far


def _detach(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)
