"""The records of a JSON file or a table, each with its line. None is dropped in silence."""

import ast
import csv
import io
import json
import math
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from playtune.utils.errors import ConfigError
from playtune.utils.files import read_text

SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".txt", ".parquet")
MOST_CHARACTERS = 4_000_000
_GAP = re.compile(r"[\s,\ufeff]*")  # files that were joined have a byte-order mark in the middle
_DECODER = json.JSONDecoder()
_HEADER_LINES = 20
_FOOTER = re.compile(r"(grand )?totals?[\W\d]*|```", re.I)
_CHAT = re.compile(r"""\[\s*\{\s*["'](role|content)["']""")


class Record(NamedTuple):
    origin: str
    value: Any
    delimiter: str | None = None
    """Of a table."""


def read_records(
    path: Path, is_header: Callable[[list[str]], object], wanted: str, fix: str
) -> Iterator[Record]:
    """A table's header is the first line that `is_header`, which asks for the `wanted` columns."""
    if not path.is_file():
        raise ConfigError(f"There is no file at {path.absolute()}.")
    if is_parquet(path):
        from pyarrow.parquet import read_table

        rows = enumerate(read_table(path).to_pylist(), 1)
        return (Record(f"{path}, row {number}", each) for number, each in rows)
    text = read_text(path)
    if text.lstrip().startswith(("{", "[")):
        return json_records(path, text)
    lines = text.split("\n", _HEADER_LINES)
    for skipped, line in enumerate(lines[:_HEADER_LINES]):
        for delimiter in ",;\t|":
            cells = csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True)
            if is_header(header := next(cells, [])):
                rest = "\n".join(lines[skipped + 1 :])
                return _table_records(path, rest, header, delimiter, skipped + 2)
    raise ConfigError(
        f"{path} has no header with {wanted}; it begins {lines[0]!r:.100}. Add one, or {fix}."
    )


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def json_records(
    path: Path, text: str, noun: str = "row", is_one: Callable[[list[Any]], object] | None = None
) -> Iterator[Record]:
    """Of JSON Lines, an array or indented objects. `is_one` tells a record that is a list."""
    line, counted = 1, 0
    for number, (start, end, value) in enumerate(_unnested(path, text, is_one), 1):
        line, counted = line + text.count("\n", counted, start), start
        # An array is often saved on one line.
        is_alone = start == 0 or text[start - 1] == "\n"
        origin = f"{path}, line {line}" + ("" if is_alone else f", {noun} {number}")
        if end - start > MOST_CHARACTERS:
            raise ConfigError(f"{origin} is over {MOST_CHARACTERS:,} characters. Shorten it.")
        yield Record(origin, value)


def _unnested(
    path: Path, text: str, is_one: Callable[[list[Any]], object] | None
) -> Iterator[tuple[int, int, Any]]:
    for start, end, value in _values(path, text, 0, len(text)):
        if isinstance(value, list) and not (is_one and is_one(value)):
            yield from _values(path, text, start + 1, end - 1)
        else:
            yield start, end, value


def _values(path: Path, text: str, position: int, stop: int) -> Iterator[tuple[int, int, Any]]:
    while (gap := _GAP.match(text, position)) and (start := gap.end()) < stop:
        try:
            value, position = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            # An unfinished line is noticed only on the next; an array starts far from its fault.
            place = getattr(error, "pos", start) if text[start] == "[" else start
            line = text.count("\n", 0, place) + 1
            cause = getattr(error, "msg", "it is nested too deeply, or has too long a number")
            raise ConfigError(
                f"{path}, line {line}: not JSON ({cause}). "
                "Write one object on each line, or one array of objects."
            ) from error
        yield start, position, value


def _table_records(
    path: Path, text: str, header: list[str], delimiter: str, first_line: int
) -> Iterator[Record]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line, last = first_line, ("", "")
    try:
        for cells in reader:
            origin, line = f"{path}, line {line}", first_line + reader.line_num
            if any(cell.strip() for cell in cells[len(header) :]):
                raise ConfigError(
                    f"{origin} has too many cells. Quote any with {delimiter!r} in it."
                )
            if "".join(cells).strip() and cells != header:
                last = origin, " ".join(cells).strip()
                padded = [*cells, *[""] * len(header)]
                yield Record(origin, dict(zip(header, padded, strict=False)), delimiter)
    except csv.Error as error:
        raise ConfigError(f"{path}, line {line}: {error}. Look for an unclosed quote.") from None
    if _FOOTER.fullmatch(last[1]):
        raise ConfigError(f"{last[0]} is a total or a footer, not a task. Remove it.")


def is_empty(value: Any) -> bool:
    is_nan = isinstance(value, float) and not math.isfinite(value)
    return is_nan or value is None or (isinstance(value, str) and not value.strip())


def literal(cell: str) -> Any:
    """A list or a mapping as a table saves it, or else the text."""
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return ast.literal_eval(cell) if cell.startswith(("[", "{")) else cell
    return cell


def chat_or_text(cell: str) -> Any:
    return literal(text) if _CHAT.match(text := cell.strip()) else text


def listed(names: Iterable[object]) -> str:
    """Each once, for a message."""
    return textwrap.shorten(", ".join(dict.fromkeys(f"{each!s:.40}" for each in names)), 300)
