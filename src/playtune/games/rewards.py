"""Reward modules: naming them, loading them and calling them."""

import asyncio
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from playtune import plugins
from playtune.errors import BadInput, Stopped
from playtune.games.types import Episode


@dataclass(frozen=True)
class RewardSpec:
    """`name`, `path.py` or `path.py::function`, with an optional `:weight`."""

    source: str
    function: str
    weight: float

    @classmethod
    def parse(cls, text: str) -> "RewardSpec":
        source, _, function = text.strip().partition("::")
        last, colon, weight_text = (function or source).rpartition(":")
        weight = 1.0
        if colon:
            source, function = (source, last) if function else (last, "")
            try:
                weight = float(weight_text)
            except ValueError:
                weight = math.nan
        if not source or not math.isfinite(weight):
            raise BadInput(f"{text!r} is not a reward. Write NAME, NAME:0.5 or FILE.py::FUNCTION.")
        return cls(source, function or "reward", weight)

    @property
    def name(self) -> str:
        return Path(self.source).stem if self.function == "reward" else self.function


@dataclass(frozen=True)
class Reward:
    name: str
    weight: float
    path: Path
    function: Callable[..., Any]

    def __call__(self, episodes: Sequence[Episode]) -> list[float]:
        """Unweighted values, one for each episode."""
        if _in_trl_style(self.function):
            values = self._call_in_trl_style(episodes)
        else:
            values = [self._call(episode, episode) for episode in episodes]
        return [self._number(*pair) for pair in zip(values, episodes, strict=True)]

    def _call_in_trl_style(self, episodes: Sequence[Episode]) -> list[Any]:
        offered = {
            "prompts": [episode.turns[-1].messages for episode in episodes],
            "completions": [[{"role": "assistant", "content": each.text}] for each in episodes],
            "completion_ids": [list(episode.turns[-1].answer_ids) for episode in episodes],
            "episodes": list(episodes),
        }
        parameters = inspect.signature(self.function).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            offered = {name: value for name, value in offered.items() if name in parameters}
        values = self._call(None, **offered)
        if not hasattr(values, "__len__") or len(values) != len(episodes):
            raise self._failure(f"{self.path} must return {len(episodes)} values, not {values!r}")
        return [0.0 if value is None else value for value in values]  # as TRL counts it

    def _call(self, episode: Episode | None, /, *args: Any, **kwargs: Any) -> Any:
        try:
            result = self.function(*args, **kwargs)
            return asyncio.run(result) if inspect.iscoroutine(result) else result
        except (Exception, SystemExit) as error:
            raise self._failure(plugins.describe_failure(error, self.path), episode) from error

    def _number(self, value: Any, episode: Episode) -> float:
        try:
            if not isinstance(value, str | bytes) and math.isfinite(value):
                return float(value)
        except (TypeError, ValueError, OverflowError):
            pass
        raise self._failure(f"{self.path} returned {value!r}, not a finite number", episode)

    def _failure(self, cause: str, episode: Episode | None = None) -> Stopped:
        answer = f"\nThe answer was: {episode.text!r}" if episode else ""
        return Stopped(f"The reward {self.name} failed: {cause}{answer}")


def load_rewards(texts: Sequence[str]) -> list[Reward]:
    rewards: dict[str, Reward] = {}
    for spec in map(RewardSpec.parse, texts):
        path = plugins.locate("reward", spec.source)
        function = getattr(plugins.load("reward", spec.source), spec.function, None)
        if not callable(function) or not _can_be_called(function):
            raise BadInput(f"{path} needs a function `def {spec.function}(episode) -> float`.")
        if spec.name in rewards:
            raise BadInput(f"Two rewards are called {spec.name}. Drop or rename one.")
        rewards[spec.name] = Reward(spec.name, spec.weight, path, function)
    return list(rewards.values())


def _in_trl_style(function: Callable[..., Any]) -> bool:
    return "completions" in inspect.signature(function).parameters


def _can_be_called(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind("episode")
    except TypeError:
        return _in_trl_style(function)
    return True
