"""Splits a step's rows into forward passes that each fit the token budget."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from playtune.model.rows import Ids, Row, common_length
from playtune.sharing.tree import tree_size

# Fewer tokens than this cost less to compute again than to give a pass of their own.
SHORTEST_TRUNK = 32
# Each trunk holds a copy of the keys and values of those around it.
DEEPEST_NESTING = 4

Leaves = list[int]
"""The indices of the rows that one pass scores."""


@dataclass(frozen=True)
class Trunk:
    """A start of prompts that is computed once for several passes."""

    ids: Ids
    passes: list["Trunk | Leaves"]


def plan_passes(rows: Sequence[Row], budget: int) -> list[Trunk | Leaves]:
    """Only a trunk, or a row that is longer by itself, exceeds the budget."""
    return _plan(rows, _in_tree_order(rows), budget, known=0, levels=DEEPEST_NESTING)


def plan_whole_trees(rows: Sequence[Row], budget: int) -> list[Leaves]:
    """For a model that cannot attend to an earlier pass, so that each repeats its trunk."""
    return _pack(rows, [[index] for index in _in_tree_order(rows)], budget, known=0)


def _plan(
    rows: Sequence[Row], indices: Leaves, budget: int, known: int, levels: int
) -> list[Trunk | Leaves]:
    """The first `known` tokens of these rows lie in an enclosing trunk."""
    if not levels:
        return [*_pack(rows, [[index] for index in indices], budget, known)]
    trunks, small = [], []
    for family in _families(rows, indices, known):
        if len(family) > 1 and tree_size([rows[i].inputs for i in family]) - known > budget:
            length = min(_trunk_length(rows[a], rows[b]) for a, b in pairwise(family))
            inner = _plan(rows, family, budget, length, levels - 1)
            trunks.append(Trunk(rows[family[0]].prompt[:length], inner))
        else:
            small.append(family)
    return [*trunks, *_pack(rows, small, budget, known)]


def _families(rows: Sequence[Row], indices: Leaves, known: int) -> Iterator[Leaves]:
    """Runs of neighbours that share enough for a further trunk."""
    family = indices[:1]
    for previous, index in pairwise(indices):
        if _trunk_length(rows[previous], rows[index]) - known < SHORTEST_TRUNK:
            yield family
            family = []
        family.append(index)
    yield family


def _trunk_length(first: Row, second: Row) -> int:
    # A prompt's last token predicts the answer, so it belongs to the pass that takes the loss.
    return common_length(first.prompt[:-1], second.prompt[:-1])


def _pack(rows: Sequence[Row], families: list[Leaves], budget: int, known: int) -> list[Leaves]:
    passes: list[Leaves] = []
    size = 0
    for family in families:
        sequences = [rows[index].inputs for index in family]
        whole = tree_size(sequences)
        added = whole - common_length(rows[passes[-1][-1]].inputs, sequences[0]) if passes else 0
        if not passes or (added and size + added > budget):
            passes.append([])
            size, added = 0, whole - known
        passes[-1] += family
        size += added
    return passes


def _in_tree_order(rows: Sequence[Row]) -> Leaves:
    return sorted(range(len(rows)), key=lambda index: rows[index].inputs)
