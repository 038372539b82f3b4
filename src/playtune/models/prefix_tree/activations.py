"""Caches the sampler's activations for each token, so that the update need not recompute them."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Protocol

import torch

from playtune.models.prefix_tree.tree import PrefixTree
from playtune.models.samples import Ids

_ROOT, _MISSING = -1, -2

Compute = Callable[..., torch.Tensor]


class Memo(Protocol):
    """Wraps each costly operation of one forward pass, to store or reuse its output.

    A memo identifies the operations by the order in which they are called.
    """

    def __call__(self, compute: Compute, /, *by_row: torch.Tensor | None) -> torch.Tensor:
        """Return `compute(*by_row)`, possibly from the cache.

        An operation that passes no `by_row` tensors cannot be computed for only some of its rows.
        """


def no_memo(compute: Compute, /, *by_row: torch.Tensor | None) -> torch.Tensor:
    return compute(*by_row)


class Activations:
    """A prefix tree that stores one row of activations for each token, until it is full.

    The activations are valid for only one set of weights.
    """

    def __init__(self, room: int) -> None:
        """Make a cache for up to `room` tokens. With a `room` of 0, it stores nothing."""
        self._room = room
        self._rows: dict[tuple[int, int], int] = {}
        """Each token's row, keyed by its parent's row and its token id."""
        self._written = {_MISSING}
        self._missed = 0
        """The number of tokens that were computed after the cache was full."""
        self._tables: list[torch.Tensor] = []

    def clear(self) -> None:
        """Forget all tokens.

        The memory is kept, because writing to newly allocated memory is slow.
        """
        self._rows, self._written, self._missed = {}, {_MISSING}, 0

    @property
    def _is_outgrown(self) -> bool:
        """Whether the step is so much larger than the cache that its memory is better freed."""
        return self._missed > self._room // 2

    def add(self, parent: int, token: int) -> int:
        """Return the token's row, which the caller must then write."""
        if parent != _MISSING and len(self._rows) < self._room:
            return self._rows.setdefault((parent, token), len(self._rows))
        return self._rows.get((parent, token), _MISSING)

    def add_path(self, ids: Ids) -> list[int]:
        row = _ROOT
        return [row := self.add(row, token) for token in ids]

    def rows_of(self, tree: PrefixTree) -> list[int]:
        """Return the cache's row for each node of `tree`."""
        rows, path = [], [_ROOT]
        for token, depth in zip(tree.tokens.tolist(), tree.depths.tolist(), strict=True):
            path[depth + 1 :] = [self._rows.get((path[depth], token), _MISSING)]
            rows.append(path[-1])
        return rows

    def writer(self, rows: Sequence[int]) -> Memo:
        """Return a memo that stores a forward pass's activations in `rows`.

        Each row is written only once. Otherwise, further sampling would change the rounding in the
        update.
        """
        self._missed += rows.count(_MISSING)
        if self._is_outgrown:
            self._tables = []
            return no_memo
        if not (kept := [index for index, row in enumerate(rows) if row not in self._written]):
            return no_memo
        self._written.update(rows)
        sources = _as_index(kept)
        targets, parts = _as_index([rows[index] for index in kept]), count()

        def write(compute: Compute, /, *by_row: torch.Tensor | None) -> torch.Tensor:
            outputs = compute(*by_row)
            # The system commits this memory only as it is written, so a large table costs little.
            if (part := next(parts)) == len(self._tables):
                self._tables.append(outputs.new_empty(self._room, *outputs.shape[1:]))
            self._tables[part][targets] = outputs[sources]
            return outputs

        return write

    def reader(self, rows: Sequence[int]) -> Memo:
        sources = torch.tensor(rows)
        [missing] = torch.where(sources == _MISSING)
        if self._is_outgrown or len(missing) == len(rows):
            return no_memo
        sources[missing] = 0
        tables: Iterator[torch.Tensor] = iter(self._tables)

        def read(compute: Compute, /, *by_row: torch.Tensor | None) -> torch.Tensor:
            table = next(tables)
            if not len(missing):
                return table.index_select(0, sources)
            if not by_row:
                return compute()
            computed = compute(*(None if tensor is None else tensor[missing] for tensor in by_row))
            return table.index_select(0, sources).index_copy_(0, missing, computed)

        return read


def _as_index(rows: list[int]) -> slice | torch.Tensor:
    """Return a slice if the rows are consecutive, because torch copies a slice far faster."""
    first, end = rows[0], rows[0] + len(rows)
    return slice(first, end) if rows == list(range(first, end)) else torch.tensor(rows)
