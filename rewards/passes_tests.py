"""Gives 1 if the answer's Python code passes all of the row's tests in the sandbox, else 0."""

from typing import Any

from playtune import ConfigError, Episode
from playtune.toolkit import code_in, pass_tests, tests_of

TIMEOUT, MEMORY_MB = 5, 512


def reward(completions: Any, episodes: list[Episode]) -> list[float]:
    for episode in episodes:
        try:
            tests_of(episode.columns)
        except ValueError as error:
            raise ConfigError(f"{episode.facts.get('row', 'A match')}: {error}.") from None
    programs = [code_in(episode.move) for episode in episodes]
    rows = [episode.columns for episode in episodes]
    return list(map(float, pass_tests(programs, rows, TIMEOUT, MEMORY_MB)))


# playtune reads every row with this before training, so that no row fails in the middle of a run.
reward.check_row = tests_of  # type: ignore[attr-defined]
