"""The CPU sampler's KV cache, for the prompts that it has read."""

from collections.abc import Iterable, Iterator, Sequence

import torch

from playtune.models.prefix_tree.activations import Activations, Memo
from playtune.models.prefix_tree.attention import (
    Stretch,
    attend,
    cut,
    plan_blocks,
)
from playtune.models.prefix_tree.network import Network
from playtune.models.samples import Ids

KEPT_BYTES = 2**30
_ROOT = -1

Path = list[int]
"""The nodes of a prompt's tokens."""


class PromptCache:
    """A prefix tree of prompts with their keys and values. It is valid for one set of weights."""

    def __init__(self, network: Network, activations: Activations) -> None:
        self.network, self.forward, self.activations = (
            network,
            network.with_current_weights(),
            activations,
        )
        self._children: dict[tuple[int, int], int] = {}
        """Each node's number, keyed by its parent and token. Nodes are numbered as they arrive."""
        shape = network.layers, 0, 2, network.key_heads, network.width
        self.entries = torch.empty(shape, dtype=network.dtype)
        self.computed = 0
        """The number of tokens computed so far, including those since dropped from the cache."""

    def __len__(self) -> int:
        return len(self._children)

    @property
    def room(self) -> int:
        """The cache's capacity in tokens."""
        layers, _, *entry = self.entries.shape
        return KEPT_BYTES // (layers * torch.Size(entry).numel() * self.entries.element_size())

    def keep_only(self, prompts: Iterable[Ids]) -> None:
        """Drop every cached token that is not part of a prefix of these prompts."""
        known, self._children, old = self._children, {}, list[int]()
        for prompt in prompts:
            before = now = _ROOT
            for token in prompt:
                if (before := known.get((before, token), _ROOT)) == _ROOT:
                    break
                if (now := self._children.setdefault((now, token), len(self))) == len(old):
                    old.append(before)
        self.entries[:, : len(old)] = self.entries[:, old]

    def read(self, prompts: Sequence[Ids], budget: int) -> tuple[list[Path], torch.Tensor]:
        """Compute the prompts' new tokens, and return each prompt's path and last hidden state.

        The prompts must be distinct and sorted.
        """
        before, stretches, tokens = len(self), [], dict[int, int]()
        rows: dict[int, int] = {}
        for prompt in prompts:
            known, node = len(self), _ROOT
            path = [node := self._children.setdefault((node, token), len(self)) for token in prompt]
            # A cached prompt's last token is computed again, since hidden states are not cached.
            first = len(path) - max(len(self) - known, 1)
            tokens |= zip(path[first:], prompt[first:], strict=True)
            rows |= zip(path[first:], self.activations.add_path(prompt)[first:], strict=True)
            stretches.append(Stretch(path, first))
        self._make_room(before)
        ends, states = {path[-1] for path, _ in stretches}, []
        for batch in _split_by_budget(budget, stretches):
            states.append(self._run(batch, tokens, rows, ends))
        return [list(path) for path, _ in stretches], torch.cat(states)

    def _make_room(self, used: int) -> None:
        layers, size, *entry = self.entries.shape
        # The system commits the new memory only as it is written, so doubling costs little.
        if len(self) > size:
            grown = self.entries.new_empty(layers, 2 * len(self), *entry)
            grown[:, :used], self.entries = self.entries[:, :used], grown

    def _run(
        self,
        stretches: Sequence[Stretch],
        tokens: dict[int, int],
        rows: dict[int, int],
        ends: set[int],
    ) -> torch.Tensor:
        blocks = plan_blocks(self.network, stretches)
        nodes = [node for stretch in stretches for node in stretch.nodes]
        depths = [depth for path, first in stretches for depth in range(first, len(path))]
        wanted, places = torch.tensor([node in ends for node in nodes]), torch.tensor(nodes)
        self.computed += len(nodes)

        def attention(
            layer: int, queries: torch.Tensor, entries: torch.Tensor, memo: Memo
        ) -> torch.Tensor:
            known = self.entries[layer].index_copy_(0, places, entries)
            return attend(queries, known, blocks, memo)

        ids = torch.tensor([tokens[node] for node in nodes])
        memo = self.activations.writer([rows[node] for node in nodes])
        return self.forward(ids, torch.tensor(depths), attention, memo, wanted)


def _split_by_budget(budget: int, stretches: Iterable[Stretch]) -> Iterator[list[Stretch]]:
    members: list[Stretch] = []
    for stretch in cut(stretches, budget):
        if sum(len(member.nodes) for member in (*members, stretch)) > budget:
            yield members
            members = []
        members.append(stretch)
    yield members
