"""Builds an ablation's arms and plans their runs.

An arm is one variant of the recipe. Arms that begin with the same stages train those stages once.
"""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from playtune.config.resolve import parse_assignment
from playtune.config.settings import GRPO, Settings
from playtune.evaluation.stored import eval_settings
from playtune.pipeline.request import RunRequest
from playtune.plan import make_plan
from playtune.storage.claims import lock
from playtune.storage.documents import is_finished
from playtune.storage.resume import Flags, begun_run, changed_settings, edited_files
from playtune.utils.errors import ConfigError

MOST_ARMS = 64
_NAME = r"(?!ablation\.)[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"
_BEFORE_A_SETTING = re.compile(r",(?=\s*[\w.-]+\s*=)")
SHARED = "_shared"
# Rolling a stage back would hide the harm that an arm did in that stage.
OWN_FLAGS = [("export", False), ("roll_back", False)]
_ONLY_AT_THE_END = {"stages", "final_adapter", "export", "export_precision"}


@dataclass(frozen=True)
class Arm:
    name: str
    flags: Flags
    settings: Settings


def make_arms(
    texts: Sequence[str], leave_one_out: bool, flags: Flags, resolved: Callable[[Flags], Settings]
) -> list[Arm]:
    """Build the arms from `--arm` and `--leave-one-out`. `flags` apply to every arm."""
    changes = [*(_left_out(resolved(flags)) if leave_one_out else ()), *map(_parse, texts)]
    if not 2 <= len(changes) <= MOST_ARMS:
        raise ConfigError(
            f"An ablation needs 2 to {MOST_ARMS} arms. Pass --leave-one-out, or arms such as "
            "--arm default --arm no_carbon=-carbon."
        )
    arms: list[Arm] = []
    for name, arm_flags in changes:
        if name.casefold() in (arm.name.casefold() for arm in arms):
            raise ConfigError(f"Two arms are called {name}. Rename one.")
        try:
            arms.append(Arm(name, [*flags, *arm_flags], resolved([*flags, *arm_flags])))
        except ConfigError as error:
            raise ConfigError(f"Arm {name}: {error}") from None
        _require_comparable(arms[-1], arms[0], dict(arm_flags))
    return arms


def _parse(text: str) -> tuple[str, Flags]:
    name, _, rest = text.partition("=")
    if not re.fullmatch(_NAME, name):
        raise ConfigError(
            f"{text!r} is not an arm. Write NAME=REWARD,REWARD,KEY=VALUE, where NAME has only "
            "letters, digits and the characters _.-"
        )
    # The rewards come first, so a setting's value may contain commas too.
    rewards, *settings = _BEFORE_A_SETTING.split(f",{rest}")
    reward_flags = [("grpo.rewards", rewards.strip(", "))] if rewards.strip(", ") else []
    return name, [*reward_flags, *map(parse_assignment, settings)]


def _left_out(settings: Settings) -> list[tuple[str, Flags]]:
    """Return the name and flags of the full recipe, and of one arm without each reward.

    A stage that loses its only reward has nothing to learn from, so it gets no steps.
    """
    removals: dict[str, list[tuple[str, Any]]] = {}
    for stage in settings.stages:
        if isinstance(stage, GRPO) and stage.steps:
            for name in (spec.name for spec in stage.rewards):
                key, value = ("rewards", f"-{name}") if stage.rewards[1:] else ("steps", 0)
                removals.setdefault(name, []).append((f"{stage.name}.{key}", value))
    plain = {name: re.sub(r"[^A-Za-z0-9_.-]", "_", name) for name in removals}
    return [("full", []), *((f"no_{plain[name]}", flags) for name, flags in removals.items())]


def _require_comparable(arm: Arm, first: Arm, arm_flags: dict[str, Any]) -> None:
    if "seed" in arm_flags:
        raise ConfigError(
            f"Arm {arm.name} cannot set its own seed, because arms are paired by seed. "
            "Pass --seed, which applies to all arms."
        )
    if not arm.settings.final_evaluation:
        raise ConfigError("Arms are compared on the final games. Remove final_evaluation=false.")
    ours, theirs = eval_settings(arm.settings), eval_settings(first.settings)
    if changed := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
        raise ConfigError(
            f"The arms {first.name} and {arm.name} differ in {changed[0]}, but all arms must be "
            "evaluated on the same games. To change a game for training only, write "
            "grpo.game.NAME=VALUE."
        )


def run_folder(out: Path, arm: str, seed: int) -> Path:
    return out / arm / f"seed{seed}"


def plan_runs(arms: Sequence[Arm], seeds: Sequence[int], out: Path) -> list[RunRequest]:
    """Return a request for each run, with every parent run before the runs that continue it."""
    return [request for seed in seeds for request in _branches(arms, seed, out, None)]


def _branches(
    arms: Sequence[Arm], seed: int, out: Path, parent_run: RunRequest | None
) -> Iterator[RunRequest]:
    """Yield the runs of `arms` for one seed. `parent_run` trains any stages that all share."""
    done = (parent_run and parent_run.stop_after) or 0
    stages = arms[0].settings.stages
    # A stage without steps does not need a process of its own.
    following = next((i + 1 for i in range(done, len(stages)) if _is_trained(arms, i)), None)
    groups: dict[str, list[Arm]] = defaultdict(list)
    for arm in arms:
        groups[_start_of(arm.settings, following) if following else arm.name].append(arm)
    for first, *others in groups.values():
        request = RunRequest(
            first.settings.model_copy(update={"seed": seed}),
            [*first.flags, ("seed", seed)],
            "the ablation's",
            run_folder(out, first.name, seed),
            resume=True,
            parent_run=parent_run.out if parent_run else None,
        )
        if not others:
            yield request
            continue
        common = max(
            count
            for count in range(len(stages) + 1)
            if all(
                _start_of(arm.settings, count) == _start_of(first.settings, count) for arm in others
            )
        )
        name = f"{SHARED}/{first.name}_to_{stages[common - 1].name}"
        settings = _first_stages(request.settings, common)
        shared = replace(
            request, settings=settings, out=run_folder(out, name, seed), stop_after=common
        )
        yield shared
        yield from _branches([first, *others], seed, out, shared)


def _first_stages(settings: Settings, count: int) -> Settings:
    """Keep only the first `count` stages, so an error in a later one cannot stop other arms."""
    later = [stage for stage in settings.distillations if stage not in settings.stages[:count]]
    prunes = [stage.model_copy(update={"steps": 0}) for stage in later if not stage.teacher]
    return settings.model_copy(update={"stages": (*settings.stages[:count], *prunes)})


def _is_trained(arms: Sequence[Arm], index: int) -> bool:
    return any(arm.settings.stages[index].steps for arm in arms)


def _start_of(settings: Settings, count: int) -> str:
    """Return a key made of all the settings that the first `count` stages depend on."""
    common = settings.model_dump(exclude=_ONLY_AT_THE_END)
    return repr((common, settings.prunes, settings.stages[:count]))


def outdated_runs(requests: Sequence[RunRequest]) -> dict[Path, str]:
    """Return the runs whose reward, game or data file has been edited, each with the reason."""
    reasons, fingerprints = {}, {}
    for request in requests:
        if not request.out or not (config := begun_run(request.out)):
            continue
        if refused := changed_settings(config, request.settings)[1]:
            raise ConfigError(
                f"In {request.out}, {refused[0]}. Rename the arm, or pass another --out."
            )
        try:
            # All seeds of an arm use the same files, so the files are hashed once.
            if (arm := request.out.parent) not in fingerprints:
                fingerprints[arm] = make_plan(request.settings).fingerprints()
        except ConfigError as error:
            reasons[request.out] = str(error)
        else:
            if edited := edited_files(config, fingerprints[arm]):
                reasons[request.out] = f"{edited[0]} has changed."
    return reasons


def require_one_version(requests: Sequence[RunRequest]) -> None:
    """Refuse to add runs to an ablation that an earlier version of a game or reward scored."""
    runs = [request.out for request in requests if request.out and not request.stop_after]
    for run in () if all(map(is_finished, runs)) else runs:
        if (config := begun_run(run)) and config["rescored"]:
            raise ConfigError(
                f"Since {run} began, {config['rescored'][0]}, so new runs cannot be compared with "
                "it. Pass a new --out, to train all arms with the current version."
            )


def set_aside(run: Path) -> Path:
    os.close(lock(run))  # A job from an earlier command may still be using the directory.
    paths = (run.with_name(f"{run.name}.outdated{number}") for number in itertools.count(1))
    return run.rename(next(path for path in paths if not path.exists()))
