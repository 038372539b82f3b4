"""Reward modules: naming them, loading them and calling them."""

import asyncio
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from playtune import plugins
from playtune.errors import BadInput, Stopped
from playtune.games.guarded import episode_copy
from playtune.games.types import Episode
from playtune.games.user_code import UserCode
from playtune.time_limit import TimedOut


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
    code: UserCode
    function: Callable[..., Any]

    def __call__(self, episodes: Sequence[Episode]) -> list[float]:
        """Unweighted values, one for each episode."""
        return [sum(values) for values in self.by_round(episodes)]

    def by_round(self, episodes: Sequence[Episode]) -> list[list[float]]:
        """A single number counts for the last round."""
        if _in_trl_style(self.function):
            values = self._without_none(self._values_in_trl_style(episodes), episodes)
        else:
            values = [self._call(each.text, episode_copy(each)) for each in episodes]
        return [self._spread(*each) for each in zip(values, episodes, strict=True)]

    def _spread(self, value: Any, episode: Episode) -> list[float]:
        rounds = len(episode.payoffs)
        if rounds and (isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1):
            if len(value) != rounds:
                raise self.code.fault(
                    f"returned {len(value)} values for a match of {rounds} rounds", episode.text
                )
            return [self.code.number(each, "returned", episode.text) for each in value]
        return [*[0.0] * (rounds - 1), self.code.number(value, "returned", episode.text)]

    def _values_in_trl_style(self, episodes: Sequence[Episode]) -> list[Any]:
        try:
            values = self._call(None, **self._trl_arguments(episodes))
        except Stopped as failure:
            raise self._with_its_answer(failure, episodes) from failure.__cause__
        values = values.tolist() if hasattr(values, "tolist") else values
        is_list = hasattr(values, "__len__") and not isinstance(values, str | Mapping | set)
        if not is_list or len(values) != len(episodes):
            raise self.code.fault(f"must return {len(episodes)} values, not {values!r:.200}")
        return list(values)

    def _with_its_answer(self, failure: Stopped, episodes: Sequence[Episode]) -> Stopped:
        """The same failure on one answer alone, if there is such an answer."""
        for each in () if isinstance(failure.__cause__, TimedOut) else episodes:
            try:
                self._call(each.text, **self._trl_arguments([each]))
            except Stopped as alone:
                if str(alone).startswith(str(failure)):
                    return alone
        return failure

    def _without_none(self, values: list[Any], episodes: Sequence[Episode]) -> list[Any]:
        """None means that the reward does not apply. For one answer, 0 could rank it first."""
        pairs = list(zip(values, episodes, strict=True))
        judged = {episode.seed for value, episode in pairs if value is not None}
        for value, episode in pairs:
            if value is None and episode.seed in judged:
                raise self.code.fault(
                    "returned None for only some answers of a group. Give this one a number",
                    episode.text,
                )
        return [0.0 if value is None else value for value in values]

    def _trl_arguments(self, episodes: Sequence[Episode]) -> dict[str, Any]:
        copies = [episode_copy(episode) for episode in episodes]
        offered = {
            "prompts": [each.turns[-1].messages if each.turns else [] for each in copies],
            "completions": [[{"role": "assistant", "content": each.text}] for each in copies],
            "completion_ids": [
                list(each.turns[-1].answer_ids) if each.turns else [] for each in copies
            ],
            "episodes": copies,
        }
        parameters = inspect.signature(self.function).parameters
        if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            return offered
        return {name: value for name, value in offered.items() if name in parameters}

    def _call(self, answer: str | None, /, *args: Any, **kwargs: Any) -> Any:
        with self.code.running(answer):
            result = self.function(*args, **kwargs)
            return asyncio.run(result) if inspect.iscoroutine(result) else result


def load_rewards(texts: Sequence[str], timeout: float = 0) -> list[Reward]:
    rewards: dict[str, Reward] = {}
    for spec in map(RewardSpec.parse, texts):
        path = plugins.locate("reward", spec.source)
        function = getattr(plugins.load("reward", spec.source, timeout), spec.function, None)
        if not callable(function) or not _can_be_called(function):
            raise BadInput(f"{path} needs a function `def {spec.function}(episode) -> float`.")
        if spec.name in rewards:
            raise BadInput(f"Two rewards are called {spec.name}. Drop or rename one.")
        code = UserCode(f"reward {spec.name}", path, timeout)
        rewards[spec.name] = Reward(spec.name, spec.weight, code, function)
    return list(rewards.values())


def _in_trl_style(function: Callable[..., Any]) -> bool:
    return "completions" in inspect.signature(function).parameters


def _can_be_called(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind("episode")
    except TypeError:
        return _in_trl_style(function)
    return True
