"""Attention over a prefix tree on a CPU, computed in blocks so that no mask spans the tree.

It uses plain matrix products, because torch's fused kernel gains nothing from bf16 instructions.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from playtune.models.prefix_tree.activations import Memo
from playtune.models.prefix_tree.network import Network

_BLOCK = 128
# Setting up one more block takes as long as computing this many scores of one head.
_SCORES_A_BLOCK = 10_000


class Stretch(NamedTuple):
    """A run of nodes to compute: those of a path from the root, from index `first` on."""

    path: Sequence[int]
    first: int

    @property
    def nodes(self) -> Sequence[int]:
        return self.path[self.first :]


class Block(NamedTuple):
    rows: slice
    visible: torch.Tensor
    """The nodes that at least one of the block's rows can attend to."""
    mask: torch.Tensor
    """An additive mask, with one line for each row and each query head that shares a key head."""


def plan_blocks(network: Network, stretches: Iterable[Stretch]) -> list[Block]:
    """Group the stretches into blocks, each with its own mask.

    A token's cost then grows with its depth, and not with the size of the tree.
    """
    blocks, start = [], 0
    for members in _neighbours(cut(stretches, _BLOCK)):
        paths = [torch.tensor(member.path) for member in members]
        visible, columns = torch.cat(paths).unique(return_inverse=True)
        lines = []
        for stretch, path_columns in zip(
            members, columns.split(list(map(len, paths))), strict=True
        ):
            depths = torch.full([len(visible)], len(path_columns)).scatter_(
                0, path_columns, torch.arange(len(path_columns))
            )
            lines.append(depths <= torch.arange(stretch.first, len(path_columns))[:, None])
        mask = additive_mask(network, torch.cat(lines))
        blocks.append(Block(slice(start, start := start + sum(map(len, lines))), visible, mask))
    return blocks


def cut(stretches: Iterable[Stretch], most: int) -> Iterator[Stretch]:
    for path, first in stretches:
        yield from (Stretch(path[: at + most], at) for at in range(first, len(path), most))


def _neighbours(stretches: Iterable[Stretch]) -> Iterator[list[Stretch]]:
    """Group consecutive stretches into blocks.

    A stretch starts a new block if the last one is full, or if joining it would mask too many
    attention scores.
    """
    members: list[Stretch] = []
    rows, seen = 0, set[int]()
    for stretch in stretches:
        length, unseen = len(stretch.nodes), set(stretch.path) - seen
        masked = rows * len(unseen) + length * (len(seen) + len(unseen) - len(stretch.path))
        if members and (rows + length > _BLOCK or masked > _SCORES_A_BLOCK):
            yield members
            members, rows, seen = [], 0, set()
        members.append(stretch)
        rows += length
        seen.update(stretch.path)
    yield members


def additive_mask(network: Network, allowed: torch.Tensor) -> torch.Tensor:
    mask = torch.where(allowed, 0.0, -torch.inf).to(network.dtype)
    return mask.repeat_interleave(network.heads // network.key_heads, dim=0)


def attend(
    queries: torch.Tensor, entries: torch.Tensor, blocks: Sequence[Block], memo: Memo
) -> torch.Tensor:
    """Return the attention's output. `entries` holds the keys and values, indexed by node."""
    apply: Callable[..., torch.Tensor] = _BlockAttention.apply
    return apply(queries, entries, blocks, memo)


def by_key_head(heads: torch.Tensor, key_heads: int) -> torch.Tensor:
    """Regroup query heads by their shared key head, as if they were further tokens of that head."""
    return torch.unflatten(heads, 1, (key_heads, -1)).transpose(0, 1).flatten(1, 2)


def by_token(grouped: torch.Tensor, tokens: int) -> torch.Tensor:
    """Undo `by_key_head`, to give tokens x key heads x query heads per key head x width."""
    return torch.unflatten(grouped, 1, (tokens, -1)).transpose(0, 1)


def keys_and_values(entries: torch.Tensor, nodes: torch.Tensor) -> torch.Tensor:
    """Return the nodes' keys and values, shaped 2 x key heads x nodes x width."""
    return entries.index_select(0, nodes).permute(1, 2, 0, 3).contiguous()


class _BlockAttention(torch.autograd.Function):
    """Block attention with an explicit backward pass.

    Autograd would keep all the attention weights, and each block's copy of the keys and values.
    """

    @staticmethod
    def forward(
        context: Any,
        queries: torch.Tensor,
        entries: torch.Tensor,
        blocks: Sequence[Block],
        memo: Memo,
    ) -> torch.Tensor:
        context.save_for_backward(queries, entries)
        context.blocks = blocks
        return memo(lambda: _attended(queries, entries, blocks))

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        queries, entries = context.saved_tensors
        for_queries, for_entries = [], torch.zeros_like(entries)
        for rows, visible, mask in context.blocks:
            keys, values = keys_and_values(entries, visible)
            grouped, incoming = (
                by_key_head(tensor[rows], len(keys)) for tensor in (queries, gradient)
            )
            weights = _weights(grouped, keys, mask)
            for_scores = torch._softmax_backward_data(
                incoming @ values.mT, weights, 2, grouped.dtype
            )
            for_queries.append(by_token(for_scores @ keys, rows.stop - rows.start))
            parts = [
                (for_scores.mT @ grouped).transpose(0, 1),
                (weights.mT @ incoming).transpose(0, 1),
            ]
            accumulated = torch.stack(parts, dim=1).add_(for_entries.index_select(0, visible))
            for_entries.index_copy_(0, visible, accumulated)
        return torch.cat(for_queries).view(queries.shape), for_entries, None, None


def _attended(
    queries: torch.Tensor, entries: torch.Tensor, blocks: Sequence[Block]
) -> torch.Tensor:
    outputs = []
    for rows, visible, mask in blocks:
        keys, values = keys_and_values(entries, visible)
        weights = _weights(by_key_head(queries[rows], len(keys)), keys, mask)
        outputs.append(by_token(weights @ values, rows.stop - rows.start))
    return torch.cat(outputs).view(queries.shape)


def _weights(queries: torch.Tensor, keys: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return (queries @ keys.mT).add_(mask).softmax(dim=2)
