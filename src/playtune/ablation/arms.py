"""The arms of an ablation, from `--arm` and `--leave-one-out`."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from playtune.config.resolve import parse_assignment
from playtune.config.settings import GRPO, Settings
from playtune.errors import BadInput
from playtune.evaluation.exam import exam
from playtune.games.rewards import RewardSpec
from playtune.runs.resume import Flags

MOST_ARMS = 64
_NAME = r"(?!ablation\.)[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"
_BEFORE_A_SETTING = re.compile(r",(?=\s*[\w.-]+\s*=)")


@dataclass(frozen=True)
class Arm:
    name: str
    flags: Flags
    settings: Settings


def make_arms(
    texts: Sequence[str], leave_one_out: bool, flags: Flags, resolved: Callable[[Flags], Settings]
) -> list[Arm]:
    """`flags` are those that all arms have."""
    changes = [*(_left_out(resolved(flags)) if leave_one_out else ()), *map(_parse, texts)]
    if not 2 <= len(changes) <= MOST_ARMS:
        raise BadInput(
            f"An ablation needs 2 to {MOST_ARMS} arms. Pass --leave-one-out, or for instance "
            "--arm default --arm no_carbon=-carbon."
        )
    arms: list[Arm] = []
    for name, own in changes:
        if name.casefold() in (each.name.casefold() for each in arms):
            raise BadInput(f"Two arms are called {name}. Rename one.")
        try:
            arms.append(Arm(name, [*flags, *own], resolved([*flags, *own])))
        except BadInput as error:
            raise BadInput(f"Arm {name}: {error}") from None
        _require_comparable(arms[-1], arms[0], dict(own))
    return arms


def _parse(text: str) -> tuple[str, Flags]:
    name, _, rest = text.partition("=")
    if not re.fullmatch(_NAME, name):
        raise BadInput(
            f"{text!r} is not an arm. Write NAME=REWARD,REWARD,KEY=VALUE, with a name of letters, "
            "digits and _.-"
        )
    # The rewards come first, so a setting's value may have commas too.
    rewards, *settings = _BEFORE_A_SETTING.split(f",{rest}")
    own = [("grpo.rewards", rewards.strip(", "))] if rewards.strip(", ") else []
    return name, [*own, *map(parse_assignment, settings)]


def _left_out(settings: Settings) -> list[tuple[str, Flags]]:
    """A stage that loses its only reward has nothing to learn from, and is skipped."""
    removals: dict[str, list[tuple[str, Any]]] = {}
    for stage in settings.stages:
        if isinstance(stage, GRPO) and stage.steps:
            for name in (RewardSpec.parse(each).name for each in stage.rewards):
                key, value = ("rewards", f"-{name}") if stage.rewards[1:] else ("steps", 0)
                removals.setdefault(name, []).append((f"{stage.name}.{key}", value))
    plain = {name: re.sub(r"[^A-Za-z0-9_.-]", "_", name) for name in removals}
    return [("full", []), *((f"no_{plain[name]}", own) for name, own in removals.items())]


def _require_comparable(arm: Arm, first: Arm, own: dict[str, Any]) -> None:
    if "seed" in own:
        raise BadInput(f"Arm {arm.name}: arms are paired by seed. Pass --seed for all of them.")
    if not arm.settings.final_evaluation:
        raise BadInput("Arms are compared on the final games. Leave out final_evaluation=false.")
    ours, theirs = exam(arm.settings), exam(first.settings)
    if changed := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
        raise BadInput(
            f"The arms {first.name} and {arm.name} differ in {changed[0]}, and all must be judged "
            "on the same games. To change a game for training only, write grpo.game.NAME=VALUE."
        )
