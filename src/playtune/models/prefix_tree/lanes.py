"""The CPU sampler's KV cache for the answers that it is decoding."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate, chain
from typing import NamedTuple

import torch

from playtune.models.prefix_tree.activations import Memo
from playtune.models.prefix_tree.attention import (
    additive_mask,
    by_key_head,
    by_token,
    keys_and_values,
)
from playtune.models.prefix_tree.cache import Path, PromptCache
from playtune.models.prefix_tree.network import Forward
from playtune.models.samples import Ids


class Extension(NamedTuple):
    """New tokens for a lane. They follow the first `kept` tokens of the lane's answer."""

    lane: int
    kept: int
    tokens: Ids


class Place(NamedTuple):
    """An extension's new lane, and the row of its first token among the hidden states."""

    lane: int
    row: int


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
        self._rows = [cache.activations.add_path(prompt)[-1:] for prompt in counts]
        """Each lane's rows of activations: its prompt's last token, and then its answer."""
        network, readers = cache.network, Counter(chain.from_iterable(paths))
        unshared_lengths = [
            sum(readers[node] == 1 for node in path) if count == 1 else 0
            for path, count in zip(paths, requests, strict=True)
        ]
        # All lanes are equally long, so one long prompt must not set the length of all.
        self._length = self._prompt_length = length = min(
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
        nodes, self._shared_length = torch.tensor(shared, dtype=torch.long), len(shared)
        self._shared = [keys_and_values(entries, nodes) for entries in cache.entries]
        shape = network.layers, 2, sum(requests), network.key_heads, length + tokens, network.width
        self._lane_entries = cache.entries.new_empty(shape)
        for target, entries in zip(self._lane_entries, cache.entries, strict=True):
            target[:, : len(paths), :, :length] = entries[lane_nodes].permute(2, 0, 3, 1, 4)
        self._masks = torch.unflatten(additive_mask(network, allowed), 0, (len(paths), -1))
        self._depths = torch.tensor([len(path) - length for path in paths])
        """The position of each lane's first column."""

    def advance(self, extensions: Sequence[Extension]) -> tuple[list[Place], torch.Tensor]:
        """Compute the extensions in one pass, and return their places and the hidden states.

        A lane with two extensions forks, and a lane with none ends.
        """
        new_lanes = _assign_lanes([extension.lane for extension in extensions])
        by_lane = [extension for _, extension in sorted(zip(new_lanes, extensions, strict=True))]
        self._fork(by_lane)
        written: list[int] = []
        earlier, self._rows = self._rows, []
        for lane, kept, tokens in by_lane:
            _, *rows = accumulate(tokens, self._activations.add, initial=earlier[lane][kept])
            self._rows.append(earlier[lane][: kept + 1] + rows)
            written += rows
        layout = _Layout.of(by_lane, self._prompt_length)
        masks = self._masks[layout.lanes, None, :, : self._shared_length + self._length]
        is_later = torch.arange(self._length) > layout.columns[:, None, None, None]
        masks[..., self._shared_length :].masked_fill_(is_later, -torch.inf)
        hidden = self._forward(
            torch.tensor([token for extension in by_lane for token in extension.tokens]),
            self._depths[layout.lanes] + layout.columns,
            partial(self._attention, layout, masks),
            self._activations.writer(written),
        )
        firsts = layout.padded[:, 0].tolist()
        return [Place(lane, firsts[lane]) for lane in new_lanes], hidden

    def _fork(self, by_lane: Sequence[Extension]) -> None:
        """Give each lane its parent's entries, and room for its new tokens."""
        filled = self._lane_entries[..., : self._length, :]
        for lane, (parent, *_) in enumerate(by_lane):
            if parent != lane:
                filled[:, :, lane] = filled[:, :, parent]
        parents = [extension.lane for extension in by_lane]
        self._masks, self._depths = self._masks[parents], self._depths[parents]
        length = self._prompt_length + max(kept + len(tokens) for _, kept, tokens in by_lane)
        # A mask cannot hide a NaN, which memory that was never written may hold.
        self._lane_entries[:, :, : len(by_lane), :, self._length : length] = 0
        self._length = length

    def _attention(
        self,
        layout: "_Layout",
        masks: torch.Tensor,
        layer: int,
        queries: torch.Tensor,
        entries: torch.Tensor,
        memo: Memo,
    ) -> torch.Tensor:
        rows, _, key_heads, width = entries.shape
        lane_entries = self._lane_entries[layer, :, : len(layout.padded), :, : self._length]
        lane_entries[:, layout.lanes, :, layout.columns] = entries
        keys, values = self._shared[layer]
        on_shared = by_token(by_key_head(queries, key_heads) @ keys.mT, rows)
        on_lane = layout.times(queries.view(rows, key_heads, -1, width), lane_entries[0].mT)
        weights = torch.cat([on_shared, on_lane], dim=3).add_(masks).softmax(dim=3)
        on_shared, on_lane = weights.split([self._shared_length, self._length], dim=3)
        result = by_token(on_shared.transpose(0, 1).flatten(1, 2) @ values, rows)
        return memo(lambda: layout.times(on_lane, lane_entries[1]).add_(result).view(queries.shape))


class _Layout(NamedTuple):
    """Where the rows of one pass lie in the lanes. A row is a token, and rows are in lane order."""

    lanes: torch.Tensor
    offsets: torch.Tensor
    """Each row's index among the new tokens of its lane."""
    columns: torch.Tensor
    padded: torch.Tensor
    """Each lane's rows, as lanes x the most rows of a lane. A shorter lane is padded with row 0."""

    @classmethod
    def of(cls, by_lane: Sequence[Extension], prompt_length: int) -> "_Layout":
        places = [
            (lane, offset, prompt_length + kept + offset)
            for lane, (_, kept, tokens) in enumerate(by_lane)
            for offset in range(len(tokens))
        ]
        lanes, offsets, columns = torch.tensor(places).T
        padded = torch.zeros(len(by_lane), int(offsets.max()) + 1, dtype=torch.long)
        padded[lanes, offsets] = torch.arange(len(places))
        return cls(lanes, offsets, columns, padded)

    def times(self, by_row: torch.Tensor, by_lane: torch.Tensor) -> torch.Tensor:
        """Multiply each row's matrix by that of its lane, separately for each key head."""
        if len(by_row) == len(by_lane):
            return by_row @ by_lane
        products = by_row[self.padded].transpose(1, 2).flatten(2, 3) @ by_lane
        return torch.unflatten(products, 2, (self.padded.shape[1], -1))[self.lanes, :, self.offsets]


def _assign_lanes(parents: Sequence[int]) -> list[int]:
    """Give each extension a distinct lane below `len(parents)`: its parent's, if possible."""
    staying = {parent: index for index, parent in enumerate(parents) if parent < len(parents)}
    free = (lane for lane in range(len(parents)) if lane not in staying)
    return [
        parent if staying.get(parent) == index else next(free)
        for index, parent in enumerate(parents)
    ]
