"""Builds the request for a run from its recipe, its flags and any stored run that it resumes."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from playtune.config.chat_template import template_text
from playtune.config.profiles import choose_profile
from playtune.config.recipe import Recipe
from playtune.config.resolve import resolve, with_flags
from playtune.config.settings import Settings
from playtune.games.given import Given
from playtune.storage.claims import LOCK, writable
from playtune.storage.directory import RunDirectory
from playtune.storage.documents import read_config, require_config
from playtune.storage.endings import whole_run
from playtune.storage.resume import (
    Flags,
    at_new_address,
    begun_run,
    changed_settings,
    extendable_stages,
    files_not_among,
    new_flags,
    with_earlier_flags,
    with_steps_by_stage,
)
from playtune.utils.errors import ConfigError
from playtune.utils.files import as_json


@dataclass(frozen=True)
class RunRequest:
    settings: Settings
    flags: Flags
    why_profile: str
    out: Path | None
    resume: bool
    stop_after: int | None = None
    """The number of stages to train, in a run that other runs continue from."""
    parent_run: Path | None = None
    """A run that stopped after the shared stages. This run begins as a copy of it."""
    start: str | None = None
    """In an evaluation, the adapter or model to compare with. None means the base model."""
    trained_in: Path | None = None
    """In an evaluation, the run that trained the weights."""
    loaded: str | None = None
    """In an evaluation, the adapter that was passed to --adapter in that run."""
    remarks: Sequence[str] = ()


def make_request(
    recipe: Recipe,
    name: str,
    flags: Flags,
    profile: str,
    out: Path | None,
    resume: bool,
    given: Given | None = None,
) -> RunRequest:
    given = dict(given or {})
    # Store the template's text in the flags, so that resuming does not need its file.
    flags = [
        (key, template_text(value) if key == "chat_template" else value) for key, value in flags
    ]
    if resume and not out:
        runs = sorted(Path("runs").glob("*/config.json"), key=lambda file: file.stat().st_mtime)
        latest = f" The latest is {runs[-1].parent}." if runs else ""
        raise ConfigError(f"--resume needs the run's directory as --out.{latest}")
    if resume and out and (run := whole_run(out)) != out:
        raise ConfigError(
            f"{out} is an earlier ending of a run, and cannot be changed. Resume {run}, or start "
            "another run from one of the ending's adapters with --adapter DIR --skip-sft."
        )
    why = "as asked"
    if resume and out and (config := read_config(out)):
        if profile == "auto":
            profile, why = config["settings"]["profile"], "as before"
        if begun_run(out):
            flags = with_steps_by_stage(flags, config["flags"], extendable_stages(out, config))
            settings, remarks = _resumed_settings(
                at_new_address(config, flags), recipe, name, given
            )
            settings = with_flags(settings, new_flags(config, flags))
            # A different recipe or profile is refused later, like any other forbidden change.
            settings = settings.model_copy(update={"recipe": name, "profile": profile})
            flags = with_earlier_flags(config, flags)
            return RunRequest(settings, flags, why, out, resume, remarks=remarks)
        flags = with_earlier_flags(config, flags)
    if profile == "auto":
        profile, why = choose_profile()
    return RunRequest(resolve(recipe, name, profile, flags, given), flags, why, out, resume)


def _resumed_settings(
    config: Mapping[str, Any], recipe: Recipe, name: str, given: Given
) -> tuple[Settings, list[str]]:
    """Return the stored settings, and remarks on how the current recipe differs from them."""
    stored = config["settings"]
    try:
        current = resolve(recipe, name, stored["profile"], config["flags"], given)
    except ConfigError as error:
        remark = f"The run keeps its stored settings. Its flags no longer fit the recipe: {error}"
        return Settings(**stored, given=given), [remark]
    return Settings(**rebased(stored, current, current), given=given), recipe_edits(config, current)


def recipe_edits(config: Mapping[str, Any], today: Settings) -> list[str]:
    """Describe how a run's stored settings differ from those that its recipe gives `today`."""
    allowed, refused = changed_settings(config, with_choices_of(config, today))
    if not (edits := "".join(f"\n  {edit}" for edit in (*refused, *allowed))):
        return []
    return [
        f"The recipe or its defaults have changed since the run began:{edits}\nThe run keeps its "
        "stored values. To use the new ones, start another run with a new --out."
    ]


def rebased(stored: Mapping[str, Any], before: Settings, after: Settings) -> dict[str, Any]:
    """Return the stored settings, changed wherever `after` differs from `before`."""

    def merged(kept: Any, old: Any, new: Any) -> Any:
        if as_json(kept) == as_json(old):
            return new  # `new` may hold a value that JSON cannot store, such as infinity.
        if not all(isinstance(part, dict) for part in (kept, old, new)):
            return kept if as_json(old) == as_json(new) else new
        added, removed = new.keys() - old.keys(), old.keys() - new.keys()
        keys = [key for key in (*kept, *added) if key not in removed]
        return {key: merged(kept.get(key), old.get(key), new.get(key)) for key in keys}

    def by_name(settings: Mapping[str, Any]) -> dict[str, Any]:
        return {**settings, "stages": {stage["name"]: stage for stage in settings["stages"]}}

    result = merged(*map(by_name, (stored, before.model_dump(), after.model_dump())))
    return {**result, "stages": [*result["stages"].values()]}


def with_choices_of(config: Mapping[str, Any], settings: Settings) -> Settings:
    """Fill automatic settings with the values chosen at the run's start, so resuming is exact."""
    left_open = {"cpu_precision": "auto", "final_games": None}
    chosen = [key for key, value in left_open.items() if getattr(settings, key) == value]
    chosen += {"eval_temperature"} - settings.model_fields_set
    return settings.model_copy(update={key: config["settings"][key] for key in chosen})


_NOT_INHERITED = shutil.ignore_patterns(LOCK, "summary.json", "report.html")


def fork(request: RunRequest, fingerprints: Mapping[str, str]) -> None:
    assert request.out and request.parent_run
    used = require_config(request.parent_run)["fingerprints"]
    if changed := files_not_among(used, fingerprints):
        raise ConfigError(
            f"{changed[0]} has changed since {request.parent_run} was trained with it."
        )
    draft = request.out.with_name(f"{request.out.name}.partial")
    with writable():
        shutil.rmtree(draft, ignore_errors=True)
        shutil.copytree(request.parent_run, draft, ignore=_NOT_INHERITED)
        with RunDirectory(draft) as directory:
            directory.write_config(request.settings, request.flags, fingerprints)
            directory.log(
                "\nAll of the above is shared with other runs, and was trained in "
                f"{request.parent_run}\n"
            )
        draft.rename(request.out)
