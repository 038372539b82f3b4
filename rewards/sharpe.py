"""A tenth of the Sharpe ratio of real quarterly returns, net of every cost."""

from playtune import Episode

SCALE = 0.1
LIMIT = 1.0  # a nearly riskless portfolio must not swamp the other rewards


def reward(episode: Episode) -> float:
    sharpe = float(episode.facts["sharpe"]) if episode.valid else -LIMIT
    return SCALE * max(-LIMIT, min(sharpe, LIMIT))
