"""Token sequences merged where they start alike, so that each distinct token is computed once.

The model sees the tree as one flat sequence. Position ids and a mask that shows each token only
its ancestors make the result equal to running every sequence alone.
"""

from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from playtune.model.rows import Row

ROOT = -1


class PrefixTree:
    def __init__(self) -> None:
        self._nodes: dict[tuple[int, int], int] = {}
        self._tokens: list[int] = []
        # For each node, the nodes from the root down to it.
        self._lineages: dict[int, NDArray[np.int32]] = {ROOT: np.empty(0, np.int32)}

    def __len__(self) -> int:
        return len(self._tokens)

    def add(self, tokens: Iterable[int]) -> list[int]:
        """The nodes of a sequence, made where they are missing."""
        nodes = [ROOT]
        for token in tokens:
            if (nodes[-1], token) not in self._nodes:
                self._nodes[nodes[-1], token] = self.sprout(token, nodes[-1])
            nodes.append(self._nodes[nodes[-1], token])
        return nodes[1:]

    def sprout(self, token: int, parent: int) -> int:
        """A new node, whether or not `parent` has one like it."""
        node = len(self)
        self._tokens.append(token)
        self._lineages[node] = np.append(self._lineages[parent], np.int32(node))
        return node

    def logits(self, model: Any, nodes: Sequence[int], cache: Any = None) -> torch.Tensor:
        """What follows each of `nodes`. Runs every node that `cache` does not hold yet."""
        first = cache.get_seq_length() if cache is not None else 0
        lineages = [self._lineages[node] for node in range(first, len(self))]
        visible = np.zeros((len(lineages), len(self)), dtype=bool)
        for row, lineage in zip(visible, lineages, strict=True):
            row[lineage] = True
        output = model(
            input_ids=torch.tensor([self._tokens[first:]]),
            position_ids=torch.tensor([[len(lineage) - 1 for lineage in lineages]]),
            attention_mask=torch.from_numpy(visible)[None, None],
            past_key_values=cache,
            use_cache=cache is not None,
            logits_to_keep=torch.tensor(nodes) - first,
        )
        logits: torch.Tensor = output.logits[0].float()
        return logits


def answer_logprobs(model: Any, rows: Sequence[Row], temperature: float) -> list[torch.Tensor]:
    """The log-probability of each answer token, row by row, from one pass over their tree."""
    tree = PrefixTree()
    predictors = [node for row in rows for node in tree.add(row.ids[:-1])[len(row.prompt) - 1 :]]
    distinct, index = torch.tensor(predictors).unique(return_inverse=True)
    logprobs = (tree.logits(model, distinct.tolist()) / temperature).log_softmax(dim=-1)
    targets = torch.tensor([token for row in rows for token in row.answer])
    return list(logprobs[index, targets].split([len(row.answer) for row in rows]))


def split_into_trees(sequences: Sequence[Sequence[int]], budget: int) -> list[list[int]]:
    """Indices of the sequences, in groups whose trees have at most `budget` nodes.

    A sequence longer than that gets a tree of its own.
    """
    groups: list[list[int]] = []
    size = 0
    previous: Sequence[int] = ()
    # In sorted order, a sequence shares no more with any earlier one than with the last.
    for index in sorted(range(len(sequences)), key=lambda index: tuple(sequences[index])):
        sequence = sequences[index]
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(previous, sequence, strict=False))
        added = len(sequence) - len(list(shared))
        if not groups or (added and size + added > budget):
            groups.append([])
            size, added = 0, len(sequence)
        groups[-1].append(index)
        size, previous = size + added, sequence
    return groups
