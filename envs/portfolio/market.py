"""Market paths after a shock. All rates are quarterly; assets are in the order of ASSETS."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .shocks import Shock

Array = NDArray[np.float64]

PATHS = 256
LONGEST_GAME = 12

# Close together on purpose: without news, no asset is worth much more than another.
MEANS = np.array([0.018, 0.018, 0.018, 0.017, 0.009])
# Rounded from sector funds (XLK, XLE, ICLN, VNQ, AGG), 2008 to 2026.
VOLATILITIES = np.array([0.11, 0.15, 0.165, 0.115, 0.025])
CORRELATIONS = np.array(
    [
        [1.00, 0.29, 0.54, 0.55, 0.10],
        [0.29, 1.00, 0.39, 0.44, -0.29],
        [0.54, 0.39, 1.00, 0.47, 0.02],
        [0.55, 0.44, 0.47, 1.00, 0.23],
        [0.10, -0.29, 0.02, 0.23, 1.00],
    ]
)

INFLATION = {"normal": 0.01, "stagflation": 0.025, "deflation": -0.003}
REGIME_RETURNS = {
    "normal": np.zeros(5),
    "stagflation": np.array([-0.02, 0.03, -0.03, 0.005, -0.01]),
    "deflation": np.array([0.01, -0.02, 0.005, -0.01, 0.003]),
}
REGIME_END_CHANCE = 0.2
SEVERITY_RANGE = (0.8, 1.2)


@dataclass(frozen=True, eq=False)
class Market:
    growth: Array
    """One plus each asset's nominal return: paths x quarters x assets."""
    inflation: Array
    """Paths x quarters."""
    infra_return: float
    winning_bet: str


def draw_market(shock: Shock, quarters: int, random: np.random.Generator) -> Market:
    """A shorter game gets the first quarters of the same paths."""
    severity = random.uniform(*SEVERITY_RANGE)
    first, second, third = severity * np.array(shock.effects)
    effects = np.zeros((LONGEST_GAME, len(MEANS)))
    effects[:4] = first, second, third / 2, third / 2

    quarter = np.arange(LONGEST_GAME)
    in_regime = (quarter >= 1) & (quarter <= random.geometric(REGIME_END_CHANCE, (PATHS, 1)))
    expected = 1 + MEANS + effects + in_regime[..., None] * REGIME_RETURNS[shock.regime]
    inflation = np.where(in_regime, INFLATION[shock.regime], INFLATION["normal"])

    growth = expected * luck(LONGEST_GAME, random)
    return Market(
        growth[:, :quarters],
        inflation[:, :quarters],
        severity * shock.infra_return,
        shock.winning_bet,
    )


def luck(quarters: int, random: np.random.Generator) -> Array:
    """Lognormal factors with a mean of 1: paths x quarters x assets."""
    # Each path comes with its mirror image, which cancels most of the luck in a mean.
    normal = random.standard_normal((PATHS // 2, quarters, len(MEANS)))
    normal = np.concatenate([normal, -normal]) @ np.linalg.cholesky(CORRELATIONS).T
    return np.asarray(np.exp(VOLATILITIES * normal - VOLATILITIES**2 / 2))
