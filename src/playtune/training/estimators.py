"""Advantages for each round of a match: pure functions. The last axis of an array is the round.

Advantage Alignment is from Duque et al. (ICLR 2025); its critic-free form is from
Piche et al. (2025).
"""

import numpy as np

from playtune.training.advantages import Array, group_advantages

BASELINE_DECAY = 0.95  # as in SPIRAL


def discounted(values: Array, discount: float) -> Array:
    """At each round, the discounted sum of it and the later ones."""
    sums = values.astype(float)
    for now in reversed(range(values.shape[-1] - 1)):
        sums[..., now] += discount * sums[..., now + 1]
    return sums


def centred(returns: Array) -> Array:
    """Less the mean over the first axis, which is a group's matches. Exactly zero where flat."""
    by_place = returns.reshape(len(returns), -1).T
    return group_advantages(by_place, "none").T.reshape(returns.shape)


def leave_one_out(returns: Array) -> Array:
    """Less the mean of the group's other matches."""
    return centred(returns) * len(returns) / (len(returns) - 1)


def generalised(rewards: Array, values: Array, discount: float, decay: float) -> Array:
    """GAE. Nothing follows the last round, and `values` must be zero past a match's end."""
    following = np.concatenate([values[..., 1:], np.zeros_like(values[..., :1])], axis=-1)
    return discounted(rewards + discount * following - values, discount * decay)


def aligned(own: Array, theirs: Array, discount: float, weight: float) -> Array:
    """Adds the opponent's advantage, in proportion to how well the past has gone for us."""
    past = _up_to_now(own, discount) - own  # a round's own advantage would undo reciprocity
    return own + weight * discount * past * theirs


def aligned_by_branches(
    own: Array, theirs: Array, branches: Array, discount: float, weight: float
) -> Array:
    """The past is that of alternative moves, each of which was tried in a copy of the match."""
    return own + weight * _up_to_now(branches, discount) * theirs


def moved_baseline(baseline: float, results: Array) -> float:
    """As after a moving average's update for each result, but blind to their order."""
    kept = BASELINE_DECAY ** len(results)
    return kept * baseline + (1 - kept) * float(results.mean()) if len(results) else baseline


def _up_to_now(values: Array, discount: float) -> Array:
    return discounted(values[..., ::-1], discount)[..., ::-1]
