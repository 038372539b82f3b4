"""Finds a row's columns by their usual names, and reads its answer."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from playtune.grading import marked_answer
from playtune.rows.cells import MISSING, is_empty, literal
from playtune.rows.opening import open_split, open_splits, read
from playtune.rows.source import Source, Wanted
from playtune.rows.split_names import TEST, TRAIN, VALIDATION
from playtune.utils.errors import ConfigError, listed

ANSWERS = ("ground_truth", "answer", "solution", "target", "completion", "output", "answerkey")
DecimalMark = Literal[".", ","]
_HIDDEN = {
    "",
    "-1",
    "-1.0",
    "?",
    "-",
    "tbd",
    "hidden",
    "<hidden>",
    "<unk>",
    "unknown",
    "none",
    "n/a",
}
_HIDDEN |= set(map(str.lower, MISSING))
_SPREADSHEET_ERRORS = ("#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!")
_FEWEST_ALIKE = 10  # if this many test rows or more all have one answer, it is a placeholder
_AMBIGUOUS = re.compile(r"[^\d\s]{0,3} ?\d[\d. ]*(?:,\d+|\.\d{3})[^\d,]*")


def lower(name: object) -> str:
    return str(name).strip().casefold()


def column_among(names: Iterable[str], wanted: Iterable[str]) -> str | None:
    """Return the first wanted column that is among the names, in any letter case."""
    known = {lower(name): name for name in reversed(list(names))}
    return next((known[name] for name in map(lower, wanted) if name in known), None)


def answer_in(row: Mapping[str, Any]) -> Any:
    """Return the value of the row's first answer column that is not empty, or None."""
    values = {lower(name): value for name, value in row.items()}
    return next((values[name] for name in ANSWERS if not is_empty(values.get(name))), None)


def read_answer(value: Any, delimiter: str, decimal: DecimalMark | None) -> Any:
    """Parse an answer's cell. `delimiter` is its table's delimiter, or "" outside a table."""
    if not isinstance(value, str):
        return value
    if delimiter:
        match literal(value):
            case _ if value in MISSING or value in _SPREADSHEET_ERRORS:
                return None
            case [str(only)]:  # the cell may mean a list, or text that looks like one
                return {"aliases": [only, value]}
            case {"aliases": _} | {"text": [*_]} as aliases:
                return aliases
    written = marked_answer(value) or value
    if decimal == ",":
        number = re.sub(r"(?<=\d)[. \u00a0\u202f](?=\d{3}\b)", "", written)
        before, _, after = value.rpartition(written)
        return before + re.sub(r"(?<=\d),(?=\d)", ".", number) + after
    if delimiter == ";" and not decimal and _AMBIGUOUS.fullmatch(written):
        raise ValueError(f"{written!r} is ambiguous. Set game.decimal to '.' or ','")
    return value


def train_and_test(
    data: Any, test_data: Any, wanted: Wanted, answers: Sequence[str]
) -> tuple[Source, Source | None, list[str]]:
    """Return the training rows, the final rows if there are any, and remarks.

    Many public datasets hide the answers of their test split. No model could score on such a
    split, so it is not used.
    """
    train, others = open_splits(data, wanted, TRAIN, "the data")
    has_answers = len(_some_answers(train, answers)) > 0
    if test_data is not None:
        test = open_split(test_data, wanted, TEST, "test_data")
        if has_answers and not _some_answers(test, answers):
            raise ConfigError(
                f"The answers of {test.name} are hidden: all are empty or placeholders. Give "
                "test_data that has answers, or leave it out."
            )
        return train, test, []
    final, remarks = None, []
    for name in (TEST, VALIDATION) if TEST in others else ():
        if name in others and final is None:
            examples = _some_answers(source := read(others[name]), answers)
            is_constant = len(examples) == 1 < len(_some_answers(train, answers))
            if has_answers and (not examples or (is_constant and len(source) >= _FEWEST_ALIKE)):
                remarks.append(f"The {name} split is not used, because its answers are hidden.")
            else:
                final = others[name]
                remarks += [f"The final games use the {name} split."] * (name != TEST)
    skipped = (final, others.get(TEST))
    unused = {
        id(split): name for name, split in reversed([*others.items()]) if split not in skipped
    }
    remarks += [f"These splits are not used: {listed(sorted(unused.values()))}."] * bool(unused)
    return train, None if final is None else read(final), remarks


def _some_answers(source: Source, names: Iterable[str]) -> set[str]:
    """Return up to two different answers that are not placeholders."""
    wanted, answers = set(map(lower, names)), set[str]()
    columns = [name for name in source.columns if lower(name) in wanted]
    for record in source.select(columns) if columns else ():
        if not _is_hidden(values := [record.value.get(name) for name in columns]):
            answers.add(repr(values))
        if len(answers) > 1:
            break
    return answers


def _is_hidden(value: Any) -> bool:
    if isinstance(value, Mapping | list):
        return all(map(_is_hidden, value.values() if isinstance(value, Mapping) else value))
    return is_empty(value) or lower(value) in _HIDDEN
