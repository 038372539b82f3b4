"""Real return above equal weights."""

from playtune import Episode

INVALID = -1.0


def reward(episode: Episode) -> float:
    return max(float(episode.facts["regret"]), INVALID) if episode.valid else INVALID
