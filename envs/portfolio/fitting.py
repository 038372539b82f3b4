"""Searches for the one action that does best on a set of markets."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .accounts import settle
from .action import ASSETS, BETS, LIMITS, Action
from .market import Array, Market


def best_action(markets: Sequence[Market]) -> Action:
    """Return the best action that a local search finds, starting from each single asset.

    The bet pays independently of the other fields, so it is chosen last.
    """
    from scipy.optimize import minimize

    def worth(action: Action) -> float:
        accounts = [settle(action, market) for market in markets]
        return float(np.mean([account.real_return - account.carbon_charge for account in accounts]))

    size = len(ASSETS) + len(LIMITS)
    searches = [
        minimize(
            lambda point: -worth(_action_at(point)),
            start,
            method="SLSQP",
            bounds=[(0, 1)] * size,
            constraints={"type": "eq", "fun": lambda point: point[: len(ASSETS)].sum() - 1},
            options={"ftol": 1e-5},
        )
        for start in np.eye(len(ASSETS), size)
    ]
    best = _action_at(min(searches, key=lambda search: search.fun).x.round(3))
    return max((replace(best, tech_bet=bet) for bet in BETS), key=worth)


def _action_at(point: Array) -> Action:
    """Convert a point to an action: five weights, then each amount as a share of its limit."""
    weights, shares = np.split(point.clip(0, 1), [len(ASSETS)])
    infra, offsets, put = (shares * list(LIMITS.values())).tolist()
    return Action(tuple((weights / weights.sum()).tolist()), infra, offsets, put)
