"""Advantage estimators: pure functions of rewards."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]


def flat_groups(rewards: Array) -> NDArray[np.bool_]:
    """Which rows of a groups x answers table differ by no more than rounding."""
    tolerance = 1e-9 * np.abs(rewards).max(axis=1)
    return np.asarray(np.ptp(rewards, axis=1) <= tolerance)


def group_advantages(rewards: Array, scale: Literal["batch", "group", "none"]) -> Array:
    """Rewards less their group's mean, over the standard deviation of the batch or the group.

    A flat group gets exactly zero: scaling would blow its rounding error up into a gradient.
    """
    centred: Array = rewards - rewards.mean(axis=1, keepdims=True)
    centred[flat_groups(rewards)] = 0
    return scaled(centred, scale)


def scaled(advantages: Array, scale: Literal["batch", "group", "none"]) -> Array:
    """Over their root mean square: that of the whole table, or of each row."""
    if scale == "none":
        return advantages
    spread = np.sqrt(np.mean(advantages**2, axis=1 if scale == "group" else None, keepdims=True))
    return np.asarray(advantages / np.where(spread > 0, spread, 1))
