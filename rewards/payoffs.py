"""Gives the game's points round by round, so that a move is credited only with what follows."""

from playtune import Episode


def reward(episode: Episode) -> tuple[float, ...] | float:
    return episode.payoffs or episode.score
