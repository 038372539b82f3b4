"""A user's market files, joined on the quarters that they all cover."""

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
    """Quarters x those assets. With monthly data or finer, a quarter ends at every month."""
    files: list[Path]
    remarks: list[str]


@dataclass(frozen=True)
class _Source:
    path: Path
    column: str | None
    hints: frozenset[str]


def load_history(data: str) -> History:
    """`data` is a wide table, a folder, or ASSET=FILE::COLUMN::HINT items separated by commas."""
    sources = _sources(data)
    tables = cache(read_table)  # a wide one is read once
    series = {
        asset: _read(tables(own.path, _order(own)), asset, own)
        for asset in ASSETS
        if (own := sources.get(asset))
    }
    ends = sorted(set.intersection(*(set(each.growth) for each in series.values())))
    covered = {month - back for month in ends for back in range(3)}
    lines = [f"  {asset}: {each.description}" for asset, each in series.items()]
    if len(covered) < FEWEST_MONTHS:
        raise ValueError(
            f"too little overlap: the data have {len(covered)} months in common, and "
            f"{FEWEST_MONTHS} are needed.\n" + "\n".join(lines) + "\nPass files of the same years"
        )
    growth = np.array([[each.growth[month] for each in series.values()] for month in ends])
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
            f"  Nothing is named {', '.join(absent)}: built-in, and independent of the rest."
        )
    remarks.append("  The shocks and inflation are still invented. This is no investment advice.")
    files = sorted({each.path for each in sources.values()})
    return History([ASSETS.index(asset) for asset in series], growth, files, remarks)


def _sources(data: str) -> dict[str, _Source]:
    items = re.split(r",\s*(?=\w+=)", data)
    if not re.match(r"\w+=", data) or Path(data).exists():
        return _unnamed(_source(data))
    sources = {}
    for name, _, rest in (item.partition("=") for item in items):
        if name.upper() not in ASSETS or name.upper() in sources:
            raise ValueError(f"{name!r} is no asset, or is named twice: {', '.join(ASSETS)}")
        sources[name.upper()] = _source(rest)
    return sources


def _source(text: str) -> _Source:
    path, *parts = text.strip().split("::")
    columns = [each for each in parts if each.casefold() not in _HINTS]
    if columns[1:]:
        raise ValueError(f"{text!r} names two columns. Hints are {', '.join(sorted(_HINTS))}")
    return _Source(
        Path(path).expanduser(),
        next(iter(columns), None),
        frozenset(map(str.casefold, parts)) & _HINTS,
    )


def _unnamed(source: _Source) -> dict[str, _Source]:
    """Files or columns that have the assets' names."""
    if source.path.is_dir():
        files = sorted(source.path.glob("*.[ctCT][sxSX][vtVT]"))
        found = {_as_asset(each.stem): replace(source, path=each) for each in files}
    else:
        names = read_table(source.path, _order(source)).names
        found = {_as_asset(each): replace(source, column=each) for each in names}
    if not found.keys() & set(ASSETS):
        raise ValueError(
            f"nothing in {source.path} is called {', '.join(ASSETS)}. Say which asset is which, as "
            "in TECH=xlk.csv,OIL=prices.csv::XLE"
        )
    return {asset: found[asset] for asset in ASSETS if asset in found}


def _as_asset(name: str) -> str:
    return re.sub(r"[ -]", "_", name.upper())


def _order(source: _Source) -> str | None:
    return next(iter(source.hints & ORDERS.keys()), None)


def _read(table: Table, asset: str, source: _Source) -> Series:
    wanted = (source.column or default_column(table, asset)).casefold()
    # A ticker alone means its close.
    for name in (wanted, f"adj close {wanted}", f"close {wanted}"):
        if len(found := [each for each in table.names if each.casefold() == name]) == 1:
            return read_series(table, found[0], asset, source.hints)
    raise ValueError(f"{source.path} has not exactly one column {wanted!r}: {table.names!r:.300}")
