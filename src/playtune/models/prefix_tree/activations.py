"""What the sampler computed for each token, kept so that the update need not compute it again."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Protocol

import torch

from playtune.models.prefix_tree.tree import PrefixTree
from playtune.models.samples import Ids

_ROOT, _MISSING = -1, -2

Compute = Callable[..., torch.Tensor]


class Memo(Protocol):
    """Stands around each costly part of one forward pass, and knows the parts by their order."""

    def __call__(self, compute: Compute, /, *by_row: torch.Tensor | None) -> torch.Tensor:
        """Return `compute(*by_row)`. Without `by_row`, the part cannot do some rows alone."""


def no_memo(compute: Compute, /, *by_row: torch.Tensor | None) -> torch.Tensor:
    return compute(*by_row)


class Activations:
    """A tree of tokens with a row for each, until it is full. It serves one set of weights."""

    def __init__(self, room: int) -> None:
        """`room` is in tokens. With none, it keeps nothing."""
        self._room = room
        self._rows: dict[tuple[int, int], int] = {}
        """By the parent's row and the token."""
        self._written = {_MISSING}
        self._tables: list[torch.Tensor] = []

    def clear(self) -> None:
        """The memory stays, since touching new memory is slow."""
        self._rows, self._written = {}, {_MISSING}

    def add(self, parent: int, token: int) -> int:
        """Return the token's row, which the caller must then write."""
        if parent != _MISSING and len(self._rows) < self._room:
            return self._rows.setdefault((parent, token), len(self._rows))
        return self._rows.get((parent, token), _MISSING)

    def add_path(self, ids: Ids) -> list[int]:
        row = _ROOT
        return [row := self.add(row, token) for token in ids]

    def rows_of(self, tree: PrefixTree) -> list[int]:
        """Return the row of each node."""
        rows, path = [], [_ROOT]
        for token, depth in zip(tree.tokens.tolist(), tree.depths.tolist(), strict=True):
            path[depth + 1 :] = [self._rows.get((path[depth], token), _MISSING)]
            rows.append(path[-1])
        return rows

    def writer(self, rows: Sequence[int]) -> Memo:
        """A row is written once, or further sampling would change how the update rounds."""
        if not (kept := [index for index, row in enumerate(rows) if row not in self._written]):
            return no_memo
        self._written.update(rows)
        sources = torch.tensor(kept) if len(kept) < len(rows) else slice(None)
        targets, parts = torch.tensor(rows)[sources], count()

        def write(compute: Compute, /, *by_row: torch.Tensor | None) -> torch.Tensor:
            outputs = compute(*by_row)
            if (part := next(parts)) == len(self._tables):  # memory is taken only as it is written
                self._tables.append(outputs.new_empty(self._room, *outputs.shape[1:]))
            self._tables[part].index_copy_(0, targets, outputs[sources])
            return outputs

        return write

    def reader(self, rows: Sequence[int]) -> Memo:
        sources = torch.tensor(rows)
        [missing] = torch.where(sources == _MISSING)
        if len(missing) == len(rows):
            return no_memo
        sources[missing] = 0
        tables: Iterator[torch.Tensor] = iter(self._tables)

        def read(compute: Compute, /, *by_row: torch.Tensor | None) -> torch.Tensor:
            table = next(tables)
            if not len(missing):
                return table.index_select(0, sources)
            if not by_row:
                return compute()
            computed = compute(*(None if each is None else each[missing] for each in by_row))
            return table.index_select(0, sources).index_copy_(0, missing, computed)

        return read
