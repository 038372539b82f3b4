"""Gives 0.05 for reasoning in <reasoning> tags, and 0.10 for a valid action."""

from playtune import Episode


def reward(episode: Episode) -> float:
    return 0.05 * bool(episode.facts.get("has_reasoning")) + 0.10 * episode.valid
