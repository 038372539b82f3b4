"""The rows of one split, each with its origin, such as a file and a line number."""

import hashlib
import json
import os
import pickle
import re
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from playtune.utils.errors import ConfigError

Row = dict[str, Any]
_BATCH = 4096


class Wanted(NamedTuple):
    """The columns that a caller expects.

    Readers use them to tell a header from a title, and a row from an object that wraps rows.
    """

    is_header: Callable[[list[str]], object]
    columns: str
    """A description of the columns for messages, such as "a prompt"."""
    fix: str
    noun: str = "row"
    most_bytes: int | None = None
    """The size limit of a JSON Lines file, if the caller holds all of its rows in memory."""


class Record(NamedTuple):
    origin: str
    value: Any
    delimiter: str = ""
    """The delimiter of the record's table, whose cells are all text. It is "" outside a table."""


class Records:
    """A list of records that is kept in a temporary file, so that it need not fit in memory."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends = array("q", [0])
        self.columns: dict[str, None] = {}
        for record in records:
            self._ends.append(self._ends[-1] + self._file.write(pickle.dumps(tuple(record))))
            self.columns |= dict.fromkeys(record.value if isinstance(record.value, dict) else ())
        self._file.flush()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Record:
        start, end = self._ends[index], self._ends[index + 1]
        return Record(*pickle.loads(os.pread(self._file.fileno(), end - start, start)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Records, ([self[index] for index in range(len(self))],)

    def __deepcopy__(self, _: Any) -> "Records":
        return self


@dataclass(frozen=True, eq=False)
class Source:
    name: str
    rows: Any
    """The rows, as `Records`, a list or a `datasets.Dataset`."""
    files: tuple[Path, ...] = ()

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Record]:
        if isinstance(self.rows, Records):
            return map(self.record, range(len(self)))
        return (Record(f"{self.name}, row {index}", row) for index, row in enumerate(self.rows))

    def record(self, index: int) -> Record:
        row = self.rows[index]
        return row if isinstance(self.rows, Records) else Record(f"{self.name}, row {index}", row)

    def row(self, index: int) -> Row:
        return as_row(self.record(index))

    @cached_property
    def columns(self) -> list[str]:
        if not len(self):
            raise ConfigError(f"{self.name} has no rows.")
        names: Iterable[str] = self.rows.columns if isinstance(self.rows, Records) else {}
        if isinstance(self.rows, list):
            names = (name for record in self for name in as_row(record))
        return list(dict.fromkeys([*self.row(0), *names]))

    def select(self, columns: Sequence[str]) -> Iterator[Record]:
        """Yield each row with at least these columns. A Dataset's other columns are not read."""
        if isinstance(self.rows, list | Records) or self.rows.format["type"] == "custom":
            yield from (Record(record.origin, as_row(record), record.delimiter) for record in self)
            return
        stored = [name for name in self.rows.column_names if name in (*columns, "reward_model")]
        batches = self.rows.select_columns(stored or self.rows.column_names[:1]).iter(_BATCH)
        rows = (
            dict(zip(batch, values, strict=True))
            for batch in batches
            for values in zip(*batch.values(), strict=True)
        )
        for index, row in enumerate(rows):
            yield Record(f"{self.name}, row {index}", _with_ground_truth(row))

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for record in self:
            digest.update(as_text(record.value).encode())
        return digest.hexdigest()


def as_row(record: Record) -> Row:
    if not isinstance(record.value, Mapping):
        raise ConfigError(f"{record.origin} is {record.value!r:.100}, not a row with columns.")
    return _with_ground_truth(dict(record.value))


def _with_ground_truth(row: Row) -> Row:
    """Give the answer that verl keeps within `reward_model` a column of its own."""
    if isinstance(verl := row.get("reward_model"), dict) and "ground_truth" in verl:
        row.setdefault("ground_truth", verl["ground_truth"])
    return row


def as_text(row: Any) -> str:
    """Serialise a row the same way in every process, by sorting sets and removing addresses."""

    def plain(value: Any) -> Any:
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        return value.tolist() if hasattr(value, "tolist") else re.sub(r" at 0x\w+", "", repr(value))

    return json.dumps(row, default=plain, skipkeys=True)
