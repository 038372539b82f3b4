"""Parses every way of writing a reward and its weight."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

from playtune.games import given as objects
from playtune.utils.errors import ConfigError


@dataclass(frozen=True)
class RewardSpec:
    """A reward and its weight.

    As text, it is `name`, `path.py` or `path.py::function`, with an optional `:weight`.
    """

    source: str
    function: str = "reward"
    weight: float = 1.0
    sign: str = ""
    """`+` to add the reward to a list, `-` to remove it, or empty."""

    @classmethod
    def parse(cls, text: str) -> "RewardSpec":
        sign = text[0] if (text := text.strip()).startswith(("+", "-")) else ""
        source, _, function = text.removeprefix(sign).strip().partition("::")
        last, colon, weight_text = (function or source).rpartition(":")
        weight = 1.0
        if colon:
            source, function = (source, last) if function else (last, "")
            try:
                weight = float(weight_text)
            except ValueError:
                weight = math.nan
        if not source or not math.isfinite(weight):
            raise ConfigError(
                f"{text!r} is not a reward. Write NAME, NAME:0.5 or FILE.py::FUNCTION."
            )
        return cls(source, function or "reward", weight, sign)

    def __str__(self) -> str:
        function = f"::{self.function}" if self.function != "reward" or self.object else ""
        weight = "" if self.weight == 1 else f":{self.weight}".removesuffix(".0")
        return f"{self.sign}{self.source}{function}{weight}"

    @property
    def object(self) -> str | None:
        """Return the reward's placeholder if it was passed as a Python object, or else None."""
        return f"{self.source}::{self.function}" if objects.is_given(self.source) else None

    @property
    def name(self) -> str:
        is_named_by_file = self.function == "reward" and not self.object
        return Path(self.source).stem if is_named_by_file else self.function


def parse_rewards(rewards: Any, given: objects.Given) -> list[RewardSpec]:
    """Parse one reward, a list, or comma-separated names. Functions are added to `given`."""
    if isinstance(rewards, str):
        rewards = rewards.split(",")
    is_pair = isinstance(rewards, tuple) and len(rewards) == 2 and isinstance(rewards[1], Real)
    listed = rewards if isinstance(rewards, list | tuple) and not is_pair else [rewards]
    return [_parse(entry, given) for entry in listed if not isinstance(entry, str) or entry.strip()]


def _parse(reward: Any, given: objects.Given) -> RewardSpec:
    match reward:
        case RewardSpec():
            return reward
        case str() | os.PathLike():
            return RewardSpec.parse(os.fspath(reward))
        case (source, Real() as weight) if math.isfinite(weight):
            return replace(_parse(source, given), weight=float(weight))
    if not callable(reward):
        raise ConfigError(
            f"{reward!r:.100} is not a reward. Give a list of names, paths, functions, or pairs "
            "of one and its weight."
        )
    return RewardSpec.parse(objects.add(given, reward))


def edited(rewards: Sequence[RewardSpec], edits: Sequence[RewardSpec]) -> list[RewardSpec]:
    """Apply `-name` and `+entry` to a list. Entries without a sign replace the list."""
    if not any(edit.sign for edit in edits):
        return list(edits)
    result = list(rewards)
    for edit in edits:
        if edit.sign == "-":
            result = [spec for spec in result if spec.name != edit.name]
        elif edit.sign or edit.object:  # a reward already in the list takes the new weight
            added = replace(edit, sign="")
            result = [spec for spec in result if replace(spec, weight=added.weight) != added]
            result.append(added)
        else:
            raise ConfigError(
                "Give every reward a + or - sign, to edit the list, or none, to replace it."
            )
    return result
