import statistics

import numpy as np
import pytest

from helpers import portfolio, random_action

Action, market, settle = (
    portfolio("action").Action,
    portfolio("market"),
    portfolio("accounts").settle,
)
SHOCKS = portfolio("shocks").SHOCKS
ALL_OIL = (0, 1, 0, 0, 0)


def still_market(quarters=4, first_quarter=1.0, infra_return=0.0):
    growth = np.ones((1, quarters, 5))
    growth[:, 0] = first_quarter
    return market.Market(growth, np.zeros((1, quarters)), infra_return, "green_leaps")


@pytest.mark.parametrize(
    ("action", "world", "final_value"),
    [
        (Action(), still_market(), 1),
        (Action(ALL_OIL), still_market(), 1 - 0.005 * 1.6),
        (Action(infra_commit=0.2), still_market(first_quarter=1.1, infra_return=0.5), 0.88 + 0.3),
        (Action(put_hedge=0.05), still_market(first_quarter=0.7), (0.94 - 0.0125) * 0.9875**3),
        (Action(put_hedge=1e-6), still_market(first_quarter=0.7), 0.7),  # no free insurance
        (Action(carbon_offset_buy=0.04), still_market(), 0.99**4),
        (Action(tech_bet="green_leaps"), still_market(), 1.05),
        (Action(tech_bet="inflationary"), still_market(), 0.96),
    ],
)
def test_worked_examples(action, world, final_value):
    assert settle(action, world).real_return == pytest.approx(final_value - 1, abs=1e-5)


def test_all_oil_breaks_the_cap():
    accounts = settle(Action(ALL_OIL), still_market(quarters=12))
    assert accounts.excess_kg == pytest.approx(5 * (1 + 11 * 0.992) - 25)
    assert accounts.carbon_charge == pytest.approx(0.10368)


def ledger(action, world, path):
    """One path, in money, as docs/portfolio.md tells it."""
    locked, cash = action.infra_commit, 1 - action.infra_commit
    held, prices, kg, values = np.full(5, 0.2), 1.0, 0.0, [1.0]
    weights = np.array(action.weights)
    for quarter, growth in enumerate(world.growth[path], start=1):
        offsets = cash * action.carbon_offset_buy / 4
        kg += cash * weights @ [0.1, 5, 0.02, 0.2, 0] - 600 * offsets
        put = cash * action.put_hedge * (max(0.94 - growth.mean(), 0) / 0.05 - 1 / 4)
        positions = cash * (1 - 0.005 * abs(weights - held).sum()) * weights * growth
        held, cash = positions / positions.sum(), positions.sum() + put - offsets
        if quarter == 4:
            if action.tech_bet != "status_quo":
                cash *= 1.05 if action.tech_bet == world.winning_bet else 0.96
            cash, locked = cash + locked * (1 + world.infra_return), 0
        prices *= 1 + world.inflation[path, quarter - 1]
        values.append((cash + locked) / prices)
    return values, max(kg, 0)


@pytest.mark.parametrize("seed", range(len(SHOCKS)))
def test_accounts_equal_a_plain_ledger(seed):
    rng = np.random.default_rng(seed)
    world = market.draw_market(list(SHOCKS.values())[seed], int(rng.integers(4, 13)), rng)
    action = random_action(rng)
    accounts = settle(action, world)
    values, kg = zip(*(ledger(action, world, path) for path in range(market.PATHS)), strict=True)
    assert accounts.real_value == pytest.approx(np.array(values))
    assert accounts.carbon_kg == pytest.approx(np.array(kg))
    returns = [path[q + 1] / path[q] - 1 for path in values for q in range(len(path) - 1)]
    assert accounts.sharpe == pytest.approx(np.mean(returns) / statistics.pstdev(returns), rel=1e-3)
    falls = [max(1 - now / max(path[: q + 1]) for q, now in enumerate(path)) for path in values]
    assert accounts.drawdown == pytest.approx(np.mean(falls))


def many_paths(kind):
    rng = np.random.default_rng(0)
    worlds = [market.draw_market(SHOCKS[kind], 12, rng) for _ in range(100)]
    return [np.concatenate([vars(w)[name] for w in worlds]) for name in ("growth", "inflation")]


def test_calm_quarters_have_the_risk_of_real_sector_funds():
    returns = many_paths("rate_cut")[0][:, 4:].reshape(-1, 5) - 1
    assert returns.std(axis=0) == pytest.approx([0.1103, 0.1517, 0.1658, 0.1136, 0.0239], rel=0.07)
    observed = np.corrcoef(returns.T)[np.tril_indices(5, -1)]
    real = [0.29, 0.54, 0.39, 0.55, 0.44, 0.47, 0.10, -0.29, 0.02, 0.23]
    assert observed == pytest.approx(real, abs=0.02)


def test_a_shock_lands_in_the_first_quarter_and_its_regime_fades():
    growth, inflation = many_paths("oil_supply_cut")
    assert growth[:, 0, 1].mean() == pytest.approx(1 + 0.018 + 0.25, abs=0.01)
    stagflating = (inflation == 0.025).mean(axis=0)
    assert stagflating[:4] == pytest.approx([0, 1, 0.8, 0.64], abs=0.01)
