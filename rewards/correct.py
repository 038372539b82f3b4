"""Gives 1 if the final answer matches the row's answer, solution or ground_truth, else 0."""

from typing import Any

from playtune import ConfigError, Episode
from playtune.toolkit import ANSWERS, is_right

VERSION = 2


def reward(completions: Any, episodes: list[Episode]) -> list[float | None]:
    """Grade each episode against the answer in its row.

    A row whose answer is missing or unreadable gets None, as in TRL's `accuracy_reward`. If no
    held-out row can be graded, there can be no verdict, so the run stops.
    """
    if not any(
        name.strip().casefold() in ANSWERS for episode in episodes for name in episode.columns
    ):
        raise ConfigError(
            f"The data has no column called {' or '.join(ANSWERS)}. Add one, or pass --rewards "
            "FILE.py::FUNCTION"
        )
    values: list[float | None] = []
    faults: list[str] = []
    for episode in episodes:
        try:
            right = is_right(episode)
        except ValueError as error:
            right = None
            if episode.split != "train":
                faults.append(f"In the row {_question(episode)!r:.100}, {error}.")
        values.append(None if right is None else float(right))
    if faults and all(value is None for value in values):
        raise ConfigError(f"No row's answer or solution can be graded. {faults[0]}")
    return values


def _question(episode: Episode) -> str:
    return str(episode.turns[0].messages[-1]["content"] if episode.turns else episode.unit)
