"""Reads a column of dates. Whether the day or the month comes first is never guessed."""

import re
from collections.abc import Sequence
from datetime import date
from pathlib import Path

# Any UTC offset is ignored, because the local day is the one that counts.
_TIME = r"(?:[T ]+\d{1,2}:\d\d.*)?"
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec"
_UNAMBIGUOUS = {
    "year first": rf"(?P<y>\d{{4}})[-/.](?P<m>\d\d?)[-/.](?P<d>\d\d?){_TIME}",
    "YYYYMMDD": r"(?P<y>(?:18|19|20)\d\d)(?P<m>[01]\d)(?P<d>[0-3]\d)",
    "YYYYMM": r"(?P<y>(?:18|19|20)\d\d)(?P<m>[01]\d)",
    "months": r"(?P<y>\d{4})[-/M](?P<m>\d\d?)",
    "months first": r"(?P<m>\d\d?)[-/.](?P<y>\d{4})",
    "named months and years": r"(?P<m>[A-Za-z]{3})[a-z]*[- ](?P<y>\d{4}|\d\d)",
    "years and named months": r"(?P<y>\d{4})[- ](?P<m>[A-Za-z]{3})[a-z]*",
    "quarters": r"(?P<y>\d{4})[- ]?Q(?P<q>[1-4])",
    "named months": r"(?P<m>[A-Za-z]{3})[a-z]*\.? (?P<d>\d\d?),? (?P<y>\d{4})",
    "days and named months": r"(?P<d>\d\d?)[- ](?P<m>[A-Za-z]{3})[a-z]*[- ](?P<y>\d{4}|\d\d)",
}
_EITHER = {
    "day first": rf"(?P<d>\d\d?)[-/.](?P<m>\d\d?)[-/.](?P<y>\d{{4}}|\d\d){_TIME}",
    "month first": rf"(?P<m>\d\d?)[-/](?P<d>\d\d?)[-/](?P<y>\d{{4}}|\d\d){_TIME}",
}
_FORMS = {name: re.compile(pattern) for name, pattern in (_UNAMBIGUOUS | _EITHER).items()}
ORDERS = {"dmy": "month first", "mdy": "day first"}
"""For each hint of a date order, the form that it rules out."""


def looks_like_date(text: str) -> bool:
    return any(pattern.fullmatch(text) for pattern in _FORMS.values())


def read_dates(
    path: Path, cells: Sequence[tuple[int, str]], order: str | None
) -> tuple[list[date], str]:
    """Parse the dates from (line number, text) pairs. Return them and the name of their form."""
    readings: dict[str, list[date]] = {
        name: [] for name in _FORMS if name != ORDERS.get(order or "")
    }
    for line, text in cells:
        for name in list(readings):
            if day := _date(_FORMS[name].fullmatch(text)):
                readings[name].append(day)
            else:
                del readings[name]
        if not readings:
            raise ValueError(
                f"{path}, line {line}: {text!r} is not a date like those above it. "
                "Write all dates as YYYY-MM-DD"
            )
    (form, dates), *others = readings.items()
    if others and others[0][1] != dates:
        raise ValueError(
            f"{path}: the dates are ambiguous, since none has a day above 12 (the last is "
            f"{cells[-1][1]}). Add ::dmy or ::mdy to the file's name"
        )
    return dates, form


def _date(match: re.Match[str] | None) -> date | None:
    if not match:
        return None
    parts, year = match.groupdict(), int(match["y"])
    if year < 100:  # Prices are from the past, so a two-digit year is never in the future.
        year += 2000 if 2000 + year <= date.today().year else 1900
    month = parts.get("m") or str(3 * int(parts["q"]))
    try:
        number = int(month) if month.isdigit() else _MONTHS.split().index(month.lower()) + 1
        return date(year, number, int(parts.get("d") or 1))
    except ValueError:
        return None
