"""Subtracts a quarter of the portfolio's maximum drawdown, after inflation."""

from playtune import Episode

SCALE = 0.25  # With a much larger scale, holding only BONDS would beat reading the news.


def reward(episode: Episode) -> float:
    return -SCALE * (float(episode.facts["drawdown"]) if episode.valid else 1.0)
