"""The rows of a dataset, dealt into splits by a hash of each prompt.

Only their order is kept in memory. A `datasets.Dataset` stays where it is, on the disk or not.
"""

import copy
import glob
import hashlib
import json
import os
import re
import sys
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, get_args

from playtune.games.types import PROMPT, Messages, Split
from playtune.utils.errors import ConfigError, first_line
from playtune.utils.records import (
    MOST_CHARACTERS,
    SUFFIXES,
    chat_or_text,
    is_parquet,
    listed,
    read_records,
)

Row = dict[str, Any]

_PROMPTS = (PROMPT, "question", "problem")
_NAME_IT = "name its column with prompt_column"
_HELD_OUT_SHARE, _MOST_HELD_OUT = 10, 5000  # one in so many
_LARGEST_READ_WHOLE = 32 * 2**20
_BATCH = 4096
_LONGEST = 256
_FINGERPRINTED = 10_000
_ROLES = ("system", "user", "assistant", "tool")
_MARKER = re.compile(r"<\|(?:im_start|start_header_id)\|>|<start_of_turn>")


@dataclass(frozen=True, eq=False)
class Source:
    name: str
    rows: Any
    """A list, or a Dataset."""
    origins: Sequence[str] = ()
    file: Path | None = None

    def origin(self, index: int) -> str:
        return self.origins[index] if self.origins else f"{self.name}, row {index}"

    def row(self, index: int) -> Row:
        return with_ground_truth(self.rows[index])

    @cached_property
    def columns(self) -> list[str]:
        if not len(self.rows):
            raise ConfigError(f"{self.name} has no rows.")
        held = self.rows if isinstance(self.rows, list) else ()
        for index, row in enumerate(held):
            if not isinstance(row, Mapping):
                raise ConfigError(f"{self.origin(index)} is {row!r:.100}, not a row with a prompt.")
        return list(dict.fromkeys([*self.row(0), *(name for row in held for name in row)]))

    def values(self, column: str | None) -> Iterator[Any]:
        """Of one column, or whole rows."""
        if isinstance(self.rows, list):
            yield from (row.get(column) if column else row for row in self.rows)
        elif column:
            is_transformed = self.rows.format["type"] == "custom"  # it may read any column
            for batch in (self.rows if is_transformed else self.rows.select_columns([column])).iter(
                _BATCH
            ):
                yield from batch[column]
        else:
            yield from self.rows


def with_ground_truth(record: Mapping[str, Any]) -> Row:
    """verl keeps the answer within another column."""
    row = dict(record)
    if isinstance(verl := row.get("reward_model"), Mapping) and "ground_truth" in verl:
        row.setdefault("ground_truth", verl["ground_truth"])
    return row


def open_sources(data: Any, test_data: Any, column: str | None) -> tuple[Source, Source | None]:
    train, test = _opened(data, "the data", column)
    if test_data is not None:
        test = _opened(test_data, "test_data", column, split="test")[0]
    return train, test


def _opened(
    data: Any, name: str, column: str | None, split: str = "train"
) -> tuple[Source, Source | None]:
    """With its test split, if it has one."""
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        if path.is_file():
            stat = path.stat()
            return _file(path, (path.resolve(), stat.st_mtime_ns, stat.st_size), column), None
        if path.suffix.lower() in SUFFIXES:
            raise ConfigError(f"There is no file at {path.absolute()}. Check the path.")
        data, name = _folder(path) if path.is_dir() else _published(str(data)), str(data)
    if isinstance(data, Mapping) and data and not isinstance(next(iter(data.values())), str):
        own = split if len(data) > 1 else next(iter(data))
        if own not in data or not (data.keys() & {"train", "test", "validation"}):
            raise ConfigError(
                f"{name} has {', '.join(map(str, data)):.200}, and no split called {split}. Give "
                "one of its splits, or a list of rows."
            )
        has_test = "test" in data and own != "test"
        test = _opened(data["test"], f"{name} test", column)[0] if has_test else None
        return _opened(data[own], f"{name} {own}", column)[0], test
    if (datasets := sys.modules.get("datasets")) and isinstance(data, datasets.Dataset):
        return _dataset(data, name), None
    if (pandas := sys.modules.get("pandas")) and isinstance(data, pandas.DataFrame):
        rows = (each.items() for each in data.to_dict("records"))
        data = [{n: e.tolist() if hasattr(e, "tolist") else e for n, e in row} for row in rows]
    if not isinstance(data, list | tuple):
        raise ConfigError(
            f"{name} is a {type(data).__name__}. Give a Dataset, a list of rows, a file or a "
            "dataset's name; of a stream, `list(stream.take(N))`."
        )
    return Source(name, list(data)), None


@lru_cache(maxsize=8)
def _dataset(data: Any, name: str) -> Source:
    is_transformed = data.format["type"] == "custom"
    return Source(name, data if is_transformed else data.with_format(None))


@lru_cache(maxsize=8)
def _file(path: Path, _version: object, column: str | None) -> Source:
    is_large_json = path.stat().st_size > _LARGEST_READ_WHOLE and ".json" in path.suffix
    if is_parquet(path) or is_large_json:
        kind = "parquet" if is_parquet(path) else "json"
        rows = _loaded(str(path), kind, data_files=glob.escape(str(path)), split="train")
        return Source(str(path), rows, file=path)
    records = list(read_records(path, lambda own: prompt_column(own, column), "a prompt", _NAME_IT))
    rows = [
        {name.strip(): chat_or_text(cell) for name, cell in each.value.items() if name.strip()}
        if each.delimiter
        else each.value
        for each in records
    ]
    return Source(str(path), rows, [each.origin for each in records], path)


@lru_cache(maxsize=8)
def _published(name: str) -> Any:
    """`owner/name`, or `owner/name:configuration`."""
    return _loaded(name, *name.split(":", 1))


def _folder(path: Path) -> Any:
    if any((path / each).is_file() for each in ("state.json", "dataset_dict.json")):
        from datasets import load_from_disk

        return load_from_disk(path)
    return _loaded(str(path), str(path))


def _loaded(name: str, *arguments: str, **options: str) -> Any:
    from datasets import load_dataset

    try:
        return load_dataset(*arguments, **options)
    except Exception as error:
        raise ConfigError(
            f"{name} does not load as a dataset ({first_line(error.__cause__ or error)}). "
            "Check the path or the name, and the network."
        ) from None


def prompt_column(names: Sequence[str], wanted: str | None) -> str | None:
    known = {str(name).strip().casefold(): name for name in reversed(names)}
    choices = [wanted.casefold()] if wanted else _PROMPTS
    return next((known[each] for each in choices if each in known), None)


def as_messages(prompt: Any) -> Messages:
    """Raises ValueError with the fault and its fix."""
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list | tuple) or not prompt:
        raise ValueError(f"its prompt is {prompt!r:.100}. Give it text, or a list of messages")
    messages = []
    for each in prompt:
        if not isinstance(each, dict) or each.get("role") not in _ROLES or each.get("tool_calls"):
            raise ValueError(
                f'its prompt holds {each!r:.100}. Give each message a "role" '
                f'({", ".join(_ROLES)}) and text as its "content"'
            )
        messages.append({"role": each["role"], "content": _text(each.get("content"))})
    if messages[-1]["role"] == "assistant":
        raise ValueError("its prompt ends with the start of an answer. Remove that message")
    return messages


def _text(content: Any) -> str:
    if isinstance(content, list):
        parts = [each.get("text") if isinstance(each, dict) else each for each in content]
        if all(isinstance(each, str) for each in parts):
            content = "".join(map(str, parts))
    if not isinstance(content, str):
        raise ValueError(f"its prompt holds {content!r:.100}. Only text can be trained on")
    if "<" in content and (marker := _MARKER.search(content)):
        raise ValueError(
            f"its prompt has {marker[0]}, from a chat template. Give the messages themselves"
        )
    return content


def _asked(messages: Messages) -> str:
    """Another system message does not make it another task. Splits go by this: never change it."""
    asked = [each["content"] for each in messages if each["role"] != "system"]
    text = unicodedata.normalize("NFC", " ".join(asked or [messages[-1]["content"]]))
    return " ".join(text.casefold().split())


def _hash(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=8).digest()


def key_of(messages: Messages) -> int:
    return int.from_bytes(_hash(_asked(messages).encode(errors="replace").decode()), "little")


def _text_of(row: Row) -> str:
    """The same in every process, which the order of a set and an object's address are not."""

    def plain(value: Any) -> Any:
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        return value.tolist() if hasattr(value, "tolist") else re.sub(r" at 0x\w+", "", repr(value))

    return json.dumps(row, default=plain, skipkeys=True)


@dataclass(frozen=True, eq=False)
class Index:
    source: Source
    column: str | None
    keys: Any
    """A hash of each row's prompt."""
    longest: list[int]


@lru_cache(maxsize=8)
def _index(source: Source, wanted: str | None, by_row: bool) -> Index:
    """An environment deals its task from the whole row, so there the whole row is the key."""
    import numpy as np

    column = prompt_column(source.columns, wanted)
    if not column and (wanted or not by_row):
        raise ConfigError(
            f"{source.name} has no {wanted or PROMPT} among its columns "
            f"({', '.join(map(str, source.columns)):.200}). Add one, or {_NAME_IT}."
        )
    keys, sizes = bytearray(), np.zeros(len(source.rows), dtype=np.int32)
    for index, value in enumerate(source.values(None if by_row else column)):
        try:
            messages = as_messages(value.get(column, "") if by_row else value)
            sizes[index] = size = sum(len(each["content"]) for each in messages)
            if size > MOST_CHARACTERS:
                raise ValueError(f"its prompt is over {MOST_CHARACTERS:,} characters. Shorten it")
            if not (key := _text_of(value) if by_row else _asked(messages)):
                raise ValueError("its prompt is empty. Write one, or remove the row")
            keys += _hash(key)
        except UnicodeError:
            raise ConfigError(f"{source.origin(index)} has half a character. Remove it.") from None
        except ValueError as error:
            raise ConfigError(f"{source.origin(index)}: {error}.") from None
    longest = np.argsort(-sizes, kind="stable")[:_LONGEST].tolist()
    return Index(source, column, np.frombuffer(keys, dtype="<u8"), longest)


class Rows:
    """No prompt is in two splits, and no split depends on the order of the rows."""

    def __init__(self, train: Source, test: Source | None, wanted: str | None, by_row: bool):
        import numpy as np

        pool, final = (each and _index(each, wanted, by_row) for each in (train, test))
        assert pool
        self.indexes = [pool, final] if final else [pool]
        self.remarks: list[str] = []
        keys, firsts = np.unique(pool.keys, return_index=True)
        self.is_one_row = by_row and len(keys) == 1 and not final
        """Then the environment makes up the tasks."""
        if self.is_one_row:
            self._splits = dict.fromkeys(get_args(Split), (pool, firsts))
            return
        if repeats := len(pool.keys) - len(keys):
            self.remarks.append(f"{repeats:,} rows repeat a prompt, and stay in its split.")
        if final and (leaked := np.isin(keys, final.keys)).any():
            self.remarks.append(
                f"{leaked.sum():,} test prompts are in the training data too, such as "
                f"{train.origin(int(firsts[leaked][0]))}. They are left out of training."
            )
            keys, firsts = keys[~leaked], firsts[~leaked]
        size = min(max(len(keys) // _HELD_OUT_SHARE, 2), _MOST_HELD_OUT)
        if not len(taught := keys[size if final else 2 * size :]):
            raise ConfigError(
                f"{train.name} has {len(keys)} different prompts, too few to hold some out for the "
                "verdict. Give it more; system messages do not count."
            )
        trained = np.flatnonzero(np.isin(pool.keys, taught))
        self._splits = {
            "train": (pool, trained[_shuffled(pool.keys[trained])]),
            "validation": (pool, firsts[:size]),
            "final": (final, np.unique(final.keys, return_index=True)[1])
            if final
            else (pool, firsts[size : 2 * size]),
        }
        counts = ", ".join(f"{len(own):,} {name}" for name, (_, own) in self._splits.items())
        self.remarks.insert(0, f"Rows: {counts}.")
        if not by_row and (others := [each for each in train.columns if each != pool.column]):
            self.remarks.append(f"Rewards get these columns, and prompts do not: {listed(others)}.")

    def __len__(self) -> int:
        """Those for training."""
        return len(self._splits["train"][1])

    def held_out(self) -> list[int]:
        splits = () if self.is_one_row else (self._splits["validation"], self._splits["final"])
        return [key for index, order in splits for key in index.keys[order].tolist()]

    def without(self, keys: Collection[int]) -> "Rows":
        import numpy as np

        index, order = self._splits["train"]
        kept = order[~np.isin(index.keys[order], np.array(list(keys), dtype=np.uint64))]
        if len(kept) == len(order):
            return self
        if not len(kept):
            raise ConfigError(f"Every row of {index.source.name} is held out. Give it others.")
        rows = copy.copy(self)
        vars(rows).pop("fingerprint", None)
        rows._splits = self._splits | {"train": (index, kept)}
        return rows

    def deal(self, split: Split, seed: int) -> tuple[Index, int]:
        index, order = self._splits[split]
        return index, int(order[seed % len(order)])

    @cached_property
    def fingerprint(self) -> str:
        """Of every prompt, and of the other columns in up to 10,000 rows of each split."""
        digest = hashlib.sha256()
        for index, order in self._splits.values():
            digest.update(index.keys[order].tobytes())
            for place in order[:: -(-len(order) // _FINGERPRINTED)].tolist():
                digest.update(_text_of(index.source.row(place)).encode())
        return digest.hexdigest()


def _shuffled(keys: Any) -> Any:
    """An order by hash, in which the copies of a prompt do not follow one another."""
    import numpy as np

    order = np.argsort(keys, kind="stable")
    copies = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    mixed = keys[order] * (2 * copies.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + 1)
    return order[np.argsort(mixed, kind="stable")]
