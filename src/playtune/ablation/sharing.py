"""Turns arms into runs. First stages that several arms have in common are trained once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from playtune.ablation.arms import Arm
from playtune.config.settings import Settings
from playtune.runs.order import Order

SHARED = "_shared"
_ONLY_AT_THE_END = {"stages", "final_adapter", "export", "export_precision"}


def run_folder(out: Path, arm: str, seed: int) -> Path:
    return out / arm / f"seed{seed}"


def plan_runs(arms: Sequence[Arm], seeds: Sequence[int], out: Path) -> list[Order]:
    """Each comes after the one that it goes on from."""
    return [order for seed in seeds for order in _branches(arms, seed, out, None)]


def _branches(arms: Sequence[Arm], seed: int, out: Path, trunk: Order | None) -> Iterator[Order]:
    """`trunk` trains what all of `arms` share, if anything."""
    done = (trunk and trunk.stop_after) or 0
    stages = arms[0].settings.stages
    # A stage without steps is not worth a process.
    following = next((i + 1 for i in range(done, len(stages)) if _is_trained(arms, i)), None)
    groups: dict[str, list[Arm]] = defaultdict(list)
    for arm in arms:
        groups[_start_of(arm.settings, following) if following else arm.name].append(arm)
    for first, *others in groups.values():
        order = Order(
            first.settings.model_copy(update={"seed": seed}),
            [*first.flags, ("seed", seed)],
            "the ablation's",
            run_folder(out, first.name, seed),
            resume=True,
            trunk=trunk.out if trunk else None,
        )
        if not others:
            yield order
            continue
        common = max(
            count
            for count in range(len(stages) + 1)
            if all(_start_of(e.settings, count) == _start_of(first.settings, count) for e in others)
        )
        name = f"{SHARED}/{first.name}_to_{stages[common - 1].name}"
        settings = _cut_short(order.settings, common)
        shared = replace(
            order, settings=settings, out=run_folder(out, name, seed), stop_after=common
        )
        yield shared
        yield from _branches([first, *others], seed, out, shared)


def _cut_short(settings: Settings, count: int) -> Settings:
    """So that a fault in one arm's later stages cannot stop the others."""
    later = [each for each in settings.distillations if each not in settings.stages[:count]]
    prunes = [each.model_copy(update={"steps": 0}) for each in later if not each.teacher]
    return settings.model_copy(update={"stages": (*settings.stages[:count], *prunes)})


def _is_trained(arms: Sequence[Arm], index: int) -> bool:
    return any(arm.settings.stages[index].steps for arm in arms)


def _start_of(settings: Settings, count: int) -> str:
    """All that the first stages depend on."""
    common = settings.model_dump(exclude=_ONLY_AT_THE_END)
    return repr((common, settings.prunes, settings.stages[:count]))
