"""Finds the table in a market-data export: its header, its dates and its columns of numbers."""

import itertools
import re
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from playtune import read_text
from playtune.toolkit import cells_of, find_header

from .dates import looks_like_date, read_dates

MAX_FILE_BYTES = 64 * 2**20
_MISSING = {"", ".", "-", "--", "null", "nan", "na", "n/a", "#n/a", "nd", "none"}
_GAP_CODES = (-99.99, -999)  # The Fama-French library marks missing values with these codes.
_DECORATION = re.compile("[\\s$%'\u20ac\u00a3\u00a5\u2019]")
_STYLES = {
    ".": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?([eE][+-]?\d{1,2})?"),
    ",": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?([eE][+-]?\d{1,2})?"),
}

_Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Table:
    path: Path
    names: list[str]
    """The names of the columns other than the dates. In yfinance's files they are like `Close XLK`.
    """
    rows: list[_Row]
    """Each row's line number, and its cells other than the date."""
    dates: list[date]
    date_form: str
    delimiter: str
    is_fama_french: bool

    def numbers(self, name: str, decimal: str | None) -> list[float | None]:
        """Return the numbers in a column, with None for each missing value."""
        index = self.names.index(name)
        cells = [(line, row[index]) for line, row in self.rows]
        # Look for a second column of dates. Bare digits are more likely a volume, and another time
        # on the same day is harmless.
        earlier = [cell for cell in self.rows[0][1][:index] if not cell.replace(".", "").isdigit()]
        if any(looks_like_date(cell) and cell[:10] != str(self.dates[0]) for cell in earlier):
            raise ValueError(f"{self.path} has several columns of dates. Use one file per asset")
        plain = [(line, _plain(cell)) for line, cell in cells]
        present = [(line, text) for line, text in plain if text.casefold() not in _MISSING]
        marks = [decimal] if decimal else list(_STYLES)
        for (line, text), mark in itertools.product(present, marks):
            if mark in marks and not (_STYLES[mark].fullmatch(text) and re.search(r"\d", text)):
                marks = [other for other in marks if other != mark]
            if not marks:
                raise ValueError(
                    f"{self.path}, line {line}: {text!r:.50} in {name!r} is not a number, or its "
                    "format differs from the others. Correct it, or leave the cell empty"
                )
        readings = [{line: _value(text, mark) for line, text in present} for mark in marks]
        # In a comma-separated file whose numbers have no commas, a point is a decimal point.
        may_differ = self.delimiter != "," or any("," in text for _, text in present)
        if may_differ and readings[0] != readings[-1]:
            raise ValueError(
                f"{self.path}: numbers such as {present[0][1]} in {name!r} may have a decimal "
                "point or a thousands separator. Add ::point or ::comma to name the decimal mark"
            )
        values = [readings[0].get(line) for line, _ in cells]
        return [None if value in _GAP_CODES else value for value in values]

    def has_percent_signs(self, name: str) -> bool:
        cells = [(line, row[self.names.index(name)]) for line, row in self.rows]
        bare = [line for line, cell in cells if re.search("[1-9]", cell) and "%" not in cell]
        is_marked = any("%" in cell for _, cell in cells)
        if is_marked and bare:
            raise ValueError(
                f"{self.path}, line {bare[0]} lacks the % sign that other cells in {name!r} have"
            )
        return is_marked


def _plain(cell: str) -> str:
    return re.sub(r"^\((.*)\)$", r"-\1", _DECORATION.sub("", cell).replace("\u2212", "-"))


def _value(text: str, mark: str) -> float:
    return float(text.replace("," if mark == "." else ".", "").replace(",", "."))


def read_table(path: Path, order: str | None) -> Table:
    """Read the table in a file. `order` is "dmy" or "mdy", and resolves ambiguous dates."""
    lines = read_text(path, MAX_FILE_BYTES, fallback="cp1252").replace("\ufeff", "").split("\n")

    def above(first: int, delimiter: str) -> list[list[str]]:
        return [cells_of(line, delimiter) for line in lines[:first] if re.search(r"\w", line)]

    def is_below_a_header(first: int, delimiter: str) -> bool:
        following = next((line for line in lines[first + 1 : first + 9] if line.strip()), "")
        columns = [_date_column(cells_of(line, delimiter)) for line in (lines[first], following)]
        return None not in columns and _ends_in_header(above(first, delimiter))

    if not (located := find_header(lines, is_below_a_header, ";\t,|")):
        raise ValueError(
            f"{path} has no header followed by rows of a date and numbers; it begins "
            f"{lines[:2]!r:.200}. Give it a header, and dates such as 2024-12-31"
        )
    (first, delimiter), headers = located, above(*located)
    date_column = _date_column(cells_of(lines[first], delimiter)) or 0
    names = _date_first(_names(headers), date_column)[1:]
    while len(names) > 1 and not names[-1]:  # Excel may add empty columns at the end.
        names.pop()
    rows = _rows(path, lines, first, delimiter, date_column, headers[-1], len(names))
    dates, form = read_dates(path, [(number, row[0]) for number, row in rows], order)
    is_french = form.startswith("YYYYMM") and not headers[-1][0] and len(headers) > 1
    body = [(number, row[1:]) for number, row in rows]
    return Table(path, names, body, dates, form, delimiter, is_french)


def _date_column(cells: list[str]) -> int | None:
    """Return the index of the date cell. Bare digits are the last choice: they may be a volume."""
    candidates = [index for index, cell in enumerate(cells) if looks_like_date(cell) and cells[1:]]
    return min(candidates, key=lambda index: cells[index].replace(".", "").isdigit(), default=None)


def _date_first(cells: list[str], date_column: int) -> list[str]:
    return [
        *(cells[date_column : date_column + 1] or [""]),
        *cells[:date_column],
        *cells[date_column + 1 :],
    ]


def _ends_in_header(above: list[list[str]]) -> bool:
    """Tell whether the last of these rows is a header.

    It is not if a title happens to contain a date, or if the table has lost its header.
    """
    is_wide = bool(above) and len(above[-1]) > 1
    return (
        is_wide
        and not any(map(looks_like_date, above[-1]))
        and not (re.search(r"\d", above[-1][0]) and _holds_data(above[-1]))
    )


def _holds_data(cells: list[str]) -> bool:
    return any(re.fullmatch(r"[+-]?[\d.,]*\d", _plain(cell)) for cell in cells[1:])


def _names(above: list[list[str]]) -> list[str]:
    """Return the column names from the header rows.

    yfinance writes a row of fields and a row of tickers, and may add a row with only `Date`.
    """
    if not any(above[-1][1:]) and above[2:]:
        above = above[:-1]
    elif not above[1:] or above[-1][0] not in ("Price", "Ticker") or not any(above[-2][1:]):
        return above[-1]
    fields, tickers = above[-2:] if "Close" not in above[-1] else above[:-3:-1]
    return [f"{field} {ticker}" for field, ticker in zip(fields, tickers, strict=False)]


def _rows(
    path: Path,
    lines: list[str],
    first: int,
    delimiter: str,
    date_column: int,
    header: list[str],
    width: int,
) -> list[_Row]:
    """Return the data rows, with the date first, up to a footer or a second (say, annual) table."""
    rows: list[_Row] = []
    rest: list[_Row] = []  # These are the undated lines since the last dated one.
    for number, line in enumerate(lines[first:], first + 1):
        cells = cells_of(line, delimiter)
        if not any(cells) or (cells == header and not rest):
            continue
        if cells == header or (rest and len(cells) > 1 and not _holds_data(cells) and not cells[0]):
            break
        row = [*_date_first(cells, date_column), *[""] * (width + 1)]
        if not looks_like_date(row[0]):
            rest.append((number, row))
        elif rest:
            raise _undated(path, *rest[0])
        elif any(row[width + 1 :]):
            raise ValueError(f"{path}, line {number} has too many cells. Quote numbers with commas")
        else:
            rows.append((number, row[: width + 1]))
    # A line such as `Total,12` may end a table, but a line with a malformed date is an error.
    for number, row in rest:
        if re.search(r"\d", row[0]) and _holds_data(row):
            raise _undated(path, number, row)
    return rows


def _undated(path: Path, number: int, cells: list[str]) -> ValueError:
    return ValueError(f"{path}, line {number} has no date like those above it: {cells[0]!r:.100}")
