"""Reads questions and answers from a file or a dataset. No row is dropped in silence."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from playtune import read_text

SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".txt", ".parquet")
_QUESTION = ("question", "problem", "prompt", "query", "input")
_ANSWER = ("answer", "solution", "target", "completion", "output")
_HEADER_LINES = 20


@dataclass(frozen=True)
class Item:
    origin: str
    question: str
    answer: str
    may_be_continental: bool = False
    """From a table with semicolons, where 1,250 may well be one and a quarter."""


@dataclass(frozen=True)
class Columns:
    question: str | None
    answer: str | None

    def among(self, names: Iterable[str]) -> tuple[str, str] | None:
        known = {name.strip().casefold(): name for name in names}
        found = [
            next(
                (known[each] for each in ([given.casefold()] if given else usual) if each in known),
                None,
            )
            for given, usual in ((self.question, _QUESTION), (self.answer, _ANSWER))
        ]
        return (found[0], found[1]) if found[0] and found[1] else None

    def item(self, origin: str, record: Any, may_be_continental: bool = False) -> Item:
        if not isinstance(record, Mapping) or not (names := self.among(record)):
            raise ValueError(
                f"{origin} has no question and answer among {list(record)!r:.200}. Name them "
                "with game.question_column and game.answer_column"
                if isinstance(record, Mapping)
                else f"{origin} is not an object with a question and an answer"
            )
        for name in names:
            if not isinstance(record[name], str | int | float) or not str(record[name]).strip():
                raise ValueError(f"{origin}: its {name} is {record[name]!r:.100}. Write one")
        question, answer = (str(record[name]).strip() for name in names)
        return Item(origin, question, answer, may_be_continental)


def read_file(path: Path, columns: Columns) -> list[Item]:
    if not path.is_file():
        raise ValueError(f"There is no file at {path.absolute()}")
    with path.open("rb") as file:
        is_parquet = file.read(4) == b"PAR1"
    if is_parquet:
        from pyarrow.parquet import read_table

        return _numbered(str(path), read_table(path).to_pylist(), columns)
    text = read_text(path)
    is_json = text.lstrip().startswith(("{", "["))
    return list((_json_items if is_json else _table_items)(path, text, columns))


def read_dataset(name: str, columns: Columns) -> tuple[list[Item], list[Item]]:
    """`owner/name` or `owner/name:configuration`. Returns its train and test splits."""
    from datasets import load_dataset

    try:
        splits = load_dataset(*name.split(":", 1))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"{name} is neither a file nor a dataset that loads ({cause})") from None
    train, test = (
        _numbered(f"{name} {each}", splits.get(each, ()), columns) for each in ("train", "test")
    )
    return train, test


def _numbered(source: str, records: Iterable[Any], columns: Columns) -> list[Item]:
    return [columns.item(f"{source}, row {row}", each) for row, each in enumerate(records, 1)]


def _json_items(path: Path, text: str, columns: Columns) -> Iterator[Item]:
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,\ufeff]*")
    position, line, counted = 0, 1, 0
    while (space := gap.match(text, position)) and (start := space.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            record, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {line} is not JSON ({error})") from None
        if isinstance(record, list):
            yield from _numbered(str(path), record, columns)
        else:
            yield columns.item(f"{path}, line {line}", record)


def _table_items(path: Path, text: str, columns: Columns) -> Iterator[Item]:
    """The header is the first line that names both columns, and it shows the delimiter."""
    lines = text.split("\n", _HEADER_LINES)
    for skipped, line in enumerate(lines[:_HEADER_LINES]):
        for delimiter in ",;\t|":
            header = next(
                csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), []
            )
            if columns.among(header):
                rest = "\n".join(lines[skipped + 1 :])
                yield from _rows(path, rest, header, delimiter, skipped + 2, columns)
                return
    raise ValueError(
        f"{path} has no header with a question and an answer; it begins {lines[0]!r:.100}. "
        "Add one, or name them with game.question_column and game.answer_column"
    )


def _rows(
    path: Path, text: str, header: list[str], delimiter: str, first_line: int, columns: Columns
) -> Iterator[Item]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = first_line
    try:
        for cells in reader:
            origin, line = f"{path}, line {line}", first_line + reader.line_num
            if any(cell.strip() for cell in cells[len(header) :]):
                raise ValueError(f"{origin} has too many cells. Quote any with {delimiter!r} in it")
            if "".join(cells).strip() and cells != header:
                record = dict(zip(header, [*cells, *[""] * len(header)], strict=False))
                yield columns.item(origin, record, may_be_continental=delimiter == ";")
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: {error}. Look for an unclosed quote") from None
