"""Loads a user's market files, and joins them on the quarters that they all cover."""

import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from .action import ASSETS
from .dates import ORDERS
from .market import Array
from .series import UNITS, Series, default_column, month_name, read_series
from .tables import Table, read_table

FEWEST_MONTHS = 24
_HINTS = {*UNITS, *ORDERS, "point", "comma"}


@dataclass(frozen=True, eq=False)
class History:
    assets: list[int]
    growth: Array
    """Growth factors, of shape (quarters, assets).

    With monthly or finer data, the quarters overlap: one ends in every month.
    """
    files: list[Path]
    remarks: list[str]


@dataclass(frozen=True)
class _Source:
    path: Path
    column: str | None
    hints: frozenset[str]


def load_history(data: str) -> History:
    """Load the market data that `data` names.

    `data` is a table with a column per asset, a folder, or comma-separated items of the form
    ASSET=FILE::COLUMN::HINT.
    """
    sources = _sources(data)
    tables = cache(read_table)  # A table with several assets is read only once.
    series = {
        asset: _read(tables(source.path, _order(source)), asset, source)
        for asset in ASSETS
        if (source := sources.get(asset))
    }
    ends = sorted(set.intersection(*(set(column.growth) for column in series.values())))
    covered = {month - back for month in ends for back in range(3)}
    lines = [f"  {asset}: {column.description}" for asset, column in series.items()]
    if len(covered) < FEWEST_MONTHS:
        raise ValueError(
            f"too little overlap: the data have {len(covered)} months in common, and "
            f"{FEWEST_MONTHS} are needed.\n" + "\n".join(lines) + "\nPass files for the same years"
        )
    growth = np.array([[column.growth[month] for column in series.values()] for month in ends])
    figures = zip(series, growth.mean(axis=0) - 1, np.log(growth).std(axis=0, ddof=1), strict=True)
    remarks = [
        "Market data:",
        *lines,
        f"  {len(covered)} months in common, from {month_name(min(covered))} to "
        f"{month_name(ends[-1])}. Quarterly mean and volatility:",
        "  " + "; ".join(f"{asset} {mean:+.1%}, {spread:.1%}" for asset, mean, spread in figures),
    ]
    if absent := [asset for asset in ASSETS if asset not in series]:
        remarks.append(
            f"  There is no data for {', '.join(absent)}. Assets without data keep their built-in "
            "figures, and are independent of the assets with data."
        )
    remarks.append("  The shocks and inflation are still invented. This is not investment advice.")
    files = sorted({source.path for source in sources.values()})
    return History([ASSETS.index(asset) for asset in series], growth, files, remarks)


def _sources(data: str) -> dict[str, _Source]:
    items = re.split(r",\s*(?=\w+=)", data)
    if not re.match(r"\w+=", data) or Path(data).exists():
        return _unnamed(_source(data))
    sources = {}
    for name, _, rest in (item.partition("=") for item in items):
        if name.upper() not in ASSETS or name.upper() in sources:
            raise ValueError(
                f"{name!r} is not an asset, or is named twice. The assets are {', '.join(ASSETS)}"
            )
        sources[name.upper()] = _source(rest)
    return sources


def _source(text: str) -> _Source:
    path, *parts = text.strip().split("::")
    columns = [part for part in parts if part.casefold() not in _HINTS]
    if columns[1:]:
        raise ValueError(
            f"{text!r} names more than one column. The valid hints are {', '.join(sorted(_HINTS))}"
        )
    return _Source(
        Path(path).expanduser(),
        next(iter(columns), None),
        frozenset(map(str.casefold, parts)) & _HINTS,
    )


def _unnamed(source: _Source) -> dict[str, _Source]:
    """Find the files or columns that are named after the assets."""
    if source.path.is_dir():
        files = sorted(source.path.glob("*.[ctCT][sxSX][vtVT]"))
        sources = {_as_asset(file.stem): replace(source, path=file) for file in files}
    else:
        names = read_table(source.path, _order(source)).names
        sources = {_as_asset(name): replace(source, column=name) for name in names}
    if not sources.keys() & set(ASSETS):
        raise ValueError(
            f"nothing in {source.path} is called {', '.join(ASSETS)}. Say which asset is which, as "
            "in TECH=xlk.csv,OIL=prices.csv::XLE"
        )
    return {asset: sources[asset] for asset in ASSETS if asset in sources}


def _as_asset(name: str) -> str:
    return re.sub(r"[ -]", "_", name.upper())


def _order(source: _Source) -> str | None:
    return next(iter(source.hints & ORDERS.keys()), None)


def _read(table: Table, asset: str, source: _Source) -> Series:
    wanted = (source.column or default_column(table, asset)).casefold()
    # A ticker alone means that ticker's closing price.
    for name in (wanted, f"adj close {wanted}", f"close {wanted}"):
        if len(columns := [column for column in table.names if column.casefold() == name]) == 1:
            return read_series(table, columns[0], asset, source.hints)
    raise ValueError(
        f"{source.path} must have exactly one column {wanted!r}. "
        f"Its columns are {table.names!r:.300}"
    )
