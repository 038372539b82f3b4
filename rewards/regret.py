"""Gives the portfolio's return after inflation, minus that of equal weights."""

from playtune import Episode

INVALID = -1.0


def reward(episode: Episode) -> float:
    return max(float(episode.facts["regret"]), INVALID) if episode.valid else INVALID
