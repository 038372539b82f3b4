"""Reads CSV files and Excel workbooks. Cells are read as text, and no row is silently dropped."""

import csv
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, time
from pathlib import Path
from typing import Any

from playtune.rows.cells import table_value
from playtune.rows.source import Record, Wanted
from playtune.rows.split_names import role_of
from playtune.utils import files
from playtune.utils.errors import ConfigError, first_line

_HEADER_LINES = 100
_MOST_WORKBOOK_BYTES, _MOST_CELLS = 128 * 2**20, 30_000_000
_DELIMITERS = ",;\t|"
_FOOTER = re.compile(r"(grand )?totals?[\W\d]*|```", re.I)

_Lines = Iterable[tuple[str, list[str]]]
"""The origin and the cells of each line."""


def cells_of(line: str, delimiter: str) -> list[str]:
    reader = csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in next(reader, [])]


def find_header(
    lines: list[str], is_header: Callable[[int, str], object], delimiters: str = _DELIMITERS
) -> tuple[int, str] | None:
    """Return the index and the delimiter of the header line, which may come below a title."""
    places = itertools.product(range(min(len(lines), _HEADER_LINES)), delimiters)
    return next((place for place in places if is_header(*place)), None)


def read_csv(text: str, path: Path, wanted: Wanted) -> Iterator[Record]:
    lines = text.split("\n", _HEADER_LINES)
    header = find_header(lines, lambda index, mark: wanted.is_header(cells_of(lines[index], mark)))
    if not header:
        raise _no_header(path, lines[0], wanted)
    index, delimiter = header
    body = _csv_lines("\n".join(lines[index + 1 :]), path, delimiter, index + 2)
    return _records(cells_of(lines[index], delimiter), body, delimiter)


def _csv_lines(text: str, path: Path, delimiter: str, first: int) -> _Lines:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first
    try:
        for cells in reader:
            yield f"{path}, line {line}", cells
            line = first + reader.line_num
    except csv.Error as error:
        raise ConfigError(
            f"{path}, line {line}: {error}. Look for an unclosed quote. A cell that starts with a "
            "quote must be in quotes itself, with its own quotes doubled."
        ) from None


def read_workbook(data: bytes, path: Path, wanted: Wanted) -> dict[str, Iterator[Record]]:
    """Return the records of each sheet that has the wanted columns."""
    try:
        sheets = _sheets(data, path)
    except ConfigError:
        raise
    except Exception as error:  # openpyxl raises errors of many types
        raise ConfigError(
            f"{path} does not open as a workbook ({first_line(error)}). Unpack it if it is an "
            "archive, or save it as .xlsx or CSV."
        ) from error
    by_sheet = {}
    for name, rows in sheets.items():
        headers = (i for i, cells in enumerate(rows[:_HEADER_LINES]) if wanted.is_header(cells))
        if (index := next(headers, None)) is not None:
            lines = [(f"{path}, {name} row {n}", cells) for n, cells in enumerate(rows, 1)]
            by_sheet[name] = _records(rows[index], lines[index + 1 :], "\t")
        elif rows and role_of(name):
            raise _no_header(f"{path}, {name}", rows[0], wanted)
    if not by_sheet:
        raise _no_header(path, next((rows[0] for rows in sheets.values() if rows), ""), wanted)
    return by_sheet


def _sheets(data: bytes, path: Path) -> dict[str, list[list[str]]]:
    from openpyxl import load_workbook

    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(part.file_size for part in archive.infolist()) > _MOST_WORKBOOK_BYTES:
            raise files.too_large(path, _MOST_WORKBOOK_BYTES)
    with warnings.catch_warnings(action="ignore"):  # openpyxl warns about styles that it drops
        book = load_workbook(io.BytesIO(data), data_only=True)
    if sum(sheet.max_row * sheet.max_column for sheet in book.worksheets) > _MOST_CELLS:
        raise ConfigError(f"{path} spans over {_MOST_CELLS:,} cells. Save its table as CSV.")
    return {sheet.title: _rows_of(sheet) for sheet in book.worksheets}


def _rows_of(sheet: Any) -> list[list[str]]:
    """Return a sheet's cells as text. A cell that is merged over several rows repeats in each."""
    rows = [list(map(_as_shown, row)) for row in sheet.iter_rows()]
    for merged in sheet.merged_cells.ranges:
        for row in rows[merged.min_row : merged.max_row]:
            row[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
    return rows


def _as_shown(cell: Any) -> str:
    """Return a cell's text, with Excel's 15 digits, and with its percent sign or leading zeros."""
    match cell.value:
        case None:
            return ""
        case datetime():
            return str(cell.value).removesuffix(" 00:00:00")
        case time() if "s" not in cell.number_format:
            return f"{cell.value:%H:%M}"
        case int() | float() if "%" in cell.number_format:
            is_only_a_sign = re.search(r'["\\] ?%', cell.number_format)
            return f"{cell.value * (1 if is_only_a_sign else 100):.15g}%"
        case int() if not cell.number_format.strip("0"):
            return f"{cell.value:0{len(cell.number_format)}}"
        case float():
            return f"{cell.value:.15g}"
    return str(cell.value).replace("_x000D_", "").strip()


def _no_header(path: Path | str, start: object, wanted: Wanted) -> ConfigError:
    return ConfigError(
        f"{path} has no header with {wanted.columns}; it begins {start!r:.100}. "
        f"Add one, or {wanted.fix}."
    )


def _records(header: list[str], lines: _Lines, delimiter: str) -> Iterator[Record]:
    last_origin, last_text = "", ""
    while not header[-1]:  # a spreadsheet's empty last columns would hide an unquoted comma
        header = header[:-1]
    for origin, written in lines:
        cells = [cell.strip() for cell in written]
        if any(cells[len(header) :]):
            raise ConfigError(f"{origin} has too many cells. Quote any with {delimiter!r} in it.")
        if any(cells) and cells[: len(header)] != header:
            last_origin, last_text = origin, " ".join(cells).strip()
            try:
                yield Record(origin, _row(header, cells), delimiter)
            except ValueError as error:
                raise ConfigError(f"{origin}: {error}.") from None
    if _FOOTER.fullmatch(last_text):
        raise ConfigError(f"{last_origin} is a total or a footer, not a task. Remove it.")


def _row(header: list[str], cells: list[str]) -> dict[str, Any]:
    row: dict[str, str] = {}
    for name, cell in zip(header, itertools.chain(cells, itertools.repeat("")), strict=False):
        if name and row.setdefault(name, cell) != cell:
            raise ValueError(f"two columns are called {name}, and they differ. Rename one")
    return {name: table_value(name, cell) for name, cell in row.items()}
