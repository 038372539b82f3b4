"""Builds the arguments for reward functions that have TRL's or verl's signature."""

import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from playtune.games import tools
from playtune.games.types import ENVIRONMENT, PROMPT, Episode, Messages, Turn

OWN_ARGUMENTS = (
    *("prompts", "completions", "completion_ids", "episodes"),
    *("trainer_state", "log_metric", "log_extra"),
)
_OF_VERL = {"solution_str", "ground_truth"}


@dataclass
class RewardLog:
    """The progress of training, and the values that one step's rewards have logged."""

    step: int = 0
    steps: int = 0
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    extras: dict[str, list[Any]] = field(default_factory=dict)
    known: dict[tuple[int, int], list[float]] = field(default_factory=dict)
    """A cache of reward values, keyed by the ids of the function and of the episode's turns.

    With it, a function that is both a score and a reward is called only once.
    """

    def log_metric(self, name: str, value: float) -> None:
        self.metrics[str(name)].append(float(value))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        self.extras[str(column)] = list(values)

    def trainer_state(self) -> Any:
        from transformers import TrainerState

        share = self.step / self.steps if self.steps else 0.0
        return TrainerState(global_step=self.step, max_steps=self.steps, epoch=share)


def in_trl_style(function: Callable[..., Any], for_dataset: bool = False) -> bool:
    """Tell whether a reward function has TRL's signature.

    A decorator's `wrapper(*args, **kwargs)` could have either signature. It counts as TRL's if the
    game is a dataset.
    """
    parameters = inspect.signature(function).parameters
    if {"prompts", "completions", "completion_ids", "environments"} & parameters.keys():
        return True
    kinds = [parameter.kind.name for parameter in parameters.values()]
    return kinds == ["VAR_KEYWORD"] or (for_dataset and kinds == ["VAR_POSITIONAL", "VAR_KEYWORD"])


def from_verl(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap verl's `compute_score` in TRL's signature. Return any other function unchanged."""
    names = inspect.signature(function).parameters.keys()
    if not names >= _OF_VERL:
        return function

    async def reward(episodes: list[Episode], completions: Any, ground_truth: Any) -> list[Any]:
        values = []
        for episode in episodes:
            row = {"data_source": None, "extra_info": None, **episode.columns}
            keywords = {name: row[name] for name in names & row.keys()}
            value = function(**keywords | {"solution_str": _whole_response(episode)})
            value = await value if inspect.isawaitable(value) else value
            values.append(value["score"] if isinstance(value, dict) else value)
        return values

    return reward


def missing_argument(function: Callable[..., Any], columns: Collection[str]) -> str | None:
    """Describe a required argument that no column supplies, or return None if there is none.

    The text is written to follow the function's name in a message.
    """
    named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind in named and parameter.default is parameter.empty:
            if name in columns or name in OWN_ARGUMENTS:
                continue
            others = ", ".join(sorted({*columns} - {PROMPT})) or "none"
            return (
                f"takes `{name}`, which is not a column of the data "
                f"(other columns: {others:.300}). "
                "Rename the argument or the column"
            )
    return None


def arguments(
    function: Callable[..., Any], episodes: Sequence[Episode], log: RewardLog
) -> dict[str, Any]:
    """Return the keyword arguments that a reward function takes.

    If only some episodes have a column, its value is None for the others.
    """
    names = dict.fromkeys(
        name for episode in episodes for name in episode.columns if name != PROMPT
    )
    offered: dict[str, Any] = {
        name: [episode.columns.get(name) for episode in episodes] for name in names
    }
    if ENVIRONMENT in offered:
        offered[ENVIRONMENT] = [lease and lease.environment for lease in offered[ENVIRONMENT]]
    offered |= {
        "prompts": list(map(_prompt, episodes)),
        "completions": list(map(_completion, episodes)),
        "completion_ids": list(map(_completion_ids, episodes)),
        "episodes": list(episodes),
        "log_metric": log.log_metric,
        "log_extra": log.log_extra,
    }
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if takes_all or "trainer_state" in parameters:
        offered["trainer_state"] = log.trainer_state()
    return {name: value for name, value in offered.items() if takes_all or name in parameters}


def _prompt(episode: Episode) -> Any:
    return episode.columns.get(PROMPT, episode.turns[-1].messages if episode.turns else [])


def _completion(episode: Episode) -> Any:
    """Return all that followed a dataset row's prompt, or the last answer for other games."""
    if isinstance(episode.columns.get(PROMPT), str):
        return episode.text
    if not episode.turns or not tools.described_in(episode.turns[0].messages):
        return [{"role": "assistant", "content": episode.text}]
    messages = [_message(episode.turns[0])]
    for results, turn in _after_calls(episode):
        messages += [*map(_with_result_as_given, results), _message(turn)]
    return messages


def _after_calls(episode: Episode) -> Iterator[tuple[Messages, Turn]]:
    """Yield each answer after the first, with the tools' results that came before it."""
    for before, turn in itertools.pairwise(episode.turns):
        yield turn.messages[len(before.messages) + 1 :], turn


def _with_result_as_given(message: dict[str, str]) -> dict[str, Any]:
    listed = getattr(message["content"], "listed", None)
    return message | {"content": str(message["content"]) if listed is None else [*listed]}


def _whole_response(episode: Episode) -> str:
    """Return all that followed the prompt, as verl decodes it from Qwen's template."""
    if not episode.turns or not tools.described_in(episode.turns[0].messages):
        return episode.text
    parts = [episode.turns[0].text]
    for results, turn in _after_calls(episode):
        replies = (f"<tool_response>\n{result['content']}\n</tool_response>" for result in results)
        parts += ["user", *replies, "assistant", turn.text]
    return "\n".join(parts)


def _message(turn: Turn) -> dict[str, Any]:
    """Return a turn as a message. A tool call in the reasoning was never run, so it stays text."""
    message = tools.as_message(turn.move)
    return message | {"content": turn.text.removesuffix(turn.move) + message["content"]}


def _completion_ids(episode: Episode) -> list[int]:
    turns = episode.turns if PROMPT in episode.columns else episode.turns[-1:]
    return [token for turn in turns for token in turn.answer_ids]
