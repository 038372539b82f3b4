"""Measures whether a curve rises over the training steps."""

import math
from collections.abc import Sequence
from statistics import correlation, fmean


def trend(means: Sequence[float], fewest_steps: int = 10) -> float:
    """Return the t statistic of the slope of a least-squares line through the means."""
    if len(means) < fewest_steps or max(means) - min(means) < 1e-9:
        return 0.0
    fit = correlation(range(len(means)), means)
    return fit * math.sqrt((len(means) - 2) / max(1 - fit**2, 1e-12))


def from_to(means: Sequence[float], parts: int = 3) -> str:
    """Describe a curve by the means of its first part and its last."""
    size = max(len(means) // parts, 1)
    return f"from {fmean(means[:size]):+.3f} to {fmean(means[-size:]):+.3f}"
