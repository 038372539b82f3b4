"""Assigns a dataset's rows to splits by hash.

Rows that share a prompt or a passage count as one game. No game is in two splits, and no split
depends on the order of the rows.
"""

import copy
import hashlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, get_args

from playtune.games.row_index import Index
from playtune.games.sameness import games_of, hash_of, lowest_by_game
from playtune.games.types import Split
from playtune.rows.columns import answer_in, lower
from playtune.rows.source import as_row, as_text
from playtune.utils.errors import ConfigError, listed

# A held-out split takes one game in ten, but at least 2 and at most 5,000.
_HELD_OUT_SHARE, _FEWEST_HELD_OUT, _MOST_HELD_OUT = 10, 2, 5000
_FINGERPRINTED = 10_000


class Keys(NamedTuple):
    """Two hashes for each row of a source."""

    games: Any
    """The hash of each row's game. Rows with the same hash stay in one split."""
    prompts: Any
    """The hash of each row's prompt. Of the rows with the same hash, a `Deal` has only the first.
    """


class Deal(NamedTuple):
    """The row indices of each split. A split lists one row of every game before any second row."""

    train: Any
    validation: Any
    final: Any
    """Indices into the test rows if there are any, and otherwise into the training rows."""
    leaked: Any
    """The training rows whose games are among the test rows too."""


def keys_by_game(prompts: Sequence[Any], wordings: Sequence[Any]) -> list[Keys]:
    """Return the keys of each source, given the hash and the `RowKeys` of each of its prompts."""
    import numpy as np

    hashes = [np.asarray(keys, dtype=np.uint64) for keys in prompts]
    rows = np.concatenate([np.asarray(keys, dtype=np.uint64).reshape(-1, 3) for keys in wordings])
    games = lowest_by_game(games_of(rows), np.concatenate(hashes))
    ends = np.cumsum([len(keys) for keys in hashes])
    return list(map(Keys, np.split(games, ends[:-1]), hashes))


def deal(train: Keys, test: Keys | None = None, *, most_held_out: int | None = None) -> Deal:
    """Hold out a tenth of the games for validation. Without test rows, another tenth is final."""
    import numpy as np

    (places, games), (final, tested) = _in_order(train), _in_order(test or Keys((), ()))
    is_leaked = np.isin(games, tested)
    distinct, ranks = np.unique(games[~is_leaked], return_inverse=True)
    size = max(len(distinct) // _HELD_OUT_SHARE, _FEWEST_HELD_OUT)
    rest, parts = places[~is_leaked], ranks // min(size, most_held_out or size)
    if len(final):
        return Deal(rest[parts > 0], rest[parts == 0], final, places[is_leaked])
    return Deal(rest[parts > 1], rest[parts == 0], rest[parts == 1], places[is_leaked])


def _in_order(keys: Keys) -> tuple[Any, Any]:
    """Return the index and the game of the first row of each prompt."""
    import numpy as np

    _, firsts = np.unique(np.asarray(keys.prompts, dtype=np.uint64), return_index=True)
    games = np.asarray(keys.games, dtype=np.uint64)[firsts]
    by_game = np.argsort(games, kind="stable")
    order = by_game[np.argsort(_copy_numbers(games[by_game]), kind="stable")]
    return firsts[order], games[order]


def _copy_numbers(keys: Any) -> Any:
    """Return, for each of these sorted keys, how many equal keys come before it."""
    import numpy as np

    return np.arange(len(keys)) - np.searchsorted(keys, keys)


def _dealt(indexes: Sequence[Index], group_rows: bool) -> tuple[list[Index], Deal]:
    shown = [index.shown_keys for index in indexes]
    if group_rows:
        keys = keys_by_game(shown, [index.wordings for index in indexes])
    else:
        keys = [Keys(index.keys, index.keys) for index in indexes]
        if not len(deal(*keys).train):  # one question may be asked of many passages
            keys = list(map(Keys, shown, shown))
    keyed = [
        replace(index, keys=source_keys.games)
        for index, source_keys in zip(indexes, keys, strict=True)
    ]
    return keyed, deal(*keys, most_held_out=_MOST_HELD_OUT)


def _has_several_answers(index: Index) -> bool:
    """Tell whether rows differ in their answer. Such rows are a quiz, which can be memorised."""
    rows = map(as_row, index.source)
    return len({as_text([answer_in(row), row.get(index.prompts.label)]) for row in rows}) > 1


def _shared_splits(index: Index, only: Any) -> dict[Split, tuple[Index, Any]]:
    """Split the rows of a few prompts by their other columns, such as a seed, if enough differ."""
    import numpy as np

    if only is not None:
        return dict.fromkeys(get_args(Split), (index, only))
    rows = np.array([hash_of(as_text(record.value)) for record in index.source], dtype=np.uint64)
    dealt = deal(Keys(rows, rows), most_held_out=_MOST_HELD_OUT)
    parts: list[Any] = [dealt.train, dealt.validation, dealt.final]
    prompts = len(np.unique(index.shown_keys))
    if any(len(part) < 10 or len(np.unique(index.shown_keys[part])) < prompts for part in parts):
        parts = [_in_order(Keys(rows, rows))[0]] * 3
    return {split: (index, part) for split, part in zip(get_args(Split), parts, strict=True)}


class Rows:
    """The splits of a dataset. Only the order of its rows is kept in memory."""

    def __init__(
        self,
        indexes: Sequence[Index],
        remarks: Sequence[str] = (),
        group_rows: bool = True,
        shares_prompts: bool = False,
    ) -> None:
        import numpy as np

        indexes, dealt = _dealt(indexes, group_rows)
        self._group_rows = group_rows
        self.indexes, self.remarks, pool = indexes, [*remarks], indexes[0]
        distinct = len(np.unique(pool.keys))
        is_by_row = pool.prompts.layout.is_for_an_environment
        self.prompts = distinct
        is_one_row = is_by_row and distinct == 1
        is_too_few = not len(dealt.train) and (is_one_row or not _has_several_answers(pool))
        self.is_shared = len(indexes) == 1 and (shares_prompts or is_too_few)
        """Whether all splits have the same prompts, so that only seeds and samples differ."""
        if self.is_shared:
            self._splits = _shared_splits(pool, dealt.validation if is_one_row else None)
            return
        if shares_prompts:
            raise ConfigError("hold_out=draws has no use for test rows. Leave out either.")
        if not len(dealt.train):
            raise ConfigError(
                f"{pool.source.name} has {max(distinct - len(dealt.leaked), 0)} different prompts, "
                "too few to hold some out for the verdict. Add more. Prompts that differ only in "
                "their system message count as one. If these prompts are the whole task, pass "
                "--set game.hold_out=draws."
            )
        trained = np.flatnonzero(np.isin(pool.keys, pool.keys[dealt.train]))
        self._splits = {
            "train": (pool, trained[_shuffled(pool.keys[trained])]),
            "validation": (pool, dealt.validation),
            "final": (indexes[-1], dealt.final),
        }
        counts = ", ".join(f"{len(order):,} {name}" for name, (_, order) in self._splits.items())
        self.remarks.insert(0, f"Rows: {counts}.")
        if repeats := len(pool.keys) - distinct:
            self.remarks.append(
                f"{repeats:,} rows repeat a prompt or a passage, and stay in its split."
            )
        if len(dealt.leaked):
            self.remarks.append(
                f"{len(dealt.leaked):,} test prompts are in the training data too, such as "
                f"{pool.source.record(int(dealt.leaked[0])).origin}. They are left out of training."
            )
        others = [name for name in pool.source.columns if lower(name) not in pool.used]
        if others and not is_by_row:
            self.remarks.append(f"Rewards get these columns, and prompts do not: {listed(others)}.")

    def __len__(self) -> int:
        """Return the number of training rows."""
        return self.size("train")

    def held_out(self) -> list[int]:
        splits = () if self.is_shared else (self._splits["validation"], self._splits["final"])
        hashes = (keys[order] for index, order in splits for keys in self._hashes(index))
        return list(dict.fromkeys(key for keys in hashes for key in keys.tolist()))

    def _hashes(self, index: Index) -> list[Any]:
        """Return the hashes that are used to find each row's duplicates in another dataset."""
        if not self._group_rows:
            return [index.keys, index.shown_keys]
        return [index.wordings[:, 0], games_of(index.wordings)]

    def without(self, keys: Collection[int]) -> "Rows":
        """Return the splits without the training rows that have these hashes."""
        import numpy as np

        index, order = self._splits["train"]
        barred = np.array(list(keys), dtype=np.uint64)
        is_barred = np.any(
            [np.isin(hashes[order], barred) for hashes in self._hashes(index)], axis=0
        )
        if not is_barred.any():
            return self
        if is_barred.all():
            raise ConfigError(
                f"Every row of {index.source.name} is held out. Add other rows to train on."
            )
        rows = copy.copy(self)
        vars(rows).pop("fingerprint", None)
        rows._splits = self._splits | {"train": (index, order[~is_barred])}
        return rows

    def size(self, split: Split) -> int:
        return len(self._splits[split][1])

    def unit(self, split: Split, seed: int) -> str | None:
        index, place = self.deal(split, seed)
        return None if self.is_shared else f"{int(index.keys[place]):016x}"

    def deal(self, split: Split, seed: int) -> tuple[Index, int]:
        index, order = self._splits[split]
        return index, int(order[seed % len(order)])

    @cached_property
    def fingerprint(self) -> str:
        """Hash every prompt, and the other columns in up to 10,000 rows of each split."""
        digest = hashlib.sha256()
        for index, order in self._splits.values():
            digest.update(index.keys[order].tobytes())
            for place in order[:: -(-len(order) // _FINGERPRINTED)].tolist():
                digest.update(as_text(index.source.row(place)).encode())
        return digest.hexdigest()


def _shuffled(keys: Any) -> Any:
    """Return an order that is shuffled by hash, so that a prompt's copies are spread apart."""
    import numpy as np

    order = np.argsort(keys, kind="stable")
    copies = _copy_numbers(keys[order])
    mixed = keys[order] * (2 * copies.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + 1)
    return order[np.argsort(mixed, kind="stable")]
