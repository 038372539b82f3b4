"""Token sequences merged where they start alike.

The model reads a tree as one flat sequence. If each token has its depth as its position and
attends to its ancestors alone, the result equals that of running every sequence by itself.
"""

from collections.abc import Sequence

import torch

from playtune.model.rows import Ids, common_length


class PrefixTree:
    """Nodes are numbered depth first, so a node's subtree is `range(node, ends[node])`."""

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
    """Whether `other` is `node` or one of its ancestors."""
    return (other <= node) & (node < ends[other])


def tree_size(sequences: Sequence[Ids]) -> int:
    # In sorted order, a sequence shares no more with any earlier one than with the last.
    ordered = sorted(sequences)
    return sum(map(len, ordered)) - sum(map(common_length, ordered, ordered[1:]))
