"""The questions of each split. No question is in two, and none depends on the order of the rows."""

import hashlib
import re
from dataclasses import dataclass, replace
from pathlib import Path

from playtune import Split
from playtune.utils.records import SUFFIXES

from .answers import marked_answer, plain
from .checking import Check, is_one_number
from .sources import Columns, Item, read_dataset, read_file

ARITHMETIC = "arithmetic"
_HELD_OUT_SHARE = 10  # one in so many


@dataclass(frozen=True)
class Bank:
    splits: dict[Split, list[Item]]
    files: list[Path]
    remarks: list[str]


def load_bank(
    data: str, test_data: str | None, columns: Columns, check: Check, decimal: str | None
) -> Bank:
    files = _files(data, test_data)
    train: list[Item]
    test: list[Item]
    if data == ARITHMETIC:
        train, test = _sums(), []
    elif not files[0]:
        train, test = read_dataset(data, columns)
    else:
        train, test = read_file(files[0], columns), []
    test = read_file(files[1], columns) if files[1] else test
    if check == "number":
        train, test = ([_with_a_number(each, decimal) for each in own] for own in (train, test))
    pool, final = _by_question(train), _by_question(test)
    remarks = []
    if repeats := len(train) + len(test) - len(pool) - len(final):
        remarks.append(f"{repeats} repeated questions count once.")
    if leaked := sorted(pool.keys() & final.keys()):
        remarks.append(
            f"{len(leaked)} test questions are in the training data too, such as "
            f"{pool[leaked[0]].origin}. They are left out of training."
        )
    rest = [item for key, item in pool.items() if key not in final]
    size = max(len(rest) // _HELD_OUT_SHARE, 2)
    splits: dict[Split, list[Item]] = {
        "train": rest[size if final else 2 * size :],
        "validation": rest[:size],
        "final": list(final.values()) or rest[size : 2 * size],
    }
    if not all(splits.values()):
        raise ValueError(f"{len(rest)} different questions are too few to hold some out")
    counts = ", ".join(f"{len(own):,} {name}" for name, own in splits.items())
    return Bank(splits, [each for each in files if each], [f"Questions: {counts}.", *remarks])


def _files(data: str, test_data: str | None) -> tuple[Path | None, Path | None]:
    path, test = Path(data).expanduser(), Path(test_data).expanduser() if test_data else None
    if data == ARITHMETIC or not (path.exists() or path.suffix.lower() in SUFFIXES):
        return None, test
    if not path.is_dir():
        return path, test
    trains, tests = (
        [each for each in sorted(path.glob(f"{name}*")) if each.suffix.lower() in SUFFIXES]
        for name in ("train", "test")
    )
    if len(trains) != 1 or len(tests) > 1:
        raise ValueError(f"{path} must hold one file called train, and at most one called test")
    return trains[0], test or next(iter(tests), None)


def _by_question(items: list[Item]) -> dict[bytes, Item]:
    """In the order of a hash, which shuffles them alike on every machine."""
    found: dict[bytes, Item] = {}
    for item in items:
        key = hashlib.sha256(plain(item.question).encode(errors="replace")).digest()
        found.setdefault(key, item)
    return dict(sorted(found.items()))


def _with_a_number(item: Item, decimal: str | None) -> Item:
    marked = marked_answer(item.answer)
    written = answer = item.answer if marked is None else marked
    if decimal == ",":
        answer = re.sub(r"(?<=\d)[. \u00a0\u202f](?=\d{3})", "", answer).replace(",", ".")
    elif not decimal and item.may_be_continental and re.search(r"\d[.,]\d{3}\b", answer):
        raise ValueError(f"{item.origin}: {written!r} is ambiguous. Set game.decimal to . or ,")
    if not is_one_number(answer):
        raise ValueError(
            f"{item.origin}: the answer {written!r:.100} is not one plain number. Put the number "
            "after ####, or set game.decimal=, or game.check=text or game.check=expression"
        )
    before, _, after = item.answer.rpartition(written)
    return replace(item, answer=before + answer + after)


def _sums() -> list[Item]:
    return [
        Item(ARITHMETIC, f"What is {first} {sign} {second}?", str(result))
        for first in range(50)
        for second in range(first + 1)
        for sign, result in (("+", first + second), ("-", first - second))
    ]
