"""Reads one asset's column as prices or returns, and converts it to quarterly growth."""

import itertools
import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import date, timedelta
from statistics import median

import numpy as np

from .tables import Table

UNITS = {"prices": "prices", "percent": "returns in percent", "decimal": "returns as decimals"}

# These names of closing prices are in order of preference.
_CLOSES = (
    r"adj\w*|adj\w* close|close adj\w*",
    "close|close last",
    "price|last|dernier|zamkniecie|zuletzt|schluss|schlusskurs|\u00faltimo",
)
_NO_CLOSE = r"adj\w*? ?(open|high|low|vol)"
_RATES = re.compile(
    r"\b(yields?|rates?|rendite|taux|(us)?\d+ ?(y|yr|year|mo)|dprime|baml\w+ey"
    r"|d?gs\d+(mo)?|d?tb\d+(ms|wk)?|dff|fedfunds|sofr|d?aaa|d?baa|dfii\d+"
    r"|t10y\w+|irltlt\w+|mortgage\d+us|tnx|tyx|fvx|irx|\d+\w\wy[._ ]b)\b"
)
_FUND = re.compile(r"high[ _-]yield|\b(etf|fund|exchange)\b")
# Each frequency has its longest usual gap in days, and its number of periods per quarter.
_FREQUENCIES = {"daily": (4, 63), "weekly": (10, 13), "monthly": (35, 3), "quarterly": (100, 1)}
_HIGHEST_RATE = 25
_SMALLEST_SPLIT = 1.8
# Plausible quarterly log returns have at most this mean, and at least this standard deviation.
_STEEPEST, _CALMEST = 0.15, 0.015


@dataclass(frozen=True)
class Series:
    growth: dict[int, float]
    """The growth over the three months up to each month's end. Months count from the year 0."""
    description: str


def read_series(table: Table, column: str, asset: str, hints: Collection[str]) -> Series:
    decimal = "." if "point" in hints else "," if "comma" in hints else None
    where = f"{table.path}, column {column!r}"
    by_date: dict[date, float | None] = {}
    for day, value in zip(table.dates, table.numbers(column, decimal), strict=True):
        if by_date.setdefault(day, value) != value:
            raise ValueError(f"{where} has two values for {day}. Keep one asset in a column")
    known = {day: value for day, value in sorted(by_date.items()) if value is not None}
    if len(known) < 3:
        raise ValueError(f"{where} has only {len(known)} values. Pass a longer history")
    if len(set(known.values())) == 1:
        raise ValueError(f"{where} never changes. Name another column")
    days = list(known)
    gap = median((later - earlier).days for earlier, later in itertools.pairwise(days))
    frequency = next((name for name, (most, _) in _FREQUENCIES.items() if gap <= most), None)
    if not frequency:
        raise ValueError(f"{where} has a value every {gap:g} days. Pass quarterly data or finer")
    named = [hint for hint in UNITS if hint in hints]
    if named[1:] or (table.has_percent_signs(column) and named == ["decimal"]):
        raise ValueError(f"{where} has conflicting units. Leave out ::{named[-1]}")
    unit = (
        named[0]
        if named
        else _unit(table, column, asset, np.array(list(known.values())), frequency)
    )
    growth = _quarters(known, unit, frequency, where)
    if not named:
        _require_plausible(known, growth, unit, asset, where)
    missing = f", {len(by_date) - len(known)} missing" * (len(by_date) > len(known))
    return Series(
        growth,
        f"{where}: {len(known):,} {frequency} {UNITS[unit]}{missing}, from {days[0]} to {days[-1]} "
        f"(dates: {table.date_form})",
    )


def default_column(table: Table, asset: str) -> str:
    names = [name for name in table.names if name]
    words = {name: " ".join(re.findall(r"[^\W_]+", name.casefold())) for name in names}
    for wanted in (asset.casefold().replace("_", " "), *_CLOSES):
        # The second pattern allows a ticker after the name.
        for pattern in (wanted, f"({wanted}) .*"):
            matching = [name for name in names if re.fullmatch(pattern, words[name])]
            matching = [name for name in matching if not re.match(_NO_CLOSE, words[name])]
            if len(matching) == 1:
                return matching[0]
    if len(names) == 1:
        return names[0]
    raise ValueError(
        f"{table.path} has no single column for {asset} among {table.names!r:.300}. "
        f"Name one, as in {asset}={table.path}::{table.names[0]}"
    )


def _unit(table: Table, column: str, asset: str, values: np.ndarray, frequency: str) -> str:
    """Infer whether the values are prices, returns in percent or returns as decimals."""
    where = f"{table.path}, column {column!r}"
    # A price level stays near its previous value, and a return does not.
    is_level = np.diff(values).std() < 0.9 * values.std()
    if table.is_fama_french and not (is_level and values.max() > _HIGHEST_RATE):
        return "percent"
    context = f"{table.path.stem} {column}".casefold().replace("_", " ").replace("^", " ")
    if is_level and np.abs(values).max() < _HIGHEST_RATE:
        is_named = _RATES.search(context) and not _FUND.search(context)
        is_signed = values.min() < 0 or table.has_percent_signs(column)
        # A yield varies far more than the price of any bond fund.
        swing = (
            np.diff(np.log(np.abs(values[values != 0]))).std() * _FREQUENCIES[frequency][1] ** 0.5
        )
        if is_named or is_signed or (asset == "BONDS" and swing > 0.08):
            raise ValueError(
                f"{where} looks like yields, or a running total of returns ({values.min():g} to "
                f"{values.max():g}), not prices: a bond loses when its yield rises. Pass a bond "
                "fund's prices, or add ::prices, ::percent or ::decimal if these are not yields"
            )
    if table.has_percent_signs(column) or "%" in column:
        if is_level:
            raise ValueError(
                f"{where} looks like a running total in percent. Pass prices or returns"
            )
        return "percent"
    if is_level or values.min() > 0:
        if not is_level and (np.abs(values - 1).max() < 0.5 or values.max() < 0.5):
            raise ValueError(
                f"{where} may be prices or returns. Add ::prices, ::percent or ::decimal"
            )
        return "prices"
    spread = values.std() * _FREQUENCIES[frequency][1] ** 0.5
    if 0.35 < spread < 1 and values.min() > -1:
        raise ValueError(f"{where} has returns of an unclear unit. Add ::percent or ::decimal")
    return "decimal" if spread <= 0.35 and values.min() > -1 else "percent"


def _quarters(known: dict[date, float], unit: str, frequency: str, where: str) -> dict[int, float]:
    scale = 100 if unit == "percent" else 1
    factors = {day: v if unit == "prices" else 1 + v / scale for day, v in known.items()}
    if bad := next((day for day, value in factors.items() if value <= 0), None):
        raise ValueError(
            f"{where}: {known[bad]:g} on {bad} would mean a total loss. Empty that cell"
        )
    # Each month's end has a price level and the number of its unbroken stretch of data, because
    # returns cannot be chained across a gap.
    ends: dict[int, tuple[float, int]] = {}
    level, stretch, last = 1.0, 0, None
    longest = max(_FREQUENCIES[frequency][0], 10)
    for day, value in factors.items():
        month = 12 * day.year + day.month - 1
        month += 2 - month % 3 if frequency == "quarterly" else 0
        if unit != "prices" and (not last or (day - last).days > longest):
            level, stretch = 1.0, stretch + 1
            # This return covers a whole period, so the level at the period's start is known too.
            if longest > 10:
                ends.setdefault(month - 3 // _FREQUENCIES[frequency][1], (level, stretch))
        level, last = value if unit == "prices" else level * value, day
        if longest > 10 or (day + timedelta(7)).month != day.month:
            ends[month] = level, stretch
    return {
        month: level / ends[month - 3][0]
        for month, (level, stretch) in ends.items()
        if month - 3 in ends and ends[month - 3][1] == stretch
    }


def _require_plausible(
    known: dict[date, float], growth: dict[int, float], unit: str, asset: str, where: str
) -> None:
    """Raise ValueError if the values are implausible in their inferred unit.

    A unit from a hint is not checked, so that a hint lets unusual data through.
    """
    if unit == "prices":
        steps = np.abs(np.diff(np.log(list(known.values()))))
        if steps.max() > max(np.log(_SMALLEST_SPLIT), 8 * np.median(steps)):
            (_, before), (day, after) = list(known.items())[steps.argmax() :][:2]
            raise ValueError(
                f"{where} jumps from {before:g} to {after:g} on {day}, like a typing error or a "
                "split. Pass adjusted prices, or add ::prices if the jump is real"
            )
    elif growth:
        logs = np.log(list(growth.values()))
        is_too_calm = unit == "percent" and asset != "BONDS" and logs.std() < _CALMEST
        if abs(logs.mean()) > _STEEPEST or is_too_calm:
            raise ValueError(
                f"{where}, read as {UNITS[unit]}, would grow by {np.expm1(logs.mean()):.1%} a "
                f"quarter, give or take {logs.std():.1%}. Add ::percent, ::decimal or ::prices"
            )


def month_name(month: int) -> str:
    return f"{month // 12}-{month % 12 + 1:02}"
