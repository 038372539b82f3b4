"""Prefix trees and their passes, against sets of prefixes."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import prefixes
from playtune.models.prefix_tree.tree import (
    DEEPEST_NESTING,
    SHORTEST_TRUNK,
    PrefixTree,
    Trunk,
    plan_passes,
    plan_whole_trees,
    sees,
    tree_size,
)
from playtune.models.samples import Sample

seeded = settings(derandomize=True, deadline=None)
short = st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple)
# Long runs of one token, so that prompts share enough for trunks within trunks.
long = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 20, 40])), min_size=1, max_size=4)
prompts = long.map(lambda runs: sum(((token,) * length for token, length in runs), ()))
rows = st.lists(st.builds(Sample, prompts, short), min_size=1, max_size=20)


@seeded
@given(st.lists(short, min_size=1, max_size=12))
def test_a_tree_has_a_node_for_each_prefix_and_a_node_sees_its_own_prefixes(sequences):
    tree = PrefixTree(sequences)
    spelled = {
        node: sequence[: depth + 1]
        for sequence, path in zip(sequences, tree.paths, strict=True)
        for depth, node in enumerate(path)
    }
    assert sorted(spelled.values()) == sorted(prefixes(sequences))
    assert len(tree) == tree_size(sequences) == len(spelled)
    nodes = torch.arange(len(tree))
    mask = sees(nodes[:, None], nodes, tree.ends)
    for node, prefix in spelled.items():
        assert (tree.tokens[node], tree.depths[node]) == (prefix[-1], len(prefix) - 1)
        assert {spelled[int(other)] for other in nodes[mask[node]]} == prefixes([prefix])


def leaves_of(passes, trunk=()):
    for part in passes:
        if isinstance(part, Trunk):
            assert part.ids[: len(trunk)] == trunk and len(part.ids) >= len(trunk) + SHORTEST_TRUNK
            yield from leaves_of(part.passes, part.ids)
        else:
            yield trunk, part


@seeded
@given(rows, st.integers(1, 200), st.sampled_from([plan_passes, plan_whole_trees]))
def test_passes_keep_every_row_and_their_budget(rows, budget, plan):
    leaves = list(leaves_of(plan(rows, budget)))
    assert sorted(index for _, indices in leaves for index in indices) == list(range(len(rows)))
    for trunk, indices in leaves:
        own = [rows[index] for index in indices]
        assert all(row.prompt[:-1][: len(trunk)] == trunk for row in own)
        size = len(prefixes(row.inputs for row in own))
        assert size - len(trunk) <= budget or size in [len(row.inputs) for row in own]


def test_a_long_conversation_does_not_nest_a_trunk_for_each_turn():
    rows = [Sample((1,) * 40 * turn, (2,)) for turn in range(1, 50)]
    leaves = list(leaves_of(plan_passes(rows, 100)))
    assert len({trunk for trunk, _ in leaves}) == DEEPEST_NESTING
    assert sorted(index for _, indices in leaves for index in indices) == list(range(49))
