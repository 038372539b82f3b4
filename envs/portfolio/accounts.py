"""Computes an action's returns and emissions. The fund starts at 1, with equal weights."""

from dataclasses import dataclass

import numpy as np

from .action import LIMITS, Action
from .market import Array, Market

TRADING_COST = 0.005
LOCKED_QUARTERS = 4
PUT_STRIKE = -0.06
BET_WIN, BET_LOSS = 0.05, -0.04
KG_PER_QUARTER = np.array([0.1, 5.0, 0.02, 0.2, 0.0])
KG_PER_OFFSET = 600.0
CAP_KG_PER_QUARTER = 25 / 12
CHARGE_PER_KG = 0.003


@dataclass(frozen=True, eq=False)
class Accounts:
    """The fund's value and emissions on each market path, after all costs."""

    real_value: Array
    """The value after inflation, of shape (paths, quarters + 1). It starts at 1."""
    carbon_kg: Array

    @property
    def real_return(self) -> float:
        return float(self.real_value[:, -1].mean() - 1)

    @property
    def excess_kg(self) -> float:
        cap = CAP_KG_PER_QUARTER * (self.real_value.shape[1] - 1)
        return float(np.maximum(self.carbon_kg - cap, 0).mean())

    @property
    def carbon_charge(self) -> float:
        return CHARGE_PER_KG * self.excess_kg

    @property
    def sharpe(self) -> float:
        """The mean of all real quarterly returns over their standard deviation, not annualised."""
        returns = self.real_value[:, 1:] / self.real_value[:, :-1] - 1
        return float(returns.mean() / (returns.std() + 1e-6))

    @property
    def drawdown(self) -> float:
        """The maximum drawdown of each path, averaged over the paths."""
        peaks = np.maximum.accumulate(self.real_value, axis=1)
        return float((1 - self.real_value / peaks).max(axis=1).mean())


def settle(action: Action, market: Market) -> Accounts:
    weights = np.array(action.weights)
    liquid = (1 - action.infra_commit) * np.cumprod(_liquid_growth(action, market), axis=1)
    # Infrastructure is carried at cost until it matures; then it joins the liquid part.
    maturity = LOCKED_QUARTERS - 1
    payout = action.infra_commit * (1 + market.infra_return)
    liquid[:, maturity:] *= 1 + payout / liquid[:, [maturity]]
    value = liquid.copy()
    value[:, :maturity] += action.infra_commit

    # Sum the unlocked money at the start of each quarter.
    invested = 1 - action.infra_commit + liquid[:, :-1].sum(axis=1)
    net_kg_per_quarter = weights @ KG_PER_QUARTER - KG_PER_OFFSET * action.carbon_offset_buy / 4
    real_value = value / market.price_level
    return Accounts(np.insert(real_value, 0, 1.0, axis=1), invested * max(net_kg_per_quarter, 0))


def _liquid_growth(action: Action, market: Market) -> Array:
    """Return one plus the return of the unlocked money, of shape (paths, quarters)."""
    weights = np.array(action.weights)
    growth: Array = np.einsum("a,apq", weights, market.by_asset)
    # Each quarter starts by rebalancing from the drifted weights to the chosen weights.
    turnover = np.empty_like(growth)
    turnover[:, 0] = np.abs(weights - Action().weights).sum()
    turnover[:, 1:] = np.einsum("a,apq", weights, np.abs(market.by_asset / growth - 1))[:, :-1]
    growth *= 1 - TRADING_COST * turnover

    cover = action.put_hedge / LIMITS["put_hedge"]
    growth += cover * np.maximum(PUT_STRIKE - market.index_return, 0)
    growth -= (action.put_hedge + action.carbon_offset_buy) / 4  # Both amounts are yearly shares.
    if action.tech_bet != "status_quo":
        won = action.tech_bet == market.winning_bet
        growth[:, LOCKED_QUARTERS - 1] *= 1 + (BET_WIN if won else BET_LOSS)
    return growth
