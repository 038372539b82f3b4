"""One price history in every layout, against pandas and empyrical."""

import empyrical
import numpy as np
import pandas as pd
import pytest

from helpers import portfolio, random_action, run_cli
from playtune.games.loading import load_game
from playtune.utils.errors import ConfigError

DAYS = pd.bdate_range("2015-01-01", "2019-12-31")
RNG = np.random.default_rng(0)
SHARED = RNG.normal(0, 0.007, (len(DAYS), 1))
WIDE = pd.DataFrame(
    (2000 * np.exp((SHARED + RNG.normal(3e-4, 0.007, (len(DAYS), 5))).cumsum(axis=0))).round(2),
    DAYS,
    ["TECH", "OIL", "GREEN", "REAL_ESTATE", "BONDS"],
)
PRICES = WIDE["TECH"]
MONTHLY = WIDE.resample("ME").last()
QUARTERS = (MONTHLY / MONTHLY.shift(3)).dropna()
RETURNS = MONTHLY["TECH"].pct_change().dropna()


def lines(header, row, values=PRICES):
    return "\n".join([header, *(row(day, value) for day, value in values.items())]) + "\n"


def continental(value):
    return f"{value:,.2f}".translate(str.maketrans(",.", ".,"))


LAYOUTS = {
    "yahoo": lines(
        "Date,Open,High,Low,Close,Adj Close,Volume", lambda d, v: f"{d:%F},1,1,1,7,{v},0"
    )
    + "2019-12-28,null,null,null,null,null,null\n",
    "old yahoo": lines(
        "Date,Open,High,Low,Close,Volume,Adj Close",
        lambda d, v: f"{d:%F},1,1,1,7,0,{v}",
        PRICES[::-1],
    ),
    "yfinance": lines(
        "Price,Close,High\nTicker,LOW,LOW\nDate,,", lambda d, v: f"{d:%F} 00:00:00-05:00,{v},1"
    ),
    "yfinance by ticker": lines(",XLK,XLK\n,Open,Close\nDate,,", lambda d, v: f"{d:%F},1,{v}"),
    "adjusted": lines("day,close,adjOpen,adjClose,,", lambda d, v: f"{d:%F},7,1,{v},,") + "Total,9",
    "months from excel": lines("Month,Price", lambda d, v: f"{d:%b-%y},{v}", MONTHLY["TECH"]),
    "date last": lines("Volume,Close,Date\n-,-,-", lambda d, v: f"20150101,{v},{d:%F}"),
    "polish stooq": lines("Data,Otwarcie,Zamkniecie,Wolumen", lambda d, v: f"{d:%F},1,{v},5"),
    "fred": lines("DATE,SP500", lambda d, v: f"{d:%F},{v}") + "2019-12-28,.\n2019-12-29,\n",
    "investing": lines(
        '\ufeff"Date","Price","Vol.","Change %"',
        lambda d, v: f'"{d:%m/%d/%Y}","{v:,.2f}","","-0.43%"',
        PRICES[::-1],
    ),
    "french investing": lines(
        '"Date","Dernier","Vol."', lambda d, v: f'"{d:%d/%m/%Y}","{continental(v)}","10,68M"'
    ),
    "nasdaq": lines("Date,Close/Last,Volume", lambda d, v: f"{d:%m/%d/%Y},${v},9", PRICES[::-1]),
    "excel": lines(
        "sep=;\nKurse f\u00fcr Fonds;\nDatum;Schlusskurs",
        lambda d, v: f"{d:%d.%m.%Y};{continental(v)} \u20ac",
    )
    .replace("\n", "\r\n")
    .encode("cp1252"),
    "semicolons and points": lines("Date;Close", lambda d, v: f"{d:%d.%m.%y};{v}"),
    "unicode text": lines("Date\tClose", lambda d, v: f"{d:%b %d, %Y}\t{v}").encode("utf-16"),
    "fama-french": lines(
        "Made from the 202102 database.\n\n,TECH,RF\n201412,-99.99,0.1",
        lambda d, v: f"{d:%Y%m},  {100 * v:9.6f},  0.22",
        RETURNS,
    )
    + "\n Annual Factors\n,TECH,RF\n  2016, 29.47, 3.12\n\nCopyright\n",
    "decimal returns": lines("month,fund", lambda d, v: f"{d:%Y-%m},{v}", RETURNS),
    "daily returns": lines("day,fund", lambda d, v: f"{d:%F},{100 * v}%", PRICES.pct_change()[1:]),
}


def history(tmp_path, text, hint="", asset="TECH"):
    (file := tmp_path / "my prices, 2019.csv").write_bytes(
        text if isinstance(text, bytes) else text.encode()
    )
    game = load_game("portfolio", {"data": f"{asset}={file}{hint}", "resample": True})
    return game.economy.history[1][:, 0], "\n".join(game.remarks())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_quarters(layout, tmp_path):
    growth, said = history(tmp_path, LAYOUTS[layout])
    np.testing.assert_allclose(growth, QUARTERS["TECH"], rtol=1e-6)
    assert "59 months in common, from 2015-02 to 2019-12" in said and "investment advice" in said


def test_returns_are_not_chained_across_a_gap(tmp_path):
    growth, _ = history(
        tmp_path, lines("d,r", lambda d, v: f"{d:%F},{v}", RETURNS.drop("2017-06-30"))
    )
    expected = QUARTERS["TECH"].drop(["2017-06-30", "2017-07-31", "2017-08-31"])
    np.testing.assert_allclose(growth, expected)


def test_quarterly_prices_and_dates_that_need_a_hint(tmp_path):
    ends = MONTHLY["TECH"][2::3]
    text = lines("d,p", lambda d, v: f"01/{d:%m/%Y},{v}", ends)
    with pytest.raises(ConfigError, match="dates are ambiguous"):
        history(tmp_path, text)
    growth, said = history(tmp_path, text, "::dmy")
    np.testing.assert_allclose(growth, (ends / ends.shift()).dropna())
    assert "20 quarterly prices" in said


PLAIN = lines("Date,Close", lambda d, v: f"{d:%F},{v}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lines("DATE,DGS10", lambda d, v: f"{d:%F},{v / 1000}"), "looks like yields"),
        (lines("Date,Close", lambda d, v: f"{d:%F},{v / 500 - 4}"), "looks like yields"),
        (lines("Date,Close", lambda d, v: f"{d:%F},{v / 500 - 2}"), "looks like yields"),
        (lines("Date,Close", lambda d, v: f"{d:%F},{v}", PRICES[:300]), "too little overlap"),
        (lines("Date;Close", lambda d, v: f"{d:%F};{v:,.0f}"), "::point or ::comma"),
        (lines("Date,Close", lambda d, v: f"{d:%F},{v:,.2f}"), "line 2 has too many cells"),
        (lines("Date,Close", lambda d, v: f"{d:%F},{v}", PRICES[::260]), "every 364 days"),
        (lines("Date,Close", lambda d, v: f"{d:%F},7"), "never changes"),
        (PLAIN + "2015-01-02,5\n", "two values for 2015-01-02"),
        (PLAIN + "2020-01-31,#REF!\n", "'#REF!' in 'Close' is not a number"),
        (PLAIN + "2020-01-31,3\n", "typing error or a split"),
        (lines("Date,Close", lambda d, v: f"{d:%F},{v / (1 + (d.year > 2017))}"), "or a split"),
        (lines("d,r", lambda d, v: f"{d:%F},{0.12 + 3 * v}", RETURNS), "Add ::percent"),
        (lines("d,r", lambda d, v: f"{d:%F},{v / 20 - 50}%"), "running total"),
        (lines("Date,US10Y", lambda d, v: f"{d:%F},{3 + v / 5000}"), "looks like yields"),
        (
            lines("Date,A,Date,Close", lambda d, v: f"{d:%F},1,{d.year - 4}-01-01,{v}"),
            "columns of dates",
        ),
        (lines("Date,Close,,", lambda d, v: f"{d:%F},{v:,.2f},"), "too many cells"),
        (PLAIN + "43861,2000.5\n43862,2001.5\n", "has no date"),
        (PLAIN + "\n2020-01-xx,2000\n2020-02-xx,2001\n2020-03-31,2000\n", "has no date"),
        (PLAIN + "2020-01-3x,2000\n", "has no date"),
        (PLAIN.replace("Close\n", "Close\n2014-12-3x,2000\n"), "has no header"),
        (PLAIN + "2020-02-31,2000\n", "is not a date"),
        (PLAIN + "oops,1\n2020-01-31,2000\n", "has no date"),
        (PLAIN.partition("\n")[2], "has no header"),
        (b"PK\x03\x04", "is a workbook"),
    ],
    ids=range(25),
)
def test_what_cannot_be_understood_is_named(text, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        history(tmp_path, text, asset="BONDS")


@pytest.mark.parametrize("resample", [False, True])
def test_paths_have_the_means_spreads_and_correlations_of_the_data(tmp_path, resample):
    WIDE.to_csv(tmp_path / "wide.csv")
    options = {"data": str(tmp_path / "wide.csv"), "resample": resample}
    economy = load_game("portfolio", options).economy
    paths = ((1 + economy.means) * economy.luck(100, np.random.default_rng(0))).reshape(-1, 5)
    np.testing.assert_allclose(paths.mean(axis=0), QUARTERS.mean(), atol=2e-3)
    np.testing.assert_allclose(np.log(paths).std(axis=0), np.log(QUARTERS).std(), rtol=0.03)
    np.testing.assert_allclose(np.corrcoef(np.log(paths).T), np.log(QUARTERS).corr(), atol=0.03)
    is_past = np.isclose(paths[:50, None], QUARTERS.to_numpy()).all(axis=2).any(axis=1)
    assert is_past.all() if resample else not is_past.any()


def test_a_folder_of_files_equals_the_wide_table(tmp_path):
    (tmp_path / "each").mkdir()
    WIDE.to_csv(tmp_path / "wide.csv")
    for asset in WIDE:
        WIDE[asset].rename("Close").to_csv(tmp_path / f"each/{asset.lower()}.csv")
    games = [load_game("portfolio", {"data": str(tmp_path / n)}) for n in ("each", "wide.csv")]
    np.testing.assert_array_equal(*(each.match("final", 3).market.growth for each in games))


def test_a_trained_policy_is_scored_on_resampled_paths(smoke_run, tmp_path, capsys):
    WIDE.to_csv(tmp_path / "wide.csv")
    options = ["--data", tmp_path / "wide.csv", "--set", "game.resample=true"]
    assert run_cli("eval", smoke_run, *options, "--out", tmp_path / "out") == 0
    assert "column 'OIL': 1,304 daily prices, from 2015-01-01" in capsys.readouterr().out
    ours, theirs = (
        pd.read_json(run / "episodes/final_model.jsonl", lines=True)
        for run in (tmp_path / "out", smoke_run)
    )
    assert ours["action"].equals(theirs["action"]) and not ours["score"].equals(theirs["score"])


def test_sharpe_and_drawdown_are_empyricals():
    rng, game = np.random.default_rng(0), load_game("portfolio", {})
    for seed in range(5):
        accounts = portfolio("accounts").settle(
            random_action(rng), game.match("train", seed).market
        )
        returns = pd.DataFrame(accounts.real_value.T).pct_change().to_numpy()[1:]
        # Ours divides by n, and empyrical by n - 1.
        sharpe = empyrical.sharpe_ratio(returns.ravel(), annualization=1)
        assert accounts.sharpe == pytest.approx(sharpe, rel=3e-4)
        assert accounts.drawdown == pytest.approx(-empyrical.max_drawdown(returns).mean())
