"""Reads questions and answers from a file or a dataset. No row is dropped in silence."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from playtune.utils.records import read_records

_QUESTION = ("question", "problem", "prompt", "query", "input")
_ANSWER = ("answer", "solution", "target", "completion", "output")
_NAME_THEM = "name them with game.question_column and game.answer_column"


@dataclass(frozen=True)
class Item:
    origin: str
    question: str
    answer: str
    may_be_continental: bool = False
    """From a table with semicolons, where 1,250 may well be one and a quarter."""
    row: Mapping[str, Any] = field(default_factory=dict, compare=False)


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
        return Item(origin, question, answer, may_be_continental, record)


def read_file(path: Path, columns: Columns) -> list[Item]:
    records = read_records(path, columns.among, "a question and an answer", _NAME_THEM)
    return [columns.item(each.origin, each.value, each.delimiter == ";") for each in records]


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
