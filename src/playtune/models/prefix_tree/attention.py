"""Attention over a prefix tree on a CPU. It goes in blocks, so that no mask spans the tree.

The products are plain ones: torch's fused kernel gains nothing from bf16 instructions.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from playtune.models.prefix_tree.activations import Memo
from playtune.models.prefix_tree.network import Network

_BLOCK = 128
_SCORES_A_BLOCK = 10_000  # of one head take as long as setting up a further block


class Stretch(NamedTuple):
    """Nodes to compute: those of a path from the root, beginning at `first`."""

    path: Sequence[int]
    first: int

    @property
    def nodes(self) -> Sequence[int]:
        return self.path[self.first :]


class Block(NamedTuple):
    rows: slice
    visible: torch.Tensor
    """The nodes that any of its rows can see."""
    mask: torch.Tensor
    """Additive, with a line for each row and query head of one key head."""


def plan_blocks(network: Network, stretches: Iterable[Stretch]) -> list[Block]:
    """The cost of a token grows with its depth, and not with the size of the tree."""
    blocks, start = [], 0
    for members in _neighbours(cut(stretches, _BLOCK)):
        paths = [torch.tensor(each.path) for each in members]
        visible, columns = torch.cat(paths).unique(return_inverse=True)
        lines = []
        for stretch, own in zip(members, columns.split(list(map(len, paths))), strict=True):
            depths = torch.full([len(visible)], len(own)).scatter_(0, own, torch.arange(len(own)))
            lines.append(depths <= torch.arange(stretch.first, len(own))[:, None])
        mask = additive_mask(network, torch.cat(lines))
        blocks.append(Block(slice(start, start := start + sum(map(len, lines))), visible, mask))
    return blocks


def cut(stretches: Iterable[Stretch], most: int) -> Iterator[Stretch]:
    for path, first in stretches:
        yield from (Stretch(path[: at + most], at) for at in range(first, len(path), most))


def _neighbours(stretches: Iterable[Stretch]) -> Iterator[list[Stretch]]:
    """A stretch joins the last block unless too many of their scores would be masked."""
    members: list[Stretch] = []
    rows, seen = 0, set[int]()
    for stretch in stretches:
        own, unseen = len(stretch.nodes), set(stretch.path) - seen
        masked = rows * len(unseen) + own * (len(seen) + len(unseen) - len(stretch.path))
        if members and (rows + own > _BLOCK or masked > _SCORES_A_BLOCK):
            yield members
            members, rows, seen = [], 0, set()
        members.append(stretch)
        rows += own
        seen.update(stretch.path)
    yield members


def additive_mask(network: Network, allowed: torch.Tensor) -> torch.Tensor:
    mask = torch.where(allowed, 0.0, -torch.inf).to(network.dtype)
    return mask.repeat_interleave(network.heads // network.key_heads, dim=0)


def attend(
    queries: torch.Tensor, entries: torch.Tensor, blocks: Sequence[Block], memo: Memo
) -> torch.Tensor:
    """`entries` are by node."""
    apply: Callable[..., torch.Tensor] = _BlockAttention.apply
    return apply(queries, entries, blocks, memo)


def by_key_head(heads: torch.Tensor, key_heads: int) -> torch.Tensor:
    """The query heads that share a key head count as further tokens of it."""
    return torch.unflatten(heads, 1, (key_heads, -1)).transpose(0, 1).flatten(1, 2)


def by_token(grouped: torch.Tensor, tokens: int) -> torch.Tensor:
    """Tokens x key heads x its query heads x width."""
    return torch.unflatten(grouped, 1, (tokens, -1)).transpose(0, 1)


def keys_and_values(entries: torch.Tensor, nodes: torch.Tensor) -> torch.Tensor:
    """Keys, values x key heads x nodes x width."""
    return entries.index_select(0, nodes).permute(1, 2, 0, 3).contiguous()


class _BlockAttention(torch.autograd.Function):
    """By hand, since autograd would keep all weights, and each block's copy of the entries."""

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
            own, incoming = (by_key_head(each[rows], len(keys)) for each in (queries, gradient))
            weights = _weights(own, keys, mask)
            for_scores = torch._softmax_backward_data(incoming @ values.mT, weights, 2, own.dtype)
            for_queries.append(by_token(for_scores @ keys, rows.stop - rows.start))
            found = [(for_scores.mT @ own).transpose(0, 1), (weights.mT @ incoming).transpose(0, 1)]
            found_here = torch.stack(found, dim=1).add_(for_entries.index_select(0, visible))
            for_entries.index_copy_(0, visible, found_here)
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
