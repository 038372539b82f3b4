"""Reads JSON Lines, arrays, indented objects, and the tables that pandas writes as one object."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from playtune.rows.cells import MOST_CHARACTERS
from playtune.rows.source import Record, Wanted
from playtune.utils import files
from playtune.utils.errors import ConfigError

_MOST_BYTES_OF_LINES = 16 * 2**30
_GAP = re.compile(r"[\s,\ufeff]*")  # concatenated files may have a byte-order mark in the middle
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_DECODER = json.JSONDecoder()


def is_json(head: bytes) -> bool:
    return head.lstrip(b"\0\xef\xbb\xbf\xfe\xff \t\r\n").startswith((b"{", b"["))


def read_json(file: io.BufferedReader, path: Path, wanted: Wanted) -> dict[str, Iterator[Record]]:
    """Return the records by split. If the file has no named splits, the only key is ""."""
    records = _records(file, path, wanted)
    first = list(itertools.islice(records, 2))
    if len(first) == 1 and (splits := _unwrapped(first[0][1].value, wanted)):
        return {
            name: _numbered(f"{path}, {f'{name} {wanted.noun}'.strip()}", rows)
            for name, rows in splits.items()
        }
    return {"": itertools.starmap(_within_the_limit, itertools.chain(first, records))}


def _numbered(where: str, rows: list[Any]) -> Iterator[Record]:
    return (Record(f"{where} {number}", row) for number, row in enumerate(rows, 1))


def _within_the_limit(size: int, record: Record) -> Record:
    if size > MOST_CHARACTERS:
        raise ConfigError(f"{record.origin} is over {MOST_CHARACTERS:,} characters. Shorten it.")
    return record


def _unwrapped(value: Any, wanted: Wanted) -> dict[str, list[Any]]:
    """Return the rows inside a file's single object, or nothing if that object is itself a row."""
    if not isinstance(value, dict) or not value:
        return {}
    parts = list(value.values())
    match value:
        case {"columns": list(names), "data": list(rows)} if all(type(r) is list for r in rows):
            return {"": [dict(zip(map(str, names), row, strict=False)) for row in rows]}
        case _ if all(isinstance(part, dict) for part in parts):
            if not wanted.is_header(list(value)):
                return {"": parts}
            labels = dict.fromkeys(label for column in parts for label in column)
            return {"": [{name: value[name].get(label) for name in value} for label in labels]}
        case _ if not wanted.is_header(list(value)):
            return {
                name: [row["row"] if "row_idx" in row else row for row in rows]  # the Hub's viewer
                for name, rows in value.items()
                if isinstance(rows, list) and rows and all(isinstance(row, dict) for row in rows)
                if name != "features"
            }
        case _ if all(type(part) is list and len(part) == len(parts[0]) for part in parts):
            if not any(map(_is_conversation, parts)):
                return {"": [dict(zip(value, r, strict=True)) for r in zip(*parts, strict=True)]}
    return {}


def _is_conversation(value: list[Any]) -> bool:
    keys = set(map(str.lower, value[0])) if value and isinstance(value[0], dict) else set()
    return bool(keys & {"role", "from"} and keys & {"content", "value", "tool_calls"})


def _records(file: io.BufferedReader, path: Path, wanted: Wanted) -> Iterator[tuple[int, Record]]:
    """Yield each value with its size in characters. An array yields its items."""
    numbers = itertools.count(1)
    for line, text in _pieces(file, path, wanted.most_bytes or _MOST_BYTES_OF_LINES):
        if not text.isascii() and (stray := _STRAY_BYTE.search(text)):
            line += text.count("\n", 0, stray.start())
            raise ConfigError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.")
        values, counted = partial(_values, f"{path}, line", line, text), 0
        for whole in values(0, len(text)):
            is_array = isinstance(whole[2], list) and not _is_conversation(whole[2])
            for start, end, value in values(whole[0] + 1, whole[1] - 1) if is_array else [whole]:
                line, counted, number = (
                    line + text.count("\n", counted, start),
                    start,
                    next(numbers),
                )
                is_alone = start == 0 or text[start - 1] == "\n"  # an array may be on one line
                place = "" if is_alone else f", {wanted.noun} {number}"
                yield end - start, Record(f"{path}, line {line}{place}", value)


def _pieces(file: io.BufferedReader, path: Path, most_bytes: int) -> Iterator[tuple[int, str]]:
    """Yield each line of JSON Lines with its line number, or any other JSON file in one piece."""
    stream = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "surrogateescape")
    limit, size = files.MAX_FILE_BYTES, 0
    try:
        for number, line in enumerate(iter(partial(stream.readline, limit + 1), ""), 1):
            # An array or an indented object starts with a line that does not close it.
            if not size and _is_unfinished(line):
                line += stream.read(limit + 1)
            size += len(line) if line.strip() or size else 0
            if len(line) > limit or size > most_bytes:
                raise files.too_large(path, limit if len(line) > limit else most_bytes)
            yield number, line
    except UnicodeError as error:
        raise ConfigError(f"{path} is not UTF-8 or UTF-16. Save it as UTF-8.") from error


def _is_unfinished(line: str) -> bool:
    try:
        list(_values("", 0, line, 0, len(line)))
    except ConfigError:
        return True
    return False


def _values(
    where: str, first_line: int, text: str, position: int, stop: int
) -> Iterator[tuple[int, int, Any]]:
    while (gap := _GAP.match(text, position)) and (start := gap.end()) < stop:
        try:
            value, position = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            place = min(getattr(error, "pos", start), len(text.rstrip()))
            line = first_line + text.count("\n", 0, place)
            cause = getattr(error, "msg", "it is nested too deeply, or a number is too long")
            raise ConfigError(
                f"{where} {line}: not JSON ({cause}). "
                "Write one object on each line, or one array of objects."
            ) from error
        yield start, position, value
