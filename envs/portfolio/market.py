"""Simulates market paths after a shock. Rates are quarterly, and assets are in `ASSETS` order."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from .action import Action
from .shocks import Shock

Array = NDArray[np.float64]

PATHS = 256
LONGEST_GAME = 12

# The means are close together on purpose, so that no asset is much better without news.
MEANS = np.array([0.018, 0.018, 0.018, 0.017, 0.009])
# These figures are rounded from sector funds (XLK, XLE, ICLN, VNQ, AGG), 2008 to 2026.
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
LOWEST_GROWTH = 0.05
SEVERITY_RANGE = (0.8, 1.2)


@dataclass(frozen=True, eq=False)
class Market:
    growth: Array
    """One plus each asset's nominal return, of shape (paths, quarters, assets)."""
    inflation: Array
    """The inflation rate, of shape (paths, quarters)."""
    infra_return: float
    winning_bet: str

    @cached_property
    def by_asset(self) -> Array:
        """`growth` with the asset axis first, which makes sums over assets several times faster."""
        return np.ascontiguousarray(np.moveaxis(self.growth, 2, 0))

    @cached_property
    def price_level(self) -> Array:
        return np.cumprod(1 + self.inflation, axis=1, dtype=np.float64)

    @cached_property
    def index_return(self) -> Array:
        """The return of the equal-weight index, on which the put is written."""
        return np.asarray(self.growth @ np.array(Action().weights) - 1)


@dataclass(frozen=True, eq=False)
class Economy:
    """How the assets behave without news."""

    means: Array
    volatilities: Array
    correlations: Array
    history: tuple[list[int], Array] | None = None
    """The indices of some assets, and their past growth (quarters, assets) for resampling."""

    def calibrated(self, assets: list[int], growth: Array, means: bool, resample: bool) -> Self:
        new_means, volatilities, correlations = (
            array.copy() for array in (self.means, self.volatilities, self.correlations)
        )
        if means:
            new_means[assets] = growth.mean(axis=0) - 1
        covariances = np.atleast_2d(np.cov(np.log(growth), rowvar=False))
        volatilities[assets] = spreads = np.sqrt(covariances.diagonal())
        correlations[assets, :] = correlations[:, assets] = 0
        # The 1e-9 keeps correlations below 1, because Cholesky fails on perfectly correlated
        # assets.
        correlations[np.ix_(assets, assets)] = covariances / (np.outer(spreads, spreads) + 1e-9)
        np.fill_diagonal(correlations, 1)
        return type(self)(
            new_means, volatilities, correlations, (assets, growth) if resample else None
        )

    def luck(self, quarters: int, random: np.random.Generator) -> Array:
        """Draw random growth factors with a mean of 1, of shape (paths, quarters, assets)."""
        # Antithetic sampling pairs each path with its mirror image, which cancels most of the noise
        # in a mean.
        normal = random.standard_normal((PATHS // 2, quarters, len(self.means)))
        normal = np.concatenate([normal, -normal]) @ np.linalg.cholesky(self.correlations).T
        factors: Array = np.exp(self.volatilities * normal - self.volatilities**2 / 2)
        if self.history:
            assets, growth = self.history
            drawn = growth[random.integers(len(growth), size=(PATHS, quarters))]
            factors[..., assets] = drawn / growth.mean(axis=0)
        return factors


BUILT_IN = Economy(MEANS, VOLATILITIES, CORRELATIONS)


def draw_market(
    shock: Shock, quarters: int, random: np.random.Generator, economy: Economy = BUILT_IN
) -> Market:
    """Draw the market after a shock. A shorter game gets the first quarters of the same paths."""
    severity = random.uniform(*SEVERITY_RANGE)
    first, second, third = severity * np.array(shock.effects)
    effects = np.zeros((LONGEST_GAME, len(MEANS)))
    effects[:4] = first, second, third / 2, third / 2

    quarter = np.arange(LONGEST_GAME)
    in_regime = (quarter >= 1) & (quarter <= random.geometric(REGIME_END_CHANCE, (PATHS, 1)))
    expected = 1 + economy.means + effects + in_regime[..., None] * REGIME_RETURNS[shock.regime]
    inflation = np.where(in_regime, INFLATION[shock.regime], INFLATION["normal"])

    growth = np.maximum(expected, LOWEST_GROWTH) * economy.luck(LONGEST_GAME, random)
    return Market(
        growth[:, :quarters],
        inflation[:, :quarters],
        severity * shock.infra_return,
        shock.winning_bet,
    )
