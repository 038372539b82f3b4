"""Opens a file, a folder, a published dataset or a Python object as named splits of rows."""

import glob
import itertools
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from playtune.rows.cells import without_arrays
from playtune.rows.json_files import is_json, read_json
from playtune.rows.source import Record, Records, Source, Wanted
from playtune.rows.split_names import TRAIN, split_name, with_usual_names
from playtune.rows.tables import read_csv, read_workbook
from playtune.utils import files
from playtune.utils.errors import ConfigError, first_line, listed

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".xlsx", ".xls")
_NOT_DATA = (".", "~$", "__", "dataset_info", "README")


class _Unread(NamedTuple):
    paths: list[Path]
    wanted: Wanted


Splits = Mapping[str, Source | _Unread]


def read(split: Source | _Unread) -> Source:
    return split if isinstance(split, Source) else read(next(iter(_of_files(*split).values())))


def open_split(data: Any, wanted: Wanted, usual: str = TRAIN, name: str = "the data") -> Source:
    """Return the split that `DATA::SPLIT` names, or else the `usual` one or the only one."""
    return open_splits(data, wanted, usual, name)[0]


def open_splits(data: Any, wanted: Wanted, usual: str, name: str) -> tuple[Source, Splits]:
    """Return the split that `open_split` would, and the others."""
    chosen = None
    if isinstance(data, str | os.PathLike):
        name = os.fspath(data)
        if "::" in name and not os.path.exists(os.path.expanduser(name)):
            name, _, chosen = name.rpartition("::")
        splits = _at(name, wanted)
    else:
        splits = _of_object(data, name)
    by_name = {split.casefold(): split for split in splits}
    key = by_name.get((chosen or usual).casefold())
    if key is None and (chosen or len(splits) > 1):
        raise ConfigError(
            f"{name} has {listed(filter(None, splits)) or 'no named splits'}, and no split called "
            f"{chosen or usual}. Give one of its splits, as in DATA::SPLIT."
        )
    selected = splits[next(iter(splits)) if key is None else key]
    others = {split.casefold(): other for split, other in splits.items() if other is not selected}
    return read(selected), others


def _of_object(data: Any, name: str) -> Splits:
    if isinstance(data, Mapping) and data and not isinstance(next(iter(data.values())), str):
        if not all(map(_holds_rows, data.values())):
            raise ConfigError(
                f"{name} has {listed(data)}, which are not splits of rows. Give a list of rows, "
                "or `Dataset.from_dict(columns)`."
            )
        return {str(split): _source(rows, f"{name} {split}") for split, rows in data.items()}
    return {"": _source(data, name)}


def _holds_rows(value: Any) -> bool:
    return not isinstance(value, list | tuple) or all(isinstance(r, Mapping) for r in value[:1])


def _source(data: Any, name: str) -> Source:
    if (datasets := sys.modules.get("datasets")) and isinstance(data, datasets.Dataset):
        return _of_dataset(data, name)
    if (pandas := sys.modules.get("pandas")) and isinstance(data, pandas.DataFrame):
        data = without_arrays(data.to_dict("records"))
    if not isinstance(data, list | tuple):
        raise ConfigError(
            f"{name} is a {type(data).__name__}. Give a Dataset, a list of rows, a file or a "
            "dataset's name. For a stream, pass `list(stream.take(N))`."
        )
    return Source(name, list(data))


@lru_cache(maxsize=8)
def _of_dataset(data: Any, name: str) -> Source:
    is_transformed = data.format["type"] == "custom"
    return Source(name, data if is_transformed else data.with_format(None))


def _at(name: str, wanted: Wanted) -> Splits:
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        return _of_folder(path, wanted)
    if path.exists():
        return _of_files([path], wanted)
    if _is_data_file(path) or name.startswith(("/", ".", "~")):
        raise ConfigError(f"There is no file at {path.absolute()}. Check the path.")
    return _published(name)


def _is_data_file(path: Path) -> bool:
    name = path.stem if path.suffix.lower() in files.UNPACKERS else path.name
    return name.lower().endswith(_SUFFIXES)


@lru_cache(maxsize=8)
def _published(name: str) -> Splits:
    """Load `owner/name` or `owner/name:configuration`."""
    return _of_object(_load_dataset(name, *name.split(":", 1)), name)


def _load_dataset(name: str, *arguments: str, **options: Any) -> Any:
    from datasets import load_dataset

    try:
        return load_dataset(*arguments, **options)
    except Exception as error:
        raise ConfigError(
            f"{name} does not load as a dataset ({first_line(error.__cause__ or error)}). "
            "Check the path or the name, and the network."
        ) from None


def _of_folder(folder: Path, wanted: Wanted) -> Splits:
    if any((folder / name).is_file() for name in ("state.json", "dataset_dict.json")):
        from datasets import load_from_disk

        return _of_object(load_from_disk(folder), str(folder))
    by_split = defaultdict(list)
    for path in filter(_is_data_file, sorted(folder.rglob("*"))):
        inner = path.relative_to(folder)
        if not any(part.startswith(_NOT_DATA) for part in inner.parts):
            by_split[split_name(inner)].append(path)
    if not by_split:
        raise ConfigError(f"{folder} has no data file. Add one, such as train.jsonl.")
    for paths in by_split.values():
        if len({(path.parent, path.suffix) for path in paths}) > 1:
            names = listed(path.relative_to(folder) for path in paths)
            raise ConfigError(f"{folder} has {names}, which are not one split. Give one file.")
    if len(by_split) == 1:  # a workbook or a JSON object may have splits of its own
        return _of_files(next(iter(by_split.values())), wanted)
    # An unused file may not hold rows at all, so each split is read only when it is needed.
    return with_usual_names({name: _Unread(paths, wanted) for name, paths in by_split.items()})


def _of_files(paths: Sequence[Path], wanted: Wanted) -> Splits:
    versions = [(path.resolve(), path.stat().st_mtime_ns, path.stat().st_size) for path in paths]
    return _read_files(tuple(paths), tuple(versions), wanted)


@lru_cache(maxsize=8)
def _read_files(paths: tuple[Path, ...], _versions: object, wanted: Wanted) -> Splits:
    """Read one file, or the shards of one split."""
    name = str(paths[0] if len(paths) == 1 else paths[0].parent)
    with files.opened(paths[0]) as file:
        if file.peek(4).startswith(b"PAR1"):
            shards = [glob.escape(str(path)) for path in paths]
            rows = _load_dataset(name, "parquet", data_files=shards, split=TRAIN)
            return {"": Source(name, rows, paths)}
        splits = _records_by_split(file, paths[0], wanted)
        later = (record for path in paths[1:] for record in _shard(path, wanted))
        return with_usual_names(
            {
                split: Source(name, Records(itertools.chain(records, later)), paths)
                for split, records in splits.items()
            }
        )


def _shard(path: Path, wanted: Wanted) -> Iterator[Record]:
    with files.opened(path) as file:
        yield from itertools.chain(*_records_by_split(file, path, wanted).values())


def _records_by_split(file: Any, path: Path, wanted: Wanted) -> dict[str, Iterator[Record]]:
    if is_json(head := file.peek(4096)) or path.suffix.lower() in (".json", ".jsonl"):
        return read_json(file, path, wanted)
    data = files.read_bytes(file, path)
    if head.startswith(b"PK\x03\x04"):
        return read_workbook(data, path, wanted)
    text = files.text_of(data, path, files.WINDOWS)
    return {"": read_csv(text, path, wanted) if text.strip() else iter(())}
