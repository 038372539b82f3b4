"""Loads rewards, and calls them on episodes."""

import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from playtune.games import given as objects
from playtune.games import plugins, trl_style
from playtune.games.reward_specs import RewardSpec, parse_rewards
from playtune.games.trl_style import RewardLog, in_trl_style
from playtune.games.types import PROMPT, Episode, episode_copy
from playtune.games.user_code import Calls, UserCode
from playtune.utils.errors import ConfigError, FaultInUserCode
from playtune.utils.time_limit import TimedOut

OVERLONG = "overlong"
_NOT_APPLYING = object()


@dataclass(frozen=True)
class Reward:
    name: str
    weight: float
    code: UserCode
    function: Callable[..., Any]

    def __call__(self, episodes: Sequence[Episode]) -> list[float]:
        """Return each episode's unweighted reward, or NaN where the reward does not apply."""
        return [sum(values) for values in compute_rewards([self], episodes)[0]]

    @property
    def is_judge(self) -> bool:
        """Tell whether the reward is a judge, which may guide training but is never a score."""
        function = self.function.func if isinstance(self.function, partial) else self.function
        return getattr(function, "in_verdict", True) is False

    @property
    def check_row(self) -> Callable[[Any], object] | None:
        """Return the function that raises ValueError for a row that the reward cannot use."""
        return getattr(self.function, "check_row", None)

    def submit(
        self, calls: Calls, episodes: Sequence[Episode], log: RewardLog
    ) -> Callable[[], list[Any]]:
        """Start computing the reward. Return a function that waits for each episode's value."""
        columns = {name for episode in episodes for name in episode.columns}
        if in_trl_style(self.function, for_dataset=PROMPT in columns):
            if missing := trl_style.missing_argument(self.function, columns):
                raise self.code.fault(missing)
            with self._naming_the_answer(episodes):
                result = calls.submit(self.code, None, self._trl_call(episodes, log))
            return partial(self._trl_values, result, episodes)
        results = [
            calls.submit(self.code, episode.text, partial(self.function, episode_copy(episode)))
            for episode in episodes
        ]
        return lambda: [result() for result in results]

    def by_round(self, value: Any, episode: Episode) -> list[float]:
        """Return a reward's value for each round. A single number is credited to the last round."""
        rounds = len(episode.payoffs)
        if value is _NOT_APPLYING:
            return [math.nan] * max(rounds, 1)
        if rounds and (isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1):
            if len(value) != rounds:
                raise self.code.fault(
                    f"returned {len(value)} values for a match of {rounds} rounds", episode.text
                )
            return [self.code.number(item, "returned", episode.text) for item in value]
        return [*[0.0] * (rounds - 1), self.code.number(value, "returned", episode.text)]

    def _trl_values(self, result: Callable[[], Any], episodes: Sequence[Episode]) -> list[Any]:
        with self._naming_the_answer(episodes):
            values = result()
        values = values.tolist() if hasattr(values, "tolist") else values
        is_list = hasattr(values, "__len__") and not isinstance(values, str | Mapping | set)
        if not is_list or len(values) != len(episodes):
            raise self.code.fault(f"must return {len(episodes)} values, not {values!r:.200}")
        return [_NOT_APPLYING if value is None else value for value in values]

    @contextmanager
    def _naming_the_answer(self, episodes: Sequence[Episode]) -> Iterator[None]:
        """Find the answer that made a batch fail, so that the error can quote it.

        The reward is called again on each episode alone. If none fails in the same way, the batch's
        error is raised.
        """
        try:
            yield
        except FaultInUserCode as failure:
            for episode in () if isinstance(failure.__cause__, TimedOut) else episodes:
                try:
                    with Calls() as calls:
                        calls.submit(
                            self.code, episode.text, self._trl_call([episode], RewardLog())
                        )()
                except FaultInUserCode as alone:
                    if str(alone).startswith(str(failure)):
                        raise alone from failure.__cause__
            raise

    def _trl_call(self, episodes: Sequence[Episode], log: RewardLog) -> Callable[[], Any]:
        copies = [episode_copy(episode) for episode in episodes]
        return partial(self.function, **trl_style.arguments(self.function, copies, log))


def compute_rewards(
    rewards: Sequence[Reward], episodes: Sequence[Episode], log: RewardLog | None = None
) -> list[list[list[float]]]:
    """Return the unweighted rewards, indexed by reward, then episode, then round."""
    log = log or RewardLog()
    keys = [
        [(id(reward.function), id(episode.turns)) for episode in episodes] for reward in rewards
    ]
    with Calls() as calls:
        pending = [
            None if ids and all(map(log.known.get, ids)) else reward.submit(calls, episodes, log)
            for reward, ids in zip(rewards, keys, strict=True)
        ]
        return [
            [reward.by_round(*pair) for pair in zip(values(), episodes, strict=True)]
            if values
            else [log.known[key] for key in ids]
            for reward, values, ids in zip(rewards, pending, keys, strict=True)
        ]


def with_scores_from(
    rewards: Sequence[Reward], episodes: Sequence[Episode], log: RewardLog
) -> list[Episode]:
    """Return the episodes with the weighted sum of the rewards as their score.

    If every reward returns None for an episode, it is marked invalid, because a score of 0 might
    not be a penalty.
    """
    parts: list[list[float]] = [[] for _ in episodes]
    for reward, table in zip(rewards, compute_rewards(rewards, episodes, log), strict=True):
        for episode, terms, values in zip(episodes, parts, table, strict=True):
            log.known[id(reward.function), id(episode.turns)] = values
            terms += [reward.weight * value for value in values if not math.isnan(value)]
    return [
        replace(episode, score=sum(terms))
        if terms
        else replace(episode, valid=False, action=episode.action or "invalid: its score is None")
        for episode, terms in zip(episodes, parts, strict=True)
    ]


def require_columns(rewards: Sequence[Reward], columns: Collection[str]) -> None:
    for reward in filter(lambda reward: in_trl_style(reward.function), rewards):
        if missing := trl_style.missing_argument(reward.function, columns):
            raise ConfigError(f"The reward {reward.name} {missing}.")


def overlong_by_round(episode: Episode, cap: int, tokens: int) -> list[float]:
    """Return DAPO's soft length penalty for each round.

    An answer's penalty goes from 0 to -1 over the last `tokens` tokens before the cap.
    """
    penalties = [0.0] * max(len(episode.payoffs), 1)
    for turn in episode.turns:
        excess = tokens if turn.truncated else max(len(turn.answer_ids) - (cap - tokens), 0)
        penalties[min(turn.round, len(penalties) - 1)] -= excess / tokens
    return penalties


def load_rewards(
    specs: Sequence[RewardSpec | str], timeout: float = 0, given: Mapping[str, Any] | None = None
) -> list[Reward]:
    rewards: dict[str, Reward] = {}
    for spec in parse_rewards(specs, {}):
        if spec.object:
            function = objects.find(given or {}, spec.object)
            path = objects.file_of(function)
        else:
            path = plugins.locate("reward", spec.source)
            function = getattr(plugins.load("reward", spec.source, timeout), spec.function, None)
        if not callable(function) or not _can_be_called(function):
            raise ConfigError(f"{path} needs a function `def {spec.function}(episode) -> float`.")
        name = spec.name
        if name in rewards and spec.object:  # two lambdas, or two partials of one function
            name += f"_{spec.source.strip('<python >') or 1}"
        if name in rewards or (
            spec.object and function in [other.function for other in rewards.values()]
        ):
            raise ConfigError(f"Two rewards are called {spec.name}. Drop or rename one.")
        code = UserCode(f"reward {name}", path, timeout)
        rewards[name] = Reward(name, spec.weight, code, trl_style.from_verl(function))
    return list(rewards.values())


def _can_be_called(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind("episode")
    except TypeError:
        return in_trl_style(trl_style.from_verl(function))
    except ValueError:  # the function has no signature to inspect
        return False
    return True
