"""Merges token sequences by their common prefixes, and splits them into passes within a budget.

The model reads a tree as one flat sequence. Each token has its depth as its position, and attends
only to itself and its ancestors. The result then equals that of running every sequence separately.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch

from playtune.models.samples import Ids, Sample, common_length

# Recomputing a shorter prefix costs less than giving it a pass of its own.
SHORTEST_TRUNK = 32
# Nesting is limited because each trunk copies the keys and values of the trunks that enclose it.
DEEPEST_NESTING = 4

Leaves = list[int]
"""The indices of the samples that one pass scores."""


class PrefixTree:
    """Token sequences merged by their common prefixes.

    Nodes are numbered depth first, so a node's subtree is `range(node, ends[node])`.
    """

    def __init__(self, sequences: Sequence[Ids]) -> None:
        tokens: list[int] = []
        depths: list[int] = []
        self.paths: list[list[int]] = [[] for _ in sequences]
        """The nodes of each sequence."""
        self.ends = torch.empty(tree_size(sequences), dtype=torch.long)
        previous: Ids = ()
        path: list[int] = []
        for index in sorted(range(len(sequences)), key=sequences.__getitem__):
            sequence = sequences[index]
            shared, first_new = common_length(previous, sequence), len(tokens)
            tokens += sequence[shared:]
            depths += range(shared, len(sequence))
            path = [*path[:shared], *range(first_new, len(tokens))]
            self.paths[index], self.ends[path], previous = path, len(tokens), sequence
        self.tokens, self.depths = torch.tensor(tokens), torch.tensor(depths)

    def __len__(self) -> int:
        return len(self.tokens)


def sees(node: torch.Tensor, other: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Tell whether `other` is `node` or one of its ancestors."""
    return (other <= node) & (node < ends[other])


def predictors(tree: PrefixTree, samples: Sequence[Sample]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the distinct nodes that predict the answers, and each answer token's index in them."""
    paths = zip(samples, tree.paths, strict=True)
    nodes = [node for sample, path in paths for node in path[len(sample.prompt) - 1 :]]
    return torch.unique(torch.tensor(nodes), return_inverse=True)  # type: ignore[no-any-return]


def tree_size(sequences: Sequence[Ids]) -> int:
    # In sorted order, a sequence shares its longest earlier prefix with the one just before it.
    ordered = sorted(sequences)
    return sum(map(len, ordered)) - sum(map(common_length, ordered, ordered[1:]))


@dataclass(frozen=True)
class Trunk:
    """A prefix that several passes' prompts share, and that is computed once for all of them."""

    ids: Ids
    passes: list["Trunk | Leaves"]


def plan_passes(samples: Sequence[Sample], budget: int) -> list[Trunk | Leaves]:
    """Split samples into passes of at most `budget` tokens, grouped under shared trunks.

    Only a trunk, or a single sample that is longer than the budget, can exceed it.
    """
    return _plan(samples, _in_tree_order(samples), budget, known=0, levels=DEEPEST_NESTING)


def plan_whole_trees(samples: Sequence[Sample], budget: int) -> list[Leaves]:
    """Split samples into passes that each recompute their shared prefix.

    Use this for a model that cannot attend to the keys and values of an earlier pass.
    """
    return _pack(samples, [[index] for index in _in_tree_order(samples)], budget, known=0)


def _plan(
    samples: Sequence[Sample], indices: Leaves, budget: int, known: int, levels: int
) -> list[Trunk | Leaves]:
    """Plan the passes of samples whose first `known` tokens are in an enclosing trunk."""
    if not levels:
        return [*_pack(samples, [[index] for index in indices], budget, known)]
    trunks, small = [], []
    for family in _families(samples, indices, known):
        if len(family) > 1 and tree_size([samples[i].inputs for i in family]) - known > budget:
            length = min(_trunk_length(samples[a], samples[b]) for a, b in pairwise(family))
            inner = _plan(samples, family, budget, length, levels - 1)
            trunks.append(Trunk(samples[family[0]].prompt[:length], inner))
        else:
            small.append(family)
    return [*trunks, *_pack(samples, small, budget, known)]


def _families(samples: Sequence[Sample], indices: Leaves, known: int) -> Iterator[Leaves]:
    """Yield runs of neighbouring samples that share a prefix long enough for another trunk."""
    family = indices[:1]
    for previous, index in pairwise(indices):
        if _trunk_length(samples[previous], samples[index]) - known < SHORTEST_TRUNK:
            yield family
            family = []
        family.append(index)
    yield family


def _trunk_length(first: Sample, second: Sample) -> int:
    # A prompt's last token predicts the answer, so it belongs to the pass that computes the loss.
    return common_length(first.prompt[:-1], second.prompt[:-1])


def _pack(
    samples: Sequence[Sample], families: list[Leaves], budget: int, known: int
) -> list[Leaves]:
    passes: list[Leaves] = []
    size = 0
    for family in families:
        sequences = [samples[index].inputs for index in family]
        whole = tree_size(sequences)
        added = whole - common_length(samples[passes[-1][-1]].inputs, sequences[0]) if passes else 0
        if not passes or (added and size + added > budget):
            passes.append([])
            size, added = 0, whole - known
        passes[-1] += family
        size += added
    return passes


def _in_tree_order(samples: Sequence[Sample]) -> Leaves:
    return sorted(range(len(samples)), key=lambda index: samples[index].inputs)
