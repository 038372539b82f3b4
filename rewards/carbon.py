"""The game's charge on emissions over the cap. With regret, it adds up to the score."""

from playtune import Episode

WORST = -0.5


def reward(episode: Episode) -> float:
    return max(-float(episode.facts["carbon_charge"]), WORST) if episode.valid else WORST
