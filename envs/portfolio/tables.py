"""Finds the table in a market-data export: its header, its dates and its columns of numbers."""

import csv
import itertools
import json
import re
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from .dates import looks_like_date, read_dates

MAX_FILE_BYTES = 64 * 2**20
_HEADER_LINES = 100
_MISSING = {"", ".", "-", "--", "null", "nan", "na", "n/a", "#n/a", "nd", "none"}
_GAP_CODES = (-99.99, -999)  # of the Fama-French library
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
    """Of the columns after the dates. Those of yfinance are such as `Close XLK`."""
    rows: list[_Row]
    """Each one's line, and its cells after the date."""
    dates: list[date]
    date_form: str
    delimiter: str
    is_fama_french: bool

    def numbers(self, name: str, decimal: str | None) -> list[float | None]:
        """None where a value is missing."""
        cells = [(line, row[self.names.index(name)]) for line, row in self.rows]
        plain = [(line, _plain(cell)) for line, cell in cells]
        given = [(line, text) for line, text in plain if text.casefold() not in _MISSING]
        marks = [decimal] if decimal else list(_STYLES)
        for (line, text), mark in itertools.product(given, marks):
            if mark in marks and not (_STYLES[mark].fullmatch(text) and re.search(r"\d", text)):
                marks = [each for each in marks if each != mark]
            if not marks:
                raise ValueError(
                    f"{self.path}, line {line}: {text!r:.50} in {name!r} is not a number like "
                    "those above it. Mend it, or leave the cell empty"
                )
        readings = [{line: _value(text, mark) for line, text in given} for mark in marks]
        # Between commas, and with no comma in any number, a point is a decimal point.
        may_differ = self.delimiter != "," or any("," in text for _, text in given)
        if may_differ and readings[0] != readings[-1]:
            raise ValueError(
                f"{self.path}: numbers such as {given[0][1]} in {name!r} may have a decimal point "
                "or a thousands separator. Add ::point or ::comma to name the decimal mark"
            )
        values = [readings[0].get(line) for line, _ in cells]
        return [None if each in _GAP_CODES else each for each in values]

    def has_percent_signs(self, name: str) -> bool:
        return any("%" in row[self.names.index(name)] for _, row in self.rows)


def _plain(cell: str) -> str:
    return re.sub(r"^\((.*)\)$", r"-\1", _DECORATION.sub("", cell).replace("\u2212", "-"))


def _value(text: str, mark: str) -> float:
    return float(text.replace("," if mark == "." else ".", "").replace(",", "."))


def read_table(path: Path, order: str | None) -> Table:
    """`order` is dmy or mdy, for dates that could be either."""
    lines = _read(path).split("\n")
    for first, line in enumerate(lines[:_HEADER_LINES]):
        for delimiter in ";\t,|":
            cells = _cells(line, delimiter)
            dated = next((i for i, cell in enumerate(cells[:3]) if looks_like_date(cell)), None)
            above = [_cells(each, delimiter) for each in lines[:first] if each.strip(" ,;\t|")]
            if dated is not None and any(cells[dated + 1 :]) and _ends_in_header(above):
                names = _names(above)[dated + 1 :]
                rows = _rows(path, lines, first, delimiter, dated, above[-1], len(names))
                dates, form = read_dates(path, [(n, row[0]) for n, row in rows], order)
                is_french = form.startswith("YYYYMM") and not above[-1][0] and len(above) > 1
                body = [(number, row[1:]) for number, row in rows]
                return Table(path, names, body, dates, form, delimiter, is_french)
    raise ValueError(
        f"{path} has no header followed by rows of a date and numbers; it begins "
        f"{lines[0]!r:.100}. Save it as CSV, with a header"
    )


def _read(path: Path) -> str:
    if not path.is_file():
        raise ValueError(f"There is no file at {path.absolute()}")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB. Pass daily data or coarser")
    data = path.read_bytes()
    if data.startswith((b"PK", b"\xd0\xcf", b"\x1f\x8b", b"PAR1")):
        raise ValueError(f"{path} is a workbook or an archive. Save its table as CSV")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")  # Excel's; dates and numbers are ASCII
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")


def _cells(line: str, delimiter: str) -> list[str]:
    reader = csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True)
    return [each.strip() for each in next(reader, [])]


def _ends_in_header(above: list[list[str]]) -> bool:
    """Not so where a title happens to hold a date, or a table has lost its header."""
    return bool(above) and len(above[-1]) > 1 and not any(map(looks_like_date, above[-1]))


def _names(above: list[list[str]]) -> list[str]:
    if not any(above[-1][1:]) and above[2:]:  # yfinance: Price, Ticker, and a line with Date alone
        pairs = list(zip(above[-3], above[-2], strict=False))
        if above[-3][0] == "Ticker":
            pairs = [(field, ticker) for ticker, field in pairs]
        return [f"{field} {ticker}" for field, ticker in pairs]
    return above[-1]


def _rows(
    path: Path,
    lines: list[str],
    first: int,
    delimiter: str,
    dated: int,
    header: list[str],
    width: int,
) -> list[_Row]:
    """From the date on, and up to a footer or another table, such as an annual one."""
    rows: list[_Row] = []
    stray: tuple[int, str] | None = None
    for number, line in enumerate(lines[first:], first + 1):
        cells = _cells(line, delimiter)
        if not any(cells) or (cells == header and not stray):
            continue
        own = [*cells[dated:], *[""] * (width + 1)]
        if stray and cells == header:
            break
        if not looks_like_date(own[0]):
            stray = stray or (number, line)
        elif stray:
            raise ValueError(f"{path}, line {stray[0]}: {stray[1]!r:.100} has no date. Mend it")
        elif any(own[width + 1 :]):
            raise ValueError(f"{path}, line {number} has too many cells. Quote numbers with commas")
        else:
            rows.append((number, own[: width + 1]))
    return rows
