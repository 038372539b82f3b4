"""The CPU sampler's KV cache, for the prompts that it has read and the answers in progress."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

import torch

from playtune.models.prefix_tree.activations import Activations, Memo
from playtune.models.prefix_tree.attention import (
    Stretch,
    additive_mask,
    attend,
    by_key_head,
    by_token,
    cut,
    keys_and_values,
    plan_blocks,
)
from playtune.models.prefix_tree.network import Forward, Network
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


class DecodingBatch:
    """The answers that are being decoded together. Each distinct answer has a lane (a batch row).

    Prompt tokens that several requests share are stored once, and all lanes attend to that copy. A
    lane stores its answer. It also stores the end of its prompt if no other request has that part,
    so that other lanes need not compute masked scores for it.
    """

    def __init__(
        self, cache: PromptCache, paths: Sequence[Path], counts: Mapping[Ids, int], tokens: int
    ) -> None:
        """Start one lane for each path.

        `counts` maps each path's prompt to its number of requests. `tokens` is the most answer
        tokens that a lane must hold.
        """
        self._forward: Forward = cache.forward
        self._activations, requests = cache.activations, list(counts.values())
        self._rows = [cache.activations.add_path(prompt)[-1] for prompt in counts]
        network, readers = cache.network, Counter(chain.from_iterable(paths))
        unshared_lengths = [
            sum(readers[node] == 1 for node in path) if count == 1 else 0
            for path, count in zip(paths, requests, strict=True)
        ]
        # All lanes are equally long, so one long prompt must not set the length of all.
        self._length = length = min(
            max(unshared_lengths), 2 * sum(unshared_lengths) // sum(requests)
        )
        splits = [
            len(path) - min(unshared, length)
            for path, unshared in zip(paths, unshared_lengths, strict=True)
        ]
        shared = sorted(
            {node for path, at in zip(paths, splits, strict=True) for node in path[:at]}
        )
        columns = {node: column for column, node in enumerate(shared)}
        allowed = torch.zeros(len(paths), len(shared) + length + tokens, dtype=torch.bool)
        lane_nodes = torch.zeros(len(paths), length, dtype=torch.long)
        for lane, (path, at) in enumerate(zip(paths, splits, strict=True)):
            padding = length - len(path[at:])
            allowed[lane, [columns[node] for node in path[:at]]] = True
            allowed[lane, len(shared) + padding :] = True
            lane_nodes[lane, padding:] = torch.tensor(path[at:], dtype=torch.long)
        nodes = torch.tensor(shared, dtype=torch.long)
        self._shared = [keys_and_values(entries, nodes) for entries in cache.entries]
        shape = network.layers, 2, sum(requests), network.key_heads, length + tokens, network.width
        self._lane_entries = cache.entries.new_empty(shape)
        for target, entries in zip(self._lane_entries, cache.entries, strict=True):
            target[:, : len(paths), :, :length] = entries[lane_nodes].permute(2, 0, 3, 1, 4)
        self._masks = torch.unflatten(additive_mask(network, allowed), 0, (len(paths), -1))
        self._depths = torch.tensor([len(path) - 1 for path in paths])

    def advance(self, steps: Sequence[tuple[int, int]]) -> tuple[list[int], torch.Tensor]:
        """Decode one more token. Each step is a lane and that lane's next token.

        A lane with two steps forks, and a lane with none ends. Return each step's new lane, and the
        hidden states by lane.
        """
        new_lanes = _assign_lanes([lane for lane, _ in steps])
        by_lane = [step for _, step in sorted(zip(new_lanes, steps, strict=True))]
        parents, tokens = torch.tensor(by_lane).T
        filled = self._lane_entries[..., : self._length, :]
        for lane, (parent, _) in enumerate(by_lane):
            if parent != lane:
                filled[:, :, lane] = filled[:, :, parent]
        self._masks, self._depths = self._masks[parents], self._depths[parents] + 1
        self._length += 1
        self._rows = [self._activations.add(self._rows[lane], token) for lane, token in by_lane]
        memo = self._activations.writer(self._rows)
        return new_lanes, self._forward(tokens, self._depths, self._attention, memo)

    def _attention(
        self, layer: int, queries: torch.Tensor, entries: torch.Tensor, memo: Memo
    ) -> torch.Tensor:
        lanes, _, key_heads, width = entries.shape
        lane_entries: torch.Tensor = self._lane_entries[layer, :, :lanes, :, : self._length]
        lane_entries[..., -1, :] = entries.transpose(0, 1)
        keys, values = self._shared[layer]
        on_shared = by_token(by_key_head(queries, key_heads) @ keys.mT, lanes)
        on_lane = queries.view(lanes, key_heads, -1, width) @ lane_entries[0].mT
        scores = torch.cat([on_shared, on_lane], dim=3)
        weights = scores.add_(self._masks[:, None, :, : scores.shape[3]]).softmax(dim=3)
        on_shared, on_lane = weights.split([keys.shape[1], self._length], dim=3)
        result = by_token(on_shared.transpose(0, 1).flatten(1, 2) @ values, lanes)
        return memo(lambda: torch.add(on_lane @ lane_entries[1], result).view(queries.shape))


def _assign_lanes(parents: Sequence[int]) -> list[int]:
    """Give each step a distinct lane below `len(parents)`, reusing its parent's if possible."""
    staying = {parent: index for index, parent in enumerate(parents) if parent < len(parents)}
    free = (lane for lane in range(len(parents)) if lane not in staying)
    return [
        parent if staying.get(parent) == index else next(free)
        for index, parent in enumerate(parents)
    ]
