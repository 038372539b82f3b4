"""A penalty of a quarter of the deepest real fall from a peak."""

from playtune import Episode

SCALE = 0.25  # much more, and all BONDS would beat reading the news


def reward(episode: Episode) -> float:
    return -SCALE * (float(episode.facts["drawdown"]) if episode.valid else 1.0)
