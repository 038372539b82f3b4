"""The confidence interval that verdicts, stage comparisons and ablations all use.

It is Gaffke's bound (2005), which Learned-Miller and Thomas (2019) also describe. To compute each
bound, one extra value at that end of the range is added to the sample. This value stands for a rare
result that the sample has missed. The bound is then a quantile of the Bayesian bootstrap. For right
and wrong answers this gives the Clopper-Pearson interval, and with many units it approaches the t
interval.
"""

import math
from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Any, TypedDict

MISS = 0.05
"""The probability that an interval misses the true value. Half of it is in each tail."""
POWER = 0.8


class Interval(TypedDict):
    """A mean and its bounds. The bounds are None if the spread is unknown, as with one unit."""

    mean: float
    lo: float | None
    hi: float | None


def interval(
    values: Sequence[float],
    lowest: float,
    highest: float,
    miss: float = MISS,
    weights: Sequence[float] | None = None,
) -> Interval:
    """Return an interval for the mean of independent values.

    `lowest` and `highest` are the limits of a value that has not been observed.
    """
    import numpy as np

    sample = np.asarray(values, dtype=float)
    sizes = np.ones(len(sample)) if weights is None else np.asarray(weights, dtype=float)
    mean = math.fsum(sample * sizes) / math.fsum(sizes)
    if len(sample) < 2:
        return {"mean": mean, "lo": None, "hi": None}
    sizes = np.append(sizes, sizes.mean())
    # Starting from 0.0 keeps a bound of zero from being shown as -0.000.
    lo = 0.0 + _quantile(np.append(sample, min(lowest, sample.min())), sizes, miss / 2)
    hi = 0.0 - _quantile(-np.append(sample, max(highest, sample.max())), sizes, miss / 2)
    return {"mean": mean, "lo": min(lo, mean), "hi": max(hi, mean)}


def _quantile(values: Any, sizes: Any, tail: float) -> float:
    """Return a low quantile of the mean under random exponential weights.

    Barndorff-Nielsen's saddlepoint formula needs no sampling, so the result is deterministic.
    """
    import numpy as np
    from scipy.optimize import brentq

    low, spread = float(values.min()), float(np.ptp(values))
    if spread <= 1e-12 * abs(low):
        return low
    scaled = (values - low) / spread
    mean = np.average(scaled, weights=sizes)
    error = np.linalg.norm(sizes * (scaled - mean)) / sizes.sum()

    def normal_score(bound: float) -> float:
        gaps = sizes * (scaled - bound)
        gaps /= -gaps.min()
        tilt = brentq(lambda t: (gaps / (1 + t * gaps)).sum(), 0, 1 - 1e-12)
        root = math.sqrt(2 * np.log1p(tilt * gaps).sum())
        return root + math.log(tilt * np.linalg.norm(gaps / (1 + tilt * gaps)) / root) / root

    wanted = NormalDist().inv_cdf(1 - tail)
    bound = brentq(lambda x: normal_score(x) - wanted, 1e-12 * mean, mean - error / 10)
    return low + spread * float(bound)


def above_zero(span: Interval) -> bool:
    return span["lo"] is not None and span["lo"] > 0


def below_zero(span: Interval) -> bool:
    return span["hi"] is not None and span["hi"] < 0


def fewest_units(miss: float = MISS) -> int:
    """Return the fewest units that can show a difference. A sign test needs the same number."""
    return math.floor(math.log2(2 / miss)) + 1


def miss_at(look: int) -> float:
    """Return the error rate for a run's verdict number `look`, counted from 1.

    The lower tails of all these intervals add up to 5%, however often a run is extended.
    """
    return MISS if look == 1 else MISS / (look * (look - 1))


def detectable(
    span_at: Callable[[float], Interval], error_at: Callable[[float], float], largest: float
) -> float | None:
    """Return the true gain that is detected with 80% power, or None if it exceeds `largest`.

    Given a gain, `span_at` returns the interval of a typical sample and `error_at` its standard
    error.
    """
    from scipy.optimize import brentq

    def room(gain: float) -> float:
        return (span_at(gain)["lo"] or 0.0) - NormalDist().inv_cdf(POWER) * error_at(gain)

    if not room(largest) > 0 > room(0):
        return None
    return float(brentq(room, 0, largest, rtol=1e-4))
