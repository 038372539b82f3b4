"""Market paths after a shock. All rates are quarterly; assets are in the order of ASSETS."""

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
LOWEST_GROWTH = 0.05
SEVERITY_RANGE = (0.8, 1.2)


@dataclass(frozen=True, eq=False)
class Market:
    growth: Array
    """One plus each asset's nominal return: paths x quarters x assets."""
    inflation: Array
    """Paths x quarters."""
    infra_return: float
    winning_bet: str

    @cached_property
    def by_asset(self) -> Array:
        """`growth` with the assets first, where sums over them are several times faster."""
        return np.ascontiguousarray(np.moveaxis(self.growth, 2, 0))

    @cached_property
    def price_level(self) -> Array:
        return np.cumprod(1 + self.inflation, axis=1, dtype=np.float64)

    @cached_property
    def index_return(self) -> Array:
        """That of equal weights, on which the put is written."""
        return np.asarray(self.growth @ np.array(Action().weights) - 1)


@dataclass(frozen=True, eq=False)
class Economy:
    """How the assets behave without news."""

    means: Array
    volatilities: Array
    correlations: Array
    history: tuple[list[int], Array] | None = None
    """Some assets and their past growth, quarters x assets, to draw their luck from."""

    def calibrated(self, assets: list[int], growth: Array, means: bool, resample: bool) -> Self:
        own_means, volatilities, correlations = (
            each.copy() for each in (self.means, self.volatilities, self.correlations)
        )
        if means:
            own_means[assets] = growth.mean(axis=0) - 1
        covariances = np.atleast_2d(np.cov(np.log(growth), rowvar=False))
        volatilities[assets] = spreads = np.sqrt(covariances.diagonal())
        correlations[assets, :] = correlations[:, assets] = 0
        # A shade under, since Cholesky fails on two assets that move as one.
        correlations[np.ix_(assets, assets)] = covariances / (np.outer(spreads, spreads) + 1e-9)
        np.fill_diagonal(correlations, 1)
        return type(self)(
            own_means, volatilities, correlations, (assets, growth) if resample else None
        )

    def luck(self, quarters: int, random: np.random.Generator) -> Array:
        """Factors with a mean of 1: paths x quarters x assets."""
        # Each path comes with its mirror image, which cancels most of the luck in a mean.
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
    """A shorter game gets the first quarters of the same paths."""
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
