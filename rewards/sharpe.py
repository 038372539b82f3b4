"""Gives a tenth of the Sharpe ratio of quarterly returns, after inflation and costs."""

from playtune import Episode

SCALE = 0.1
LIMIT = 1.0  # A nearly riskless portfolio must not swamp the other rewards.


def reward(episode: Episode) -> float:
    sharpe = float(episode.facts["sharpe"]) if episode.valid else -LIMIT
    return SCALE * max(-LIMIT, min(sharpe, LIMIT))
