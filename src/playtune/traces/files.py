"""Finds the records in a file, each with its line: JSON Lines, an array, or indented objects."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from playtune.errors import BadInput
from playtune.text_files import read_text
from playtune.traces.forms import SHAPES, Trace, is_message, parse_trace

MAX_TRACE_CHARACTERS = 4_000_000

_GAP = re.compile(r"[\s,\ufeff]*")  # files that were joined have a byte-order mark in the middle
_DECODER = json.JSONDecoder()


def read_traces(path: Path) -> list[Trace]:
    text = read_text(path)
    traces: list[Trace] = []
    line, counted = 1, 0
    for start, end, record in _records(path, text):
        line, counted = line + text.count("\n", counted, start), start
        # An array is often saved on one line.
        is_alone = start == 0 or text[start - 1] == "\n"
        origin = f"{path}, line {line}" + ("" if is_alone else f", trace {len(traces) + 1}")
        if end - start > MAX_TRACE_CHARACTERS:
            raise BadInput(f"{origin} is over {MAX_TRACE_CHARACTERS:,} characters. Shorten it.")
        traces.append(parse_trace(origin, record))
    if not traces:
        raise BadInput(f"{path} is empty. {SHAPES}")
    return traces


def _records(path: Path, text: str) -> Iterator[tuple[int, int, Any]]:
    for start, end, value in _values(path, text, 0, len(text)):
        if isinstance(value, list) and not (value and is_message(value[0])):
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
            raise BadInput(
                f"{path}, line {line}: not JSON ({cause}). "
                "Write one object on each line, or one array of objects."
            ) from error
        yield start, position, value
