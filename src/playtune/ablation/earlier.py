"""Finds the directory of an existing ablation, and restores the settings that it began with."""

import glob
import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from playtune.ablation.arms import OWN_FLAGS, SHARED, Arm
from playtune.config.resolve import with_flags
from playtune.config.settings import Settings
from playtune.pipeline.request import rebased, recipe_edits
from playtune.storage.resume import Flags, begun_run, flat_settings, lasting
from playtune.utils.errors import ConfigError
from playtune.utils.files import as_json

Begun = dict[Path, dict[str, Any]]
"""The config.json of each run that has begun, by run directory."""


def begun_runs(out: Path) -> Begun:
    runs = (*sorted(out.glob("*/seed*/")), *sorted(out.glob(f"{SHARED}/*/seed*/")))
    current = (run for run in runs if run.name.removeprefix("seed").isdigit())
    return {run: config for run in current if (config := begun_run(run))}


def find_folder(arms: Sequence[Arm], say: Callable[[str], None]) -> Path:
    """Return the ablation directory for these arms. The number of seeds does not affect it."""
    recipe = arms[0].settings.recipe
    parts = repr([(arm.name, lasting(flat_settings(arm.settings).items())) for arm in arms])
    named = Path("runs", f"{recipe}_ablation_{hashlib.sha256(parts.encode()).hexdigest()[:6]}")
    others = sorted(named.parent.glob(f"{glob.escape(recipe)}_ablation_*"))
    for folder in () if named.exists() else others:
        with suppress(ConfigError):  # A damaged directory is skipped.
            begun = begun_runs(folder)
            if not begun or not all(_is_among(arms, *run) for run in begun.items()):
                continue
            if any(config["is_upgraded"] for config in begun.values()):
                say(f"Another release began this ablation in {folder}. It continues there.")
                return folder
            say(
                f"{folder} has runs of these arms, but the recipe or the other arms have changed, "
                f"so a new ablation begins. To continue the earlier one, pass --out {folder}"
            )
    return named


def _is_among(arms: Sequence[Arm], run: Path, config: Mapping[str, Any]) -> bool:
    """Return whether the run was made for one of these arms."""

    def asked(flags: Flags) -> str:
        return as_json([flag for flag in lasting(flags) if flag not in OWN_FLAGS])

    named = (arm for arm in arms if arm.name == run.parent.name or run.parts[-3] == SHARED)
    # The last flag is the run's seed.
    return config["settings"]["profile"] == arms[0].settings.profile and any(
        asked(arm.flags) == asked(config["flags"][:-1]) for arm in named
    )


def as_begun(
    arms: Sequence[Arm], begun: Begun, resolved: Callable[[Flags], Settings]
) -> tuple[list[Arm], list[str]]:
    """Return the arms with their original settings, and notes on later edits to the recipe."""
    restored, remarks = [], list[str]()
    for arm in arms if begun else ():
        run = next((run for run in begun if run.parent.name == arm.name), next(iter(begun)))
        config = begun[run]
        then = resolved([*OWN_FLAGS, *config["flags"]])
        if run.parts[-3] == SHARED:  # A shared run's config has only the first stages.
            trained = {
                stage["name"]: stage for stage in config["settings"]["stages"] if stage["steps"]
            }
            stages = [trained.get(stage.name) or stage.model_dump() for stage in then.stages]
            config = config | {"settings": config["settings"] | {"stages": stages}}
        settings = Settings(**rebased(config["settings"], then, arm.settings))
        # A new flag applies even if it equals the current default. Reward flags are skipped,
        # because `rebased` has already applied them.
        asked = [flag for flag in arm.flags if list(flag) not in config["flags"]]
        asked = [(key, value) for key, value in asked if not key.endswith("rewards")]
        restored.append(replace(arm, settings=with_flags(settings, asked)))
        remarks = remarks or recipe_edits(config, then)
    return restored or list(arms), remarks
