"""Subtracts the portfolio's charge for excess emissions. The score is this plus `regret`."""

from playtune import Episode

WORST = -0.5


def reward(episode: Episode) -> float:
    return max(-float(episode.facts["carbon_charge"]), WORST) if episode.valid else WORST
